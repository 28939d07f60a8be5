/* Sums over 16-bit codes. A code is 256 times its high byte plus its low byte, so the kernels for
 * 8-bit codes sum each byte apart, with the same weights and within the same bounds. The two sums
 * are then joined in a float, rounded once. */
#ifndef QF_BYTES_H
#define QF_BYTES_H

#include "epilogue.h"

enum { HIGH_BYTE, LOW_BYTE, BYTES_IN_CODE };

INLINE qf_int byte_of(qf_int code, int which) {
  return which == HIGH_BYTE ? code >> 8 : code & 255;
}

/* How many sums each output of a tensor's codes takes. */
INLINE qf_int sums_per_output(const qf_tensor *x) {
  return x->type == QF_UINT16 ? BYTES_IN_CODE : 1;
}

#define SPLIT(type)                            \
  for (qf_int i = 0; i < n; i++) {             \
    ((type *)high)[i] = (type)(codes[i] >> 8); \
    ((type *)low)[i] = (type)(codes[i] & 255); \
  }

/* With `widened`, each byte is written as an int16. */
INLINE void split_bytes(char *restrict high, char *restrict low, const uint16_t *restrict codes,
                        qf_int n, int widened) {
  if (widened)
    SPLIT(int16_t)
  else
    SPLIT(uint8_t)
}

#undef SPLIT

/* `256 * high + low` may need 40 bits. Both parts below are exact floats, so only their sum rounds.
 */
INLINE vf join_bytes(vi high, vi low) {
  const vi upper = vi_add(vi_right(high, 8), vi_right(low, 16));
  const vi lower = vi_add(vi_left(vi_and(high, vi_set(0xFF)), 8), vi_and(low, vi_set(0xFFFF)));
  return vf_add(vf_mul(vf_from_int(upper), vf_set(65536)), vf_from_int(lower));
}

/* Makes a patch's sums from those of the high bytes, which are in their place, and those of the
 * low bytes, which are `gap` further on. It takes the zero point out. */
OUTLINED void join_sums(const patch *at, qf_int gap, qf_int zero_point) {
  vi zeros[BYTES_IN_CODE][VECTORS];
  UNROLLED (which, BYTES_IN_CODE)
    EACH_VECTOR (v) {
      const vi weights = vi_load(at->channels + WEIGHT_SUMS * PANEL_BYTES + v * VECTOR_BYTES);
      zeros[which][v] = vi_mul(weights, vi_set((int32_t)byte_of(zero_point, which)));
    }
  char *const sums = at->sums;
  const qf_int rows = at->lines * at->rows;
  for (qf_int row = 0; row < rows; row++)
    EACH_VECTOR (v) {
      char *const from = sums + row * PANEL_BYTES + v * VECTOR_BYTES;
      const vi high = vi_sub(vi_load(from), zeros[HIGH_BYTE][v]);
      const vi low = vi_sub(vi_load(from + gap), zeros[LOW_BYTE][v]);
      vf_store(from, join_bytes(high, low));
    }
}

#endif
