/* The epilogue of a layer from codes to codes, applied to a tile that is still in registers.
 * It takes the steps of epilogue.h in their order. Layers of few terms spend much time here. */
#ifndef QF_REQUANTIZE_H
#define QF_REQUANTIZE_H

#include "functions.h"

#define MAX_MR 6 /* Of any kernel, on any instruction set. */

enum { WEIGHT_SUMS, SCALES, BIASES, GAINS, CHANNEL_PANELS };

/* Where the rows of one panel go. Without `codes`, they go to the general epilogue instead. */
typedef struct {
  char *codes;
  const char *residual, *channels;
  const qf_epilogue *epilogue;
  qf_int width, pitch; /* These are copies, which no store of codes can change. */
  int32_t zero_point, clamped;
} requantizer;

/* How many columns of a panel a requantizer must write, if it is to write `width`. */
INLINE qf_int written_width(qf_int width) {
#ifdef MASKS
  return width;
#else
  return (void)width, PANEL;
#endif
}

INLINE int is_open(const requantizer *o) { return LANES > 1 && o->codes; }

INLINE vf channel_term(const requantizer *o, int term, int v) {
  return vf_load(o->channels + term * PANEL_BYTES + v * VECTOR_BYTES);
}

#ifndef CLAMPS_FINITE
INLINE vf vf_clamp_finite(vf a, float low, float high) { return at_most(at_least(a, low), high); }
#endif

/* Writes `rows` rows of sums, from the requantizer's row `first` on. Only the first `vectors` of a
 * row lie within its width. The results are bounded, so converting and packing them saturates by
 * itself. */
INLINE void write_vectors(const requantizer *o, qf_int first, int rows, int vectors,
                          vi sums[][VECTORS]) {
  const qf_epilogue *e = o->epilogue;
  panel x[MAX_MR];
  UNROLLED (v, vectors) {
    const vf scale = channel_term(o, SCALES, v), bias = channel_term(o, BIASES, v);
    UNROLLED (r, rows) x[r].v[v] = vf_add(vf_mul(vf_from_int(sums[r][v]), scale), bias);
  }
  if (o->residual)
    UNROLLED (r, rows) {
      const qf_tensor *t = &e->residual;
      const panel added = load_codes(o->residual + (first + r) * t->pitch, written_width(o->width),
                                     t->zero_point, t->scale);
      UNROLLED (v, vectors) x[r].v[v] = vf_add(x[r].v[v], added.v[v]);
    }
  if (o->clamped)
    UNROLLED (r, rows)
      UNROLLED (v, vectors)
        x[r].v[v] = vf_clamp_finite(x[r].v[v], e->activation.low, e->activation.high);
  EACH_VECTOR (v) {
    const vf gain = channel_term(o, GAINS, v);
    UNROLLED (r, rows) sums[r][v] = v < vectors ? vf_round(vf_mul(x[r].v[v], gain)) : sums[r][0];
  }
  const qf_int pitch = o->pitch;
  const int32_t zero_point = o->zero_point;
  char *const to = o->codes + first * pitch;
#ifdef MASKS
  UNROLLED (pair, (rows + 1) / 2) {
    const qf_int r = 2 * pair, s = min(r + 1, rows - 1);
    vi_store_two_parts(to + r * pitch, to + s * pitch, o->width, sums[r], sums[s], zero_point);
  }
#elif defined(STORES_TWO_ROWS)
  if (zero_point)
    UNROLLED (r, rows / 2)
      vi_store_two_rows(to + 2 * r * pitch, to + (2 * r + 1) * pitch, sums + 2 * r, zero_point);
  else
    UNROLLED (r, rows / 2)
      vi_store_two_rows(to + 2 * r * pitch, to + (2 * r + 1) * pitch, sums + 2 * r, 0);
  if (rows % 2) vi_store_codes(to + (rows - 1) * pitch, sums[rows - 1], zero_point);
#else
  UNROLLED (r, rows) vi_store_codes(to + r * pitch, sums[r], zero_point);
#endif
}

INLINE void write_tile(const requantizer *o, qf_int first, int rows, vi sums[][VECTORS]) {
  write_vectors(o, first, rows, VECTORS, sums);
}

INLINE void store_tile(char *to, int rows, vi sums[][VECTORS]) {
  UNROLLED (r, rows)
    EACH_VECTOR (v) vi_store(to + r * PANEL_BYTES + v * VECTOR_BYTES, sums[r][v]);
}

#endif
