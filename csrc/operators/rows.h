/* Norms, softmax and sums along each row, and quantization of each row by its own range.
 * `y` and `codes` are each optional. Scratch: two rows of floats, each rounded up to STRANDS. */
#include "../microkernels/functions.h"
#include "tasks.h"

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

/* Multiplies by `factor`, then by `gain`, and adds `shift`; the last two may be absent. */
INLINE void rescale_row(float *row, qf_int n, vf factor, const float *gain, const float *shift) {
  for (qf_int i = 0; i < n; i += PANEL) {
    panel x = load_panel(row + i);
    EACH_VECTOR (v) x.v[v] = vf_mul(x.v[v], factor);
    if (gain) {
      const panel g = load_floats(gain + i, n - i);
      EACH_VECTOR (v) x.v[v] = vf_mul(x.v[v], g.v[v]);
    }
    if (shift) {
      const panel s = load_floats(shift + i, n - i);
      EACH_VECTOR (v) x.v[v] = vf_add(x.v[v], s.v[v]);
    }
    store_panel(row + i, x);
  }
}

INLINE void subtract_from_row(float *row, qf_int n, vf amount) {
  for (qf_int i = 0; i < n; i += LANES) vf_store(row + i, vf_sub(vf_load(row + i), amount));
}

OUTLINED void normalize_row(const qf_rows *p, float *row, qf_int n) {
  if (p->operation == QF_LAYER_NORM)
    subtract_from_row(row, n, vf_set(fold_row(QF_SUM, row, n, 0) / (float)n));
  const vf deviation = vf_sqrt(vf_set(fold_row(QF_MUL, row, n, 0) / (float)n + p->epsilon));
  rescale_row(row, n, vf_div(vf_set(1), deviation), (float *)p->weight, (float *)p->bias);
}

/* The logarithm keeps the shifted row, so its exponentials go to a second row of scratch. */
OUTLINED void softmax_row(const qf_rows *p, float *row, qf_int n) {
  float *powers = p->operation == QF_SOFTMAX ? row : row + round_up(n, STRANDS);
  subtract_from_row(row, n, vf_set(fold_row(QF_AMAX, row, n, first_lane(MINUS_INFINITE))));
  for (qf_int i = 0; i < n; i += LANES) vf_store(powers + i, vf_exp(vf_load(row + i)));
  const vf total = vf_set(fold_row(QF_SUM, powers, n, 0));
  if (p->operation == QF_SOFTMAX)
    rescale_row(row, n, vf_div(vf_set(1), total), 0, 0);
  else
    subtract_from_row(row, n, vf_log(total));
}

OUTLINED void quantize_row(const qf_rows *p, float *row, qf_int n, qf_int index) {
  if (p->gain || p->shift) rescale_row(row, n, vf_set(1), (float *)p->gain, (float *)p->shift);
  /* A finite range lets infinities saturate. */
  const float low = first_lane(at_least(vf_set(fold_row(QF_AMIN, row, n, 0)), -1e30f));
  const float high = first_lane(at_most(vf_set(fold_row(QF_AMAX, row, n, 0)), 1e30f));
  const float step = (high - low) / 255, scale = step < 1e-30f ? 1e-30f : step;
  uint8_t zero_point[PANEL];
  store_codes(zero_point, PANEL, panel_of(vf_set(-low * (1 / scale))), 0);
  const qf_tensor codes = {p->codes, QF_UINT8, n, zero_point[0], 1 / scale};
  ((float *)p->scales)[index] = scale;
  ((int32_t *)p->zero_points)[index] = zero_point[0];
  for (qf_int i = 0; i < n; i += PANEL)
    store_reals(&codes, index * n + i, n - i, load_panel(row + i));
}

PREPARE qf_prepare_rows(void *arguments, qf_team team) {
  qf_rows *p = (qf_rows *)arguments;
  const qf_int tasks = wanted_tasks(team, (double)(p->rows * (p->columns + 100)));
  p->grid = split(p->rows, p->columns, min(tasks, p->rows));
  return (qf_work){.tasks = blocks_in(&p->grid),
                   .scratch_bytes = 2 * 4 * round_up(p->columns, STRANDS)};
}

static int qf_run_rows(const void *arguments, qf_task task) {
  const qf_rows *p = (const qf_rows *)arguments;
  const block b = block_of(&p->grid, task.index);
  const qf_int n = p->grid.columns;
  const qf_tensor y = p->y;
  qf_tensor x = p->x;
  float *const row = (float *)task.scratch;
  /* Codes are summed unscaled, which is exact for the lengths that plans allow. */
  if (p->operation == QF_SUM) x.scale = 1;
  for (qf_int r = b.row; r < b.row + b.rows; r++) {
    for (qf_int i = 0; i < n; i += PANEL)
      store_panel(row + i, load_reals(&x, r * x.pitch + i, n - i));
    if (p->operation == QF_SUM) {
      const float sum = fold_row(QF_SUM, row, n, 0) * p->x.scale / (float)p->divisor;
      store_reals(&y, r, 1, panel_of(vf_set(sum)));
      continue;
    }
    if (p->operation == QF_LAYER_NORM || p->operation == QF_RMS_NORM) normalize_row(p, row, n);
    if (p->operation == QF_SOFTMAX || p->operation == QF_LOG_SOFTMAX) softmax_row(p, row, n);
    if (y.data)
      for (qf_int i = 0; i < n; i += PANEL)
        store_reals(&y, r * y.pitch + i, n - i, load_panel(row + i));
    if (p->codes) quantize_row(p, row, n, r);
  }
  return QF_OK;
}
