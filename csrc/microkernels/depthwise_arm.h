/* The int16 depthwise microkernel of 64-bit Arm, which multiplies single taps and not pairs. So a
 * spread panel holds the int16 of one pixel and then those of the next tap's, with no shuffle, and
 * the tap that pads a line of weights is left out. */
#ifndef QF_DEPTHWISE_ARM_H
#define QF_DEPTHWISE_ARM_H

#include "panel.h"

#ifdef PARTS_PAIRS

/* Writes a pixel's panel as int16. `size` is the bytes of a code. */
INLINE void spread_tap(qf_int size, char *to, const char *codes) {
  if (size == 2) {
    UNROLLED (i, 2)
      vi_store(to + i * VECTOR_BYTES, vi_load(codes + i * VECTOR_BYTES) ^ vi_set(SIGNS_OF_HALVES));
    return;
  }
  const uint8x16_t bytes = (uint8x16_t)vi_load(codes);
  vi_store(to, (vi)vmovl_u8(vget_low_u8(bytes)));
  vi_store(to + VECTOR_BYTES, (vi)vmovl_high_u8(bytes));
}

INLINE void spread_pair(qf_int size, char *to, const char *first, const char *second) {
  spread_tap(size, to, first);
  spread_tap(size, to + PANEL_BYTES / 2, second);
}

INLINE void add_one_tap(vi sums[VECTORS], const char *spread, const parted_step *weights, int tap) {
  UNROLLED (i, 2) {
    const int16x8_t x = (int16x8_t)vi_load(spread + (2 * tap + i) * VECTOR_BYTES);
    const int16x8_t w = weights->columns[i][tap];
    /* With intrinsics, GCC reorders the products until the sums no longer fit the registers. */
    __asm__ volatile("smlal %0.4s, %2.4h, %3.4h\n\tsmlal2 %1.4s, %2.8h, %3.8h"
                     : "+&w"(sums[2 * i]), "+w"(sums[2 * i + 1])
                     : "w"(x), "w"(w));
  }
}

/* Adds a pair of taps for each of `pixels`, whose panels lie `pitch` apart for each of the
 * `phases`. The pair `opens` a line of weights, or `closes` one of odd length. */
INLINE void add_tap_pair(int pixels, int phases, const char *spread, qf_int pitch,
                         const char *weights, int opens, int closes, vi sums[][VECTORS]) {
  UNROLLED (phase, 2) {
    if (phase >= phases || phase >= pixels) continue;
    const parted_step pair = vi_load_parted(weights + phase * PANEL_BYTES);
    UNROLLED (tap, 2) {
      if (phase ? opens && !tap : closes && tap) continue;
      UNROLLED (i, pixels)
        if (i % phases == phase) add_one_tap(sums[i], spread + i / phases * pitch, &pair, tap);
    }
  }
}

#endif

#endif
