/* Rotates a row of floats by Hadamard matrices, one block at a time in registers. */
#ifndef QF_HADAMARD_H
#define QF_HADAMARD_H

#include "rows.h"

#define LARGEST_ROTATION 64

/* The levels of the transform that stay within a vector. */
INLINE vf rotate_lanes(vf x) {
  UNROLLED (level, 4) {
    float signs[LANES];
    UNROLLED (i, LANES) signs[i] = i >> level & 1 ? -1.0f : 1.0f;
    if (1 << level < LANES) x = vf_fma(x, vf_load(signs), vf_partners(x, 1 << level));
  }
  return x;
}

/* The levels that join whole vectors. */
INLINE void rotate_vectors(vf x[], int count) {
  UNROLLED (level, 6)
    UNROLLED (pair, count / 2) {
      const int half = 1 << level, first = pair + (pair & -half);
      if (half >= count) continue;
      const vf a = x[first], b = x[first + half];
      x[first] = vf_add(a, b);
      x[first + half] = vf_sub(a, b);
    }
}

INLINE void rotate_blocks(const float *from, smoothing s, float *to, qf_int n, int block,
                          const uintptr_t ahead[2]) {
  for (qf_int i = 0; i < n; i += block) {
    /* A microcontroller has few registers, and little stack. */
    vf registers[LANES > 1 ? LARGEST_ROTATION / LANES : 1];
    vf *const x = LANES > 1 ? registers : (vf *)(void *)(to + i);
    UNROLLED (row, 2) fetch_bytes(ahead[row] + (uintptr_t)(4 * i), 4 * block);
    UNROLLED (v, block / LANES) x[v] = vf_load(from + i + v * LANES);
    if (s.gain)
      UNROLLED (v, block / LANES) x[v] = vf_mul(x[v], vf_load(s.gain + i + v * LANES));
    if (s.shift)
      UNROLLED (v, block / LANES) x[v] = vf_add(x[v], vf_load(s.shift + i + v * LANES));
    UNROLLED (v, block / LANES) x[v] = rotate_lanes(x[v]);
    rotate_vectors(x, block / LANES);
    UNROLLED (v, block / LANES) vf_store(to + i + v * LANES, x[v]);
  }
}

/* Smooths a row and rotates each `block` of 16, 32 or 64 elements. Meanwhile it fetches two rows
 * `ahead`. */
OUTLINED void rotate_row(const float *from, smoothing s, float *to, qf_int n, qf_int block,
                         const uintptr_t ahead[2]) {
  if (LANES == 1) rotate_blocks(from, s, to, n, (int)block, ahead);
  UNROLLED (i, 3)
    if (LANES > 1 && block == LARGEST_ROTATION >> i)
      rotate_blocks(from, s, to, n, LARGEST_ROTATION >> i, ahead);
}

#endif
