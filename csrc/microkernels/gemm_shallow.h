/* gemm_spans.h for few terms, where the choice of each span would cost what it saves. All spans of
 * a tile have one length, and a tile for which none is proved takes the plain loop.
 * The inputs' norms are taken around their zero point, and each 16-bit sum starts from minus the
 * zero point times its weights. So the zero point may be anywhere. */
#ifndef QF_GEMM_SHALLOW_H
#define QF_GEMM_SHALLOW_H

#include "gemm_spans.h"

#if INT16_SUMS

/* For each quad, the 16-bit sums that inputs at the zero point give before it. */
typedef vi zero_sums[QF_SHALLOW_STEPS / 4 + 1][VECTORS];

INLINE void sum_zeros(const char *b, qf_int k, qf_int zero_point, zero_sums zeros) {
  const vi codes = _mm256_set1_epi8((char)zero_point);
  vi sums[VECTORS], weights[VECTORS];
  EACH_VECTOR (v) zeros[0][v] = sums[v] = vi_set(0);
  for (; k > 0; k -= 4) {
    for (qf_int i = 0; i < min(k, 4); i++) {
      EACH_VECTOR (v) weights[v] = vi_load(b + v * VECTOR_BYTES);
      vs_add_products(sums, codes, weights);
      b += PANEL_BYTES;
    }
    zeros++;
    EACH_VECTOR (v) zeros[0][v] = sums[v];
  }
}

/* Where a tile's next step reads. With two of the rows, the others need no registers. */
typedef struct {
  const char *upper, *lower, *b;
} shallow_cursor;

INLINE void add_steps(shallow_cursor *c, qf_int pitch, int steps, vi sums[][VECTORS]) {
  UNROLLED (i, steps) {
    vi weights[VECTORS];
    EACH_VECTOR (v) weights[v] = vi_load(c->b + i * PANEL_BYTES + v * VECTOR_BYTES);
    UNROLLED (r, QF_SPAN_MR)
      vs_add_products(sums[r], vi_splat((r < 3 ? c->upper : c->lower) + r % 3 * pitch + 4 * i),
                      weights);
  }
  c->upper = opaque(c->upper + 4 * steps);
  c->lower = opaque(c->lower + 4 * steps);
  c->b = opaque(c->b + steps * PANEL_BYTES);
}

INLINE void add_span(shallow_cursor *c, qf_int pitch, qf_int steps, const vi from[VECTORS],
                     const vi to[VECTORS], vi sums[][VECTORS]) {
  EACH_VECTOR (v) {
    const vi start = vs_sub(from[v], to[v]);
    UNROLLED (r, QF_SPAN_MR) sums[r][v] = start;
  }
  for (; steps >= 4; steps -= 4) add_steps(c, pitch, 4, sums);
  for (; steps; steps--) add_steps(c, pitch, 1, sums);
}

INLINE void shallow_tile(shallow_cursor c, qf_int pitch, qf_int k, qf_int length, zero_sums zeros,
                         vi sums[][VECTORS]) {
  vi before[QF_SPAN_MR][VECTORS];
  qf_int steps = min(length, k);
  add_span(&c, pitch, steps, zeros[0], zeros[(steps + 3) >> 2], sums);
  UNROLLED (r, QF_SPAN_MR)
    EACH_VECTOR (v) sums[r][v] = vs_pair_sums(sums[r][v]);
  while (k -= steps) {
    store_tile((char *)before, QF_SPAN_MR, sums);
    zeros += length >> 2;
    steps = min(length, k);
    add_span(&c, pitch, steps, zeros[0], zeros[(steps + 3) >> 2], sums);
    UNROLLED (r, QF_SPAN_MR)
      EACH_VECTOR (v) sums[r][v] = vs_widened(sums[r][v], &before[r][v]);
  }
}

/* One tile through all panels. */
OUTLINED void shallow_tiles(const gemm_block *p, qf_int row, qf_int length, zero_sums zeros[]) {
  const qf_int pitch = p->pitch_bytes, k = p->k;
  const char *const rows = p->rows + row * pitch, *b = p->weights;
  for (const target *to = p->to, *end = to + p->panels; to != end; to++, b += k * PANEL_BYTES) {
    vi sums[QF_SPAN_MR][VECTORS];
    shallow_tile((shallow_cursor){rows, rows + 3 * pitch, b}, pitch, k, length, *zeros++, sums);
    end_tile(to, QF_U8S8, row, QF_SPAN_MR, sums);
  }
}

/* The rows from `first` to `end`, with no 16-bit sums. */
OUTLINED void multiply_plainly(const gemm_block *given, qf_int first, qf_int end) {
  gemm_block p = local_copy(given, QF_S16);
  p.panels = 1;
  p.rows += first * p.pitch_bytes;
  p.count = end - first;
  for (qf_int j = 0; j < given->panels; j++, p.weights += p.k * PANEL_BYTES) {
    requantizer *const o = &p.to->requantizer;
    p.to[0] = given->to[j];
    p.to->sums += first * PANEL_BYTES;
    if (o->codes) o->codes += first * o->pitch;
    if (o->residual) o->residual += first * o->epilogue->residual.pitch;
    gemm_u8s8(&p);
  }
}

/* The panels share their proofs. Each tile fetches its share of the next panels. */
OUTLINED void gemm_u8s8_shallow(const gemm_block *p) {
  const qf_int tiles = p->count / QF_SPAN_MR, limit_bytes = norm_bytes(1, p->k);
  vi limits[QF_SHALLOW_STEPS / QF_SEGMENT_STEPS];
  zero_sums zeros[SPAN_PANELS];
  uint8_t *const lengths = (uint8_t *)p->scratch;
  least_limits(p->limits, p->panels, limit_bytes, limits);
  for (qf_int i = 0; i < tiles; i++)
    lengths[i] = common_length(p->norms + i * limit_bytes, (const char *)limits, limit_bytes);
  for (qf_int j = 0; j < p->panels; j++)
    sum_zeros(p->weights + j * p->k * PANEL_BYTES, p->k, -p->to->requantizer.epilogue->code_bias,
              zeros[j]);
  const qf_int lines = p->panels * p->k, share = (int)(lines + tiles - 1) / (int)max(tiles, 1);
  uintptr_t ahead = (uintptr_t)p->weights + (uintptr_t)(lines * PANEL_BYTES);
  qf_int done = 0;
  for (qf_int i = 0, row = 0; i < tiles; i++, row += QF_SPAN_MR) {
    if (!lengths[i]) continue;
    if (done < row) multiply_plainly(p, done, row);
    for (qf_int n = 0; n < share; n++, ahead += PANEL_BYTES) PREFETCH(ahead);
    if (p->cold_count) fetch_cold_rows(p, (int)p->panels, row, QF_SPAN_MR);
    shallow_tiles(p, row, lengths[i], zeros);
    done = row + QF_SPAN_MR;
  }
  if (done < p->count) multiply_plainly(p, done, p->count);
}

#else
#define gemm_u8s8_shallow 0
#endif

#endif
