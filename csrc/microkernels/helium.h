/* Microkernels for Helium, the vectors of a Cortex-M55 or M85. A vector of words is one panel of
 * isa/portable.h, so they read the same weights as pairs.h. Helium takes subnormal floats for zero,
 * which changes no code unless a gain is extreme: export/c/fixed.py keeps such layers away. */
#ifndef QF_HELIUM_H
#define QF_HELIUM_H

#include "pairs.h"

#if defined(__ARM_FEATURE_MVE) && (__ARM_FEATURE_MVE & 2) && defined(__OPTIMIZE__)
#define HELIUM 1
#include <arm_mve.h>

#define HELIUM_PIXELS \
  3 /* Of a depthwise tile. Three weights and an input take four more vectors. */
#define HELIUM_TAPS 32

/* Keeps a compiler from loading early, since there are only eight vector registers. */
#define HOLD_LOADS() __asm__ volatile("" ::: "memory")

/* Copies codes, with the bits of `flipped` inverted. */
SPECIALIZED void copy_vectors(uint8_t *to, const uint8_t *from, qf_int n, uint8_t flipped) {
  const uint8x16_t mask = vdupq_n_u8(flipped);
  UNROLL(4)
  for (qf_int i = 0; i < n / 16; i++, from += 16, to += 16) vstrbq_u8(to, vldrbq_u8(from) ^ mask);
  if (n % 16 == 0) return;
  const mve_pred16_t rest = vctp8q((uint32_t)n % 16);
  vstrbq_p_u8(to, vldrbq_z_u8(from, rest) ^ mask, rest);
}

/* Adds the products of 16 signed codes with four steps of a panel's columns. */
SPECIALIZED void add_products(int32_t sums[PANEL], int8x16_t codes, const int32x4x4_t *columns) {
  EACH_VECTOR (c) sums[c] = vmladavaq_s8(sums[c], codes, (int8x16_t)columns->val[c]);
}

/* Fewer than four steps of a panel, by columns, and then zeros. */
SPECIALIZED int32x4x4_t last_steps(const vi *weights, qf_int steps) {
  const uint32x4_t offsets = vidupq_n_u32(0, PANEL);
  int32x4x4_t columns;
  EACH_VECTOR (c)
    columns.val[c] = vldrwq_gather_shifted_offset_z_s32((const int32_t *)weights + c, offsets,
                                                        vctp32q((uint32_t)steps));
  return columns;
}

/* Four steps of a panel times two rows. `multiply` starts the eight sums, or adds to them. */
/* clang-format off */
#define TWO_ROWS(multiply)                         \
  "vld40.32 {q0, q1, q2, q3}, [%[w]]\n\t"          \
  "vld41.32 {q0, q1, q2, q3}, [%[w]]\n\t"          \
  "vld42.32 {q0, q1, q2, q3}, [%[w]]\n\t"          \
  "vld43.32 {q0, q1, q2, q3}, [%[w]]!\n\t"         \
  "vldrb.u8 %q[a], [%[first]], #16\n\t"            \
  multiply " r0, %q[a], q0\n\t"                    \
  "vldrb.u8 %q[b], [%[second]], #16\n\t"           \
  multiply " r2, %q[a], q1\n\t"                    \
  multiply " r4, %q[a], q2\n\t"                    \
  multiply " r6, %q[a], q3\n\t"                    \
  multiply " r8, %q[b], q0\n\t"                    \
  multiply " r10, %q[b], q1\n\t"                   \
  multiply " r12, %q[b], q2\n\t"                   \
  "subs %[turns], #1\n\t"                          \
  multiply " lr, %q[b], q3\n\t"

/* The sums must be in even registers, and take all eight, which no compiler manages. */
SPECIALIZED void multiply_turns(const int8_t *first, const int8_t *second, const vi *weights,
                                qf_int turns, int32x4_t sums[2]) {
  __asm__(TWO_ROWS("vmlav.s8")
          "beq 2f\n"
          "1:\n\t"
          TWO_ROWS("vmlava.s8")
          "bne 1b\n"
          "2:\n\t"
          "vmov %q[a][2], %q[a][0], r0, r4\n\t"
          "vmov %q[a][3], %q[a][1], r2, r6\n\t"
          "vmov %q[b][2], %q[b][0], r8, r12\n\t"
          "vmov %q[b][3], %q[b][1], r10, lr"
          : [a] "=&w"(sums[0]), [b] "=&w"(sums[1]), [first] "+r"(first), [second] "+r"(second),
            [w] "+r"(weights), [turns] "+r"(turns)
          :
          : "r0", "r2", "r4", "r6", "r8", "r10", "r12", "lr", "q0", "q1", "q2", "q3", "cc",
            "memory");
}
/* clang-format on */

#undef TWO_ROWS

/* A panel times PAIRS_MR rows of `k` steps, whose codes are less 128. It reads whole vectors. */
SPECIALIZED void multiply_signed_rows(const int8_t *rows, const vi *weights, qf_int k,
                                      int32x4_t sums[PAIRS_MR]) {
  UNROLLED (r, PAIRS_MR) sums[r] = vdupq_n_s32(0);
  if (k >= 4)
    UNROLLED (pair, PAIRS_MR / 2)
      multiply_turns(rows + 8 * pair * k, rows + (8 * pair + 4) * k, weights, k / 4,
                     sums + 2 * pair);
  if (k % 4 == 0) return;
  const int32x4x4_t columns = last_steps(weights + k / 4 * 4 * PANEL, k % 4);
  int32_t rest[PAIRS_MR][PANEL];
  UNROLLED (r, PAIRS_MR) {
    const int8x16_t codes = vldrbq_s8(rows + 4 * r * k + k / 4 * 16);
    EACH_VECTOR (c) rest[r][c] = vmladavq_s8(codes, (int8x16_t)columns.val[c]);
    HOLD_LOADS();
  }
  UNROLLED (r, PAIRS_MR)
    sums[r] = k < 4 ? vldrwq_s32(rest[r]) : vaddq_s32(sums[r], vldrwq_s32(rest[r]));
}

/* The same for one row of codes as they are, of which it reads no more than there is. */
SPECIALIZED int32x4_t multiply_one_row(const uint8_t *codes, const vi *weights, qf_int k) {
  const uint8x16_t sign = vdupq_n_u8(128);
  int32_t sums[PANEL] = {0};
  for (qf_int turn = 0; turn < k / 4; turn++, codes += 16, weights += 4 * PANEL) {
    const int32x4x4_t columns = vld4q_s32((const int32_t *)weights);
    add_products(sums, (int8x16_t)(vldrbq_u8(codes) ^ sign), &columns);
  }
  if (k % 4) {
    const int32x4x4_t columns = last_steps(weights, k % 4);
    add_products(sums, (int8x16_t)(vldrbq_z_u8(codes, vctp32q((uint32_t)k % 4)) ^ sign), &columns);
  }
  return (int32x4_t){sums[0], sums[1], sums[2], sums[3]};
}

SPECIALIZED float32x4_t panel_term(const vi *channels, int term) {
  return (float32x4_t)vldrwq_u32(channels + term * PANEL);
}

/* The steps of requantize.h for rows of a panel's sums, of which it writes `width` columns. */
SPECIALIZED void write_codes(const qf_epilogue *e, const vi *channels, int rows, float32x4_t x[],
                             const uint8_t *residual, qf_int added, uint8_t *y, qf_int width) {
  const mve_pred16_t written = vctp32q((uint32_t)width);
  UNROLLED (r, rows) x[r] = vmulq_f32(x[r], panel_term(channels, SCALES));
  UNROLLED (r, rows) x[r] = vaddq_f32(x[r], panel_term(channels, BIASES));
  if (e->residual.type == QF_UINT8)
    UNROLLED (r, rows) {
      const uint8_t *const from = residual + added + r * e->residual.pitch;
      const uint32x4_t codes = width == PANEL ? vldrbq_u32(from) : vldrbq_z_u32(from, written);
      const int32x4_t centred = vsubq_n_s32((int32x4_t)codes, (int32_t)e->residual.zero_point);
      x[r] = vaddq_f32(x[r], vmulq_n_f32(vcvtq_f32_s32(centred), e->residual.scale));
    }
  if (e->activation.clamped) {
    UNROLLED (r, rows) x[r] = vmaxnmq_f32(x[r], vdupq_n_f32(e->activation.low));
    UNROLLED (r, rows) x[r] = vminnmq_f32(x[r], vdupq_n_f32(e->activation.high));
  }
  UNROLLED (r, rows) x[r] = vmulq_f32(x[r], panel_term(channels, GAINS));
  UNROLLED (r, rows) {
    int32x4_t steps = vcvtnq_s32_f32(x[r]);
    if (e->y.zero_point) steps = vaddq_n_s32(steps, (int32_t)e->y.zero_point);
    /* Saturates to each word's low byte. With intrinsics, GCC would copy the vector twice. */
    __asm__("vqmovunb.s32 %q0, %q0\n\tvqmovnb.u16 %q0, %q0" : "+w"(steps));
    if (width == PANEL)
      vstrbq_u32(y + r * e->y.pitch, (uint32x4_t)steps);
    else
      vstrbq_p_u32(y + r * e->y.pitch, (uint32x4_t)steps, written);
  }
}

/* A depthwise panel's weights as floats, tap by tap. Returns what sums start from. Helium adds
 * products of vectors only in floats, and these are exact, since no sum reaches 2^24. */
SPECIALIZED float32x4_t float_taps(const vi *packed, qf_int pairs_of_taps, const vi *channels,
                                   int32_t zero_point, float *taps) {
  for (qf_int i = 0; i < pairs_of_taps; i++, taps += 2 * PANEL) {
    const int16x8_t both = (int16x8_t)vldrwq_u32(packed + i * PANEL);
    vstrwq_f32(taps, vcvtq_f32_s32(vmovlbq_s16(both)));
    vstrwq_f32(taps + PANEL, vcvtq_f32_s32(vmovltq_s16(both)));
  }
  return vcvtq_f32_s32(vmulq_n_s32((int32x4_t)panel_term(channels, WEIGHT_SUMS), -zero_point));
}

/* Adds one line of the kernel to the sums of neighbouring pixels. Each input is converted once. */
SPECIALIZED void add_line_of_taps(const qf_window *w, const uint8_t *codes, const float *taps,
                                  int pixels, float32x4_t sums[HELIUM_PIXELS]) {
  UNROLL(12)
  for (qf_int x = 0; x < (pixels - 1) * w->stride_x + w->kernel_width; x++) {
    const float32x4_t input = vcvtq_f32_u32(vldrbq_u32(codes + x * PANEL));
    UNROLLED (i, pixels) {
      const qf_int tap = x - i * w->stride_x;
      if (tap >= 0 && tap < w->kernel_width)
        sums[i] = vfmaq_f32(sums[i], input, vldrwq_f32(taps + tap * PANEL));
    }
  }
}

#else
#define HELIUM 0
#endif

/* From the first code to the last, so they may move to a lower address. */
SPECIALIZED void copy_codes(uint8_t *to, const uint8_t *from, qf_int n) {
#if HELIUM
  copy_vectors(to, from, n, 0);
#else
  qf_int i = 0;
  UNROLL(4)
  for (; i + 4 <= n; i += 4) store_word(to + i, load_word(from + i));
  UNROLL(4)
  for (; i < n; i++) to[i] = from[i];
#endif
}

#endif
