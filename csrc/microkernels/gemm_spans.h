/* The U8S8 microkernel that adds up spans of 4, 8 or 16 steps of K in 16 bits, wherever
 * overflow_bound.h proves from the actual inputs that their sums fit. Other steps are widened one
 * by one, so the result is exact for any input. The 16-bit sums fill the registers, and the 32-bit
 * sums stay in memory. */
#ifndef QF_GEMM_SPANS_H
#define QF_GEMM_SPANS_H

#include "gemm.h"

#define CHUNK_STEPS 256
#define SPAN_PANELS 4

/* For a chunk of K, a bit at the first quad of each span of 16, 8 and 4 steps that is proved, and
 * at each quad that is not. */
typedef struct {
  uint64_t wholes, halves, quads, rest;
} spans;

/* The bytes of the norms of so many rows. One row's are as many as a panel's limits. */
INLINE qf_int norm_bytes(qf_int rows, qf_int k) {
  return ceil_div(rows, QF_SPAN_MR) * ceil_div(k, QF_SEGMENT_STEPS) * 2 * QF_SEGMENT_BOUNDS;
}

/* The microkernel's scratch. It follows the norms, and so is also what `prove` reads past them. */
INLINE qf_int proof_bytes(qf_int rows, qf_int k) {
  const qf_int proofs = SPAN_PANELS * ceil_div(rows, QF_SPAN_MR) * ceil_div(k, CHUNK_STEPS);
  return proofs * (qf_int)sizeof(spans);
}

#if INT16_SUMS
#include "overflow_bound.h"

/* What the tiles of one panel share. */
typedef struct {
  vi starts[QF_SPAN_MR][VECTORS];
  const target *to;
  const char *weights;
  const spans *proofs; /* Those of the next tile. */
  uintptr_t ahead;
} span_panel;

/* Where a tile's spans read and write. The first adds to the starting values. */
typedef struct {
  const char *a, *b, *from;
  char *to;
  qf_int pitch, ahead_step;
  uintptr_t ahead;
} span_cursor;

/* Otherwise GCC works out every address of a span before the loop, and keeps them on the stack. */
INLINE const char *opaque(const char *address) {
  __asm__("" : "+r"(address));
  return address;
}

INLINE void widen_steps(const span_cursor c, qf_int first, qf_int steps, qf_int rows) {
  vi weights[4][VECTORS];
  UNROLLED (i, steps)
    EACH_VECTOR (v) weights[i][v] = vi_load(c.b + (first + i) * PANEL_BYTES + v * VECTOR_BYTES);
  for (qf_int r = 0; r < rows; r++) {
    vi sums[VECTORS];
    EACH_VECTOR (v) sums[v] = vi_load(c.from + r * PANEL_BYTES + v * VECTOR_BYTES);
    UNROLLED (i, steps) {
      const vi x = vi_splat(c.a + r * c.pitch + 4 * (first + i));
      EACH_VECTOR (v) sums[v] = vi_dot8(sums[v], x, weights[i][v]);
    }
    EACH_VECTOR (v) vi_store(c.to + r * PANEL_BYTES + v * VECTOR_BYTES, sums[v]);
  }
}

/* Adds the quad at each bit of `quads`, in a chunk of `steps`, with no 16-bit sums. */
OUTLINED void add_unproved(span_cursor c, uint64_t quads, qf_int steps, qf_int rows) {
  for (; quads; quads &= quads - 1, c.from = c.to) {
    const qf_int first = 4 * __builtin_ctzll(quads);
    UNROLLED (n, 5)
      if (n && n == min(4, steps - first)) widen_steps(c, first, n, rows);
  }
}

/* Adds the span of `steps` at each bit of `starts`. */
INLINE void add_spans(span_cursor *c, uint64_t starts, int steps, int rows) {
  for (; starts; starts &= starts - 1, c->from = c->to) {
    const qf_int first = 4 * __builtin_ctzll(starts);
    const char *a[QF_SPAN_MR], *const b = opaque(c->b + first * PANEL_BYTES);
    UNROLLED (r, rows) a[r] = opaque(r ? a[r - 1] + c->pitch : c->a + 4 * first);
    vi sums[QF_SPAN_MR][VECTORS];
    UNROLLED (i, steps) {
      vi weights[VECTORS];
      EACH_VECTOR (v) weights[v] = vi_load(b + i * PANEL_BYTES + v * VECTOR_BYTES);
      UNROLLED (r, rows) {
        const vi x = vi_splat(a[r] + 4 * i);
        if (i == 0)
          EACH_VECTOR (v) sums[r][v] = vs_products(x, weights[v]);
        else
          vs_add_products(sums[r], x, weights);
      }
      if (i % 2) continue;
      PREFETCH(c->ahead);
      c->ahead = (uintptr_t)opaque((const char *)(c->ahead + (uintptr_t)(2 * c->ahead_step)));
    }
    UNROLLED (r, rows)
      EACH_VECTOR (v) {
        const qf_int at = r * PANEL_BYTES + v * VECTOR_BYTES;
        vi_store(c->to + at, vs_widened(sums[r][v], c->from + at));
      }
  }
}

INLINE void span_tile(const gemm_block *p, span_panel *panel, int rows, qf_int first,
                      qf_int ahead_step) {
  const requantizer *out = &panel->to->requantizer;
  span_cursor c = {.a = p->rows + first * p->pitch_bytes,
                   .b = panel->weights,
                   .from = (const char *)panel->starts,
                   .to = panel->to->sums + (is_open(out) || p->tokens ? 0 : first * PANEL_BYTES),
                   .pitch = p->pitch_bytes,
                   .ahead_step = ahead_step,
                   .ahead = panel->ahead};
  panel->ahead += (uintptr_t)(p->k * ahead_step);
  if (p->cold_count) fetch_cold_rows(p, 1, first, rows);
  for (qf_int left = p->k; left > 0; left -= CHUNK_STEPS) {
    const spans *s = panel->proofs++;
    add_spans(&c, s->wholes, 16, rows);
    add_spans(&c, s->halves, 8, rows);
    add_spans(&c, s->quads, 4, rows);
    if (s->rest) add_unproved(c, s->rest, left, rows);
    if (left <= CHUNK_STEPS) break;
    c.a += 4 * CHUNK_STEPS;
    c.b += CHUNK_STEPS * PANEL_BYTES;
    c.from = c.to;
  }
  if (!is_open(out) && !p->tokens) return;
  vi sums[QF_SPAN_MR][VECTORS];
  UNROLLED (r, rows)
    EACH_VECTOR (v) sums[r][v] = vi_load(c.to + r * PANEL_BYTES + v * VECTOR_BYTES);
  if (p->tokens)
    write_tokens(out->epilogue, p->tokens, first, rows, sums);
  else
    write_tile(out, first, rows, sums);
}

/* All proofs come first, so that no branch of the tiles waits for a vector's result. */
INLINE void start_panel(const gemm_block *p, qf_int j, span_panel *panel) {
  const qf_int limit_bytes = norm_bytes(1, p->k), weight_bytes = p->k * PANEL_BYTES;
  const qf_int tiles = ceil_div(p->count, QF_SPAN_MR), chunks = ceil_div(p->k, CHUNK_STEPS);
  const char *const limits = p->limits + j * limit_bytes;
  spans *const proofs = (spans *)p->scratch + j * tiles * chunks;
  for (qf_int i = 0, step = 0; i < chunks; i++, step += CHUNK_STEPS)
    prove(p->norms + 2 * step, limit_bytes, limits + 2 * step, min(CHUNK_STEPS, p->k - step), tiles,
          proofs + i, chunks);
  for (qf_int i = 0; i < limit_bytes; i += 64)
    PREFETCH((uintptr_t)limits + (uintptr_t)(p->panels * limit_bytes + i));
  panel->to = &p->to[j];
  panel->weights = p->weights + j * weight_bytes;
  panel->proofs = proofs;
  panel->ahead = (uintptr_t)panel->weights + (uintptr_t)(p->panels * weight_bytes);
  UNROLLED (r, QF_SPAN_MR)
    EACH_VECTOR (v) panel->starts[r][v] = p->to[j].start[v];
}

/* Panels are used in the order of their addresses, so each tile fetches its share of the next. */
OUTLINED void gemm_u8s8_spans(const gemm_block *p) {
  span_panel panels[SPAN_PANELS], *const end = panels + p->panels;
  for (qf_int j = 0; j < p->panels; j++) start_panel(p, j, &panels[j]);
  const qf_int step = (int)(PANEL_BYTES * QF_SPAN_MR + p->count - 1) / (int)p->count;
  qf_int row = 0;
  for (; row + QF_SPAN_MR <= p->count; row += QF_SPAN_MR)
    for (span_panel *panel = panels; panel != end; panel++)
      span_tile(p, panel, QF_SPAN_MR, row, step);
  UNROLLED (rest, QF_SPAN_MR)
    if (rest && rest == p->count - row)
      for (span_panel *panel = panels; panel != end; panel++)
        span_tile(p, panel, rest, row, min(step * rest / QF_SPAN_MR + 1, PANEL_BYTES));
}

#else
#define gemm_u8s8_spans 0
#define measure_rows(rows, count, pitch, k, zero_point, norms) (void)(count)
#endif

#endif
