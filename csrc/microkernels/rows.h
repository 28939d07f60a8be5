/* Folds and quantizes one row of floats, which has room up to a multiple of STRANDS. */
#ifndef QF_ROWS_H
#define QF_ROWS_H

#include "functions.h"

/* Element i joins partial sum i % STRANDS on every instruction set, which fixes the order. */
#define STRANDS 32

INLINE void pad_row(float *row, qf_int n, float value) {
  for (qf_int i = n; i % STRANDS; i++) row[i] = value;
}

INLINE float first_lane(vf a) {
  float lanes[LANES];
  vf_store(lanes, a);
  return lanes[0];
}

/* The lanes from `first` on, moved to the front. */
INLINE vf vf_lanes_from(vf a, int first) {
  float lanes[LANES], moved[LANES];
  vf_store(lanes, a);
  UNROLLED (i, LANES) moved[i] = lanes[(i + first) % LANES];
  return vf_load(moved);
}

/* Folds a row, padded with a neutral value, by a sum (of squares), minimum or maximum.
 * Only the minimum loses a NaN. */
INLINE vf fold_step(int operation, vf folded, vf x) {
  if (operation == QF_MUL) return vf_fma(x, x, folded);
  if (operation == QF_SUM) return vf_add(folded, x);
  return operation == QF_AMAX ? vf_larger(x, folded) : vf_min(x, folded);
}

INLINE float fold_row(int operation, float *row, qf_int n, float neutral) {
  vf strands[STRANDS / LANES];
  pad_row(row, n, neutral);
  UNROLLED (s, STRANDS / LANES) strands[s] = vf_set(neutral);
  for (qf_int i = 0; i < n; i += STRANDS)
    UNROLLED (s, STRANDS / LANES)
      strands[s] = fold_step(operation, strands[s], vf_load(row + i + s * LANES));
  /* Each level folds the upper half of the strands onto the lower: whole vectors, then lanes. */
  const int join = operation == QF_MUL ? QF_SUM : operation;
  UNROLLED (level, 5) {
    const int half = STRANDS / 2 >> level;
    UNROLLED (s, half / LANES) strands[s] = fold_step(join, strands[s], strands[s + half / LANES]);
    if (half < LANES) strands[0] = fold_step(join, strands[0], vf_lanes_from(strands[0], half));
  }
  return first_lane(strands[0]);
}

/* Each lane changes places with the one whose index differs in the bit `half`. */
INLINE vf vf_partners(vf a, int half) {
  float lanes[LANES], moved[LANES];
  vf_store(lanes, a);
  UNROLLED (i, LANES) moved[i] = lanes[(i ^ half) % LANES];
  return vf_load(moved);
}

/* The levels of a Hadamard transform that stay within a vector. */
INLINE vf rotate_lanes(vf x) {
  UNROLLED (level, 4) {
    float signs[LANES];
    UNROLLED (i, LANES) signs[i] = i >> level & 1 ? -1.0f : 1.0f;
    if (1 << level < LANES) x = vf_fma(x, vf_load(signs), vf_partners(x, 1 << level));
  }
  return x;
}

/* Multiplies each `block` elements by a Hadamard matrix. That is a power of two, 16 or more. */
INLINE void rotate_row(float *row, qf_int n, qf_int block) {
  for (qf_int i = 0; i < n; i += LANES) vf_store(row + i, rotate_lanes(vf_load(row + i)));
  for (qf_int half = LANES; half < block; half *= 2)
    for (qf_int pair = 0; pair < n / 2; pair += LANES) {
      float *const first = row + pair + (pair & -half);
      const vf a = vf_load(first), b = vf_load(first + half);
      vf_store(first, vf_add(a, b));
      vf_store(first + half, vf_sub(a, b));
    }
}

/* Quantizes a row by its own range. */
INLINE void quantize_token(float *row, qf_int n, uint8_t *to, float *scale, int32_t *zero_point) {
  /* A finite range lets infinities saturate. */
  const float low = first_lane(at_least(vf_set(fold_row(QF_AMIN, row, n, 0)), -1e30f));
  const float high = first_lane(at_most(vf_set(fold_row(QF_AMAX, row, n, 0)), 1e30f));
  const float step = (high - low) / 255;
  uint8_t zero[PANEL];
  *scale = step < 1e-30f ? 1e-30f : step;
  store_codes(zero, PANEL, panel_of(vf_set(-low * (1 / *scale))), 0);
  *zero_point = zero[0];
  const qf_tensor codes = {
      .data = to, .type = QF_UINT8, .zero_point = zero[0], .scale = 1 / *scale};
  for (qf_int i = 0; i < n; i += PANEL) store_reals(&codes, i, n - i, load_panel(row + i));
}

#endif
