/* Weighted sums of rows of floats, which is what every interpolation comes down to. */
#ifndef QF_WEIGHTED_SUM_H
#define QF_WEIGHTED_SUM_H

#include "panel.h"

/* The rows start at `offsets` in some tensor. */
typedef struct {
  const int64_t *offsets;
  const float *weights;
  qf_int count;
} weighted_rows;

/* Each of `n` outputs is `start` and then the rows, added in their order. */
INLINE void weighted_sum(float *restrict y, const float *restrict x, weighted_rows rows,
                         float start, qf_int n) {
  qf_int i = 0;
  for (; i + LANES <= n; i += LANES) {
    vf sum = vf_set(start);
    for (qf_int r = 0; r < rows.count; r++)
      sum = vf_add(sum, vf_mul(vf_load(x + rows.offsets[r] + i), vf_set(rows.weights[r])));
    vf_store(y + i, sum);
  }
  for (; i < n; i++) {
    float sum = start;
    for (qf_int r = 0; r < rows.count; r++) sum += x[rows.offsets[r] + i] * rows.weights[r];
    y[i] = sum;
  }
}

#endif
