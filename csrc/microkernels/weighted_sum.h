/* Weighted sums of rows of floats, one row at a time. Compilers turn these loops into vectors. */
#ifndef QF_WEIGHTED_SUM_H
#define QF_WEIGHTED_SUM_H

#include "panel.h"

INLINE void fill_floats(float *y, float value, qf_int n) {
  for (qf_int i = 0; i < n; i++) y[i] = value;
}

INLINE void add_weighted(float *restrict y, const float *restrict x, float weight, qf_int n) {
  for (qf_int i = 0; i < n; i++) y[i] += x[i] * weight;
}

#endif
