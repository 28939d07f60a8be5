/* Norms, softmax and sums along each row, and quantization of each row by its own range.
 * `x` is first multiplied by the floats of `factor`, if there is one.
 * `y` and `codes` are each optional. Scratch: two rows of floats, each rounded up to STRANDS. */
#include "../microkernels/hadamard.h"
#include "tasks.h"

/* The longest part of a row that a precise step sums in floats. It adds the parts in a double. */
#define ROW_PART (32 * STRANDS)

INLINE float row_sum(const qf_rows *p, int operation, float *row, qf_int n) {
  const qf_int part = p->precise ? ROW_PART : n;
  double total = 0;
  for (qf_int i = 0; i < n; i += part) total += fold_row(operation, row + i, min(part, n - i), 0);
  return (float)total;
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

/* The row `index` of `x`, times the `factors` if there are any. */
INLINE void load_row(const qf_tensor *x, qf_int index, qf_int n, const float *factors, float *row) {
  const qf_int first = index * x->pitch;
  const smoothing s = {factors, 0};
  qf_int i = 0;
  if (x->type == QF_FLOAT32)
    for (; i + PANEL <= n; i += PANEL)
      store_panel(row + i, load_smoothed((const float *)x->data + first, s, i, PANEL));
  for (qf_int j = i; j < n; j += PANEL) store_panel(row + j, load_reals(x, first + j, n - j));
  if (factors) rescale_row(row + i, n - i, vf_set(1), factors + i, 0);
}

INLINE void subtract_from_row(float *row, qf_int n, vf amount) {
  for (qf_int i = 0; i < n; i += LANES) vf_store(row + i, vf_sub(vf_load(row + i), amount));
}

OUTLINED void normalize_row(const qf_rows *p, float *row, qf_int n) {
  if (p->operation == QF_LAYER_NORM)
    subtract_from_row(row, n, vf_set(row_sum(p, QF_SUM, row, n) / (float)n));
  const vf deviation = vf_sqrt(vf_set(row_sum(p, QF_MUL, row, n) / (float)n + p->epsilon));
  rescale_row(row, n, vf_div(vf_set(1), deviation), (float *)p->weight, (float *)p->bias);
}

/* The logarithm keeps the shifted row, so its exponentials go to a second row of scratch. */
OUTLINED void softmax_row(const qf_rows *p, float *row, qf_int n) {
  float *powers = p->operation == QF_SOFTMAX ? row : row + round_up(n, STRANDS);
  subtract_from_row(row, n, vf_set(fold_row(QF_AMAX, row, n, first_lane(MINUS_INFINITE))));
  for (qf_int i = 0; i < n; i += LANES) vf_store(powers + i, vf_exp(vf_load(row + i)));
  const vf total = vf_set(row_sum(p, QF_SUM, powers, n));
  if (p->operation == QF_SOFTMAX)
    rescale_row(row, n, vf_div(vf_set(1), total), 0, 0);
  else
    subtract_from_row(row, n, vf_log(total));
}

/* `row` is scratch, and may be `from`. */
OUTLINED void quantize_row(const qf_rows *p, const float *from, float *row, qf_int n,
                           qf_int index) {
  smoothing s = {(const float *)p->gain, (const float *)p->shift};
  if (p->rotation > 1) {
    const qf_tensor *other = p->factor.data ? &p->factor : &p->x;
    const uintptr_t next[2] = {address_of(&p->x, (index + 1) * p->x.pitch),
                               address_of(other, (index + 1) * other->pitch)};
    fetch_bytes((uintptr_t)p->codes + (uintptr_t)(index * n), n);
    rotate_row(from, s, row, n, p->rotation, next);
    from = row, s = (smoothing){0, 0};
  }
  quantize_token(from, s, row, n, (uint8_t *)p->codes + index * n, (float *)p->scales + index,
                 (int32_t *)p->zero_points + index);
}

/* A step of one row would wait for each of these in turn. */
INLINE void fetch_terms(const qf_rows *p) {
  const void *const terms[] = {p->weight, p->bias, p->gain, p->shift};
  for (int i = 0; i < 4; i++)
    if (terms[i]) fetch_bytes((uintptr_t)terms[i], 4 * p->columns);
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
  const int only_quantizes = p->operation == QF_CAST && !y.data && !p->factor.data;
  if (task.previous < 0) fetch_terms(p);
  for (qf_int r = b.row; r < b.row + b.rows; r++) {
    if (only_quantizes && x.type == QF_FLOAT32) {
      quantize_row(p, (const float *)x.data + r * x.pitch, row, n, r);
      continue;
    }
    load_row(&x, r, n, p->factor.data ? (const float *)p->factor.data + r * p->factor.pitch : 0,
             row);
    if (p->operation == QF_SUM) {
      const float sum = row_sum(p, QF_SUM, row, n) * p->x.scale / (float)p->divisor;
      store_reals(&y, r, 1, panel_of(vf_set(sum)));
      continue;
    }
    if (p->operation == QF_LAYER_NORM || p->operation == QF_RMS_NORM) normalize_row(p, row, n);
    if (p->operation == QF_SOFTMAX || p->operation == QF_LOG_SOFTMAX) softmax_row(p, row, n);
    if (y.data)
      for (qf_int i = 0; i < n; i += PANEL)
        store_reals(&y, r * y.pitch + i, n - i, load_panel(row + i));
    if (p->codes) quantize_row(p, row, row, n, r);
  }
  return QF_OK;
}
