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

/* Each column's extremes, with zero. `magnitude` is a sum, which is NaN once any element is. */
typedef struct {
  panel low, high, magnitude;
} row_extent;

/* The `gain` and the `shift` of a row's channels, each of which may be absent. */
typedef struct {
  const float *gain, *shift;
} smoothing;

/* The panel from the element `i` on, of which `n` exist. The others are zeros. */
INLINE panel load_smoothed(const float *row, smoothing s, qf_int i, qf_int n) {
  panel x = load_floats(row + i, n);
  if (s.gain) {
    const panel gain = load_floats(s.gain + i, n);
    EACH_VECTOR (v) x.v[v] = vf_mul(x.v[v], gain.v[v]);
  }
  if (s.shift) {
    const panel shift = load_floats(s.shift + i, n);
    EACH_VECTOR (v) x.v[v] = vf_add(x.v[v], shift.v[v]);
  }
  return x;
}

INLINE void extend(row_extent *e, panel x, float *to) {
  EACH_VECTOR (v) {
    e->low.v[v] = vf_min(x.v[v], e->low.v[v]);
    e->high.v[v] = vf_max(x.v[v], e->high.v[v]);
    e->magnitude.v[v] = vf_add(vf_abs(x.v[v]), e->magnitude.v[v]);
  }
  store_panel(to, x);
}

/* The least or the largest of a panel's columns. */
INLINE vf fold_panel(int operation, panel x) {
  vf folded = x.v[0];
  UNROLLED (v, VECTORS - 1) folded = fold_step(operation, folded, x.v[v + 1]);
  UNROLLED (level, 4)
    if (1 << level < LANES) folded = fold_step(operation, folded, vf_partners(folded, 1 << level));
  return folded;
}

/* Quantizes the smoothed row `from` by its own range. `row` is scratch, and may be the same. */
INLINE void quantize_token(const float *from, smoothing s, float *row, qf_int n, uint8_t *to,
                           float *scale, int32_t *zero_point) {
  const qf_int full = n - n % PANEL;
  row_extent e = {panel_of(vf_set(0)), panel_of(vf_set(0)), panel_of(vf_set(0))};
  for (qf_int i = 0; i < full; i += PANEL) extend(&e, load_smoothed(from, s, i, PANEL), row + i);
  if (full < n) extend(&e, load_smoothed(from, s, full, n - full), row + full);
  EACH_VECTOR (v) e.high.v[v] = vf_add(e.high.v[v], at_most(e.magnitude.v[v], 0));
  /* A finite range lets infinities saturate. */
  const float low = first_lane(at_least(fold_panel(QF_AMIN, e.low), -1e30f));
  const float high = first_lane(at_most(fold_panel(QF_AMAX, e.high), 1e30f));
  const float step = (high - low) / 255;
  uint8_t zero[PANEL];
  *scale = step < 1e-30f ? 1e-30f : step;
  store_codes(zero, PANEL, panel_of(vf_set(-low * (1 / *scale))), 0);
  *zero_point = zero[0];
  const qf_tensor codes = {
      .data = to, .type = QF_UINT8, .zero_point = zero[0], .scale = 1 / *scale};
  for (qf_int i = 0; i < full; i += PANEL) store_reals(&codes, i, PANEL, load_panel(row + i));
  if (full < n) store_reals(&codes, full, n - full, load_panel(row + full));
}

#endif
