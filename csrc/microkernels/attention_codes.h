/* The codes of integer attention: symmetric, with a scale for each column of a panel. A lane holds
 * `terms` of them: four bytes for the U8S8 microkernel, or two int16 for S16. */
#ifndef QF_ATTENTION_CODES_H
#define QF_ATTENTION_CODES_H

#include "functions.h"

/* U8S8 multiplies unsigned rows by signed panels. This moves a code from one kind to the other. */
#define BYTE_OFFSET 128
#define ROUNDER 12582912.0f /* Adding it leaves a small number, rounded, in the low bits. */

/* Zero for a finite number, and else NaN. */
INLINE vf vf_taint(vf x) { return vf_sub(x, x); }

/* For magnitudes up to `peak`: the `scale` of codes up to `limit`, and the factor that gives them.
 */
INLINE vf code_factor(vf peak, qf_int limit, vf *scale) {
  peak = at_least(peak, 1e-30f);
  *scale = vf_div(peak, vf_set((float)limit));
  return vf_div(vf_set((float)limit), peak);
}

/* The same for each column of a panel. The scale of one that is not finite is NaN. */
INLINE panel column_factors(const float *rows, qf_int count, qf_int limit, panel *scales) {
  panel peak = panel_of(vf_set(0)), taint = peak, factors;
  for (qf_int i = 0; i < count; i++) {
    const panel x = load_panel(rows + i * PANEL);
    EACH_VECTOR (v) {
      peak.v[v] = vf_max(vf_abs(x.v[v]), peak.v[v]);
      taint.v[v] = vf_add(taint.v[v], vf_taint(x.v[v]));
    }
  }
  EACH_VECTOR (v) factors.v[v] = code_factor(vf_add(peak.v[v], taint.v[v]), limit, &scales->v[v]);
  return factors;
}

/* Writes `x * factors` as part of a row of a product's first factor. */
INLINE void store_row_codes(char *to, int terms, panel x, panel factors) {
  vi codes[VECTORS];
  EACH_VECTOR (v) codes[v] = vf_round(vf_min(vf_mul(x.v[v], factors.v[v]), vf_set(INT16_MAX)));
  if (terms == 4)
    vi_store_codes(to, codes, BYTE_OFFSET);
  else
    EACH_VECTOR (v) vi_store_u16(to + 2 * v * LANES, vi_and(codes[v], vi_set(UINT16_MAX)));
}

/* Packs `k * terms` rows, times `factors` and less `offset`, as a product's second factor. `start`
 * is what the sums must start from, to take the first factor's BYTE_OFFSET out. */
INLINE void pack_codes(const float *rows, qf_int k, int terms, panel factors, float offset,
                       char *to, vi start[VECTORS]) {
  const uint8_t zeros[4] = {BYTE_OFFSET, BYTE_OFFSET, BYTE_OFFSET, BYTE_OFFSET};
  const int bits = 32 / terms;
  vi excess[VECTORS];
  EACH_VECTOR (v) excess[v] = vi_set(0);
  for (qf_int i = 0; i < k; i++, rows += terms * PANEL, to += PANEL_BYTES)
    EACH_VECTOR (v) {
      vi word = vi_set(0);
      UNROLLED (t, terms) {
        const vf steps = vf_mul(vf_load(rows + t * PANEL + v * LANES), factors.v[v]);
        const vi code = vf_bits(vf_add(steps, vf_set(ROUNDER - offset)));
        const uint32_t field = ((UINT32_C(1) << bits) - 1) << t * bits;
        word = vi_or(word, vi_and(vi_left(code, t * bits), vi_set((int32_t)field)));
      }
      vi_store(to + v * VECTOR_BYTES, word);
      if (terms == 4) excess[v] = vi_dot8(excess[v], vi_splat_codes(zeros), word);
    }
  EACH_VECTOR (v) start[v] = vi_sub(vi_set(0), excess[v]);
}

/* e^x to four digits, for x up to 0. It is 1 at 0, and 0 rather than less than 2^-64, since
 * subnormal numbers are slow. So the power of two is 2^63 too small, and the cubic as much too
 * large. */
INLINE vf vf_rough_exp(vf x) {
  const vf rounder = vf_set(ROUNDER + 64), log2_e = vf_set(1.44269504f);
  x = at_least(x, -44.4f);
  const vf power = vf_fma(x, log2_e, rounder);
  const vf rest = vf_fma(x, log2_e, vf_sub(rounder, power));
  vf y = vf_fma(vf_set(0.05500893f * 0x1p63f), rest, vf_set(0.24221098f * 0x1p63f));
  y = vf_fma(vf_fma(y, rest, vf_set(0.69328293f * 0x1p63f)), rest, vf_set(0x1p63f));
  return vf_mul(y, vf_from_bits(vi_left(vf_bits(power), 23)));
}

#undef ROUNDER

#endif
