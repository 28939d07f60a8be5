/* The GEMM microkernels: MR rows at a time times packed panels.
 * A packed panel is `k` steps of four bytes for each of its columns. */
#ifndef QF_GEMM_H
#define QF_GEMM_H

#include "epilogue.h"

/* AVX2's loops are limited by their number of instructions, so two steps share the loop's own. */
#define STEPS_A_TURN (LANES == 8 ? 2 : 1)

#define MAX_PANELS (INT16_SUMS ? QF_SPARSE_PANELS : TILE_PANELS)

/* What one panel's sums start from, and where they go. */
typedef struct {
  vi start[VECTORS];
  char *sums;
  requantizer requantizer; /* For U8S8 only. */
} target;

/* Floats that the epilogue will read or write, and that have probably left the core's caches. */
typedef struct {
  uintptr_t first;
  qf_int pitch_bytes;
} cold_rows;

/* `weights` are packed `panels`, one after the other: at most TILE_PANELS, unless for spans. */
typedef struct {
  const char *rows, *weights;
  qf_int count, pitch_bytes, step_bytes, k, panels, cold_count;
  const uint16_t *order; /* For fixed groups only. */
  const patch *tokens;   /* For those and spans: where tiles go, if they take `write_tokens`. */
  cold_rows cold[2];     /* For U8S8 only. */
  /* For spans only: the rows' norms, and the panels' limits on them. */
  const char *norms, *limits;
  const char *peaks; /* For sparse rows only. */
  char *scratch;
  const int32_t *row_terms; /* For S16_PAIRED only. */
  target to[MAX_PANELS];
} gemm_block;

INLINE vi multiply_add(int type, vi sum, vi a, vi b) {
  if (type == QF_U8S8) return vi_dot8(sum, a, b);
  if (type == QF_S16) return vi_dot16(sum, a, b);
  return vf_bits(vf_fma(vf_from_bits(a), vf_from_bits(b), vf_from_bits(sum)));
}

/* A tile is `panels` wide, and multiplies the first `vectors` of each. */
typedef struct {
  int panels, vectors;
} tile_width;

INLINE void gemm_step(const gemm_block *p, int type, tile_width w, int rows, const char *a,
                      const char *b, vi sums[][MR][VECTORS]) {
#ifdef PARTS_PAIRS
  if (type == QF_S16) {
    const parted_step step = vi_load_parted(b);
    vi pairs[MR];
    UNROLLED (r, rows) pairs[r] = load_indexed_lane(a, r * p->pitch_bytes);
    UNROLLED (r, rows) vi_dot16_parted(sums[0][r], pairs[r], step);
    return;
  }
#endif
#ifdef FMA_BY_LANE
  if (type == QF_F32) {
    vi step[VECTORS], x[MR];
    EACH_VECTOR (v) step[v] = load_indexed(b, v * VECTOR_BYTES);
    UNROLLED (r, rows) x[r] = load_indexed_lane(a, r * p->pitch_bytes);
    UNROLLED (r, rows) vf_fma_by_lane(sums[0][r], x[r], step);
    return;
  }
#endif
  vi weights[TILE_PANELS][VECTORS];
  if (LANES == 1) w = (tile_width){1, VECTORS}; /* Inlining is not forced there. */
  UNROLLED (j, w.panels)
    EACH_VECTOR (v) weights[j][v] = vi_load(b + j * p->k * PANEL_BYTES + v * VECTOR_BYTES);
  UNROLLED (r, rows) {
    const char *from = a + r * p->pitch_bytes;
    const vi x = type == QF_U8S8 ? vi_splat_codes(from) : vi_splat(from);
    UNROLLED (j, w.panels)
      UNROLLED (v, w.vectors) sums[j][r][v] = multiply_add(type, sums[j][r][v], x, weights[j][v]);
  }
}

INLINE void end_vectors(const target *to, int type, qf_int first, int rows, int vectors,
                        vi sums[][VECTORS]) {
  if (type == QF_U8S8 && is_open(&to->requantizer))
    write_vectors(&to->requantizer, first, rows, vectors, sums);
  else
    store_tile(to->sums + first * PANEL_BYTES, rows, sums);
}

INLINE void end_tile(const target *to, int type, qf_int first, int rows, vi sums[][VECTORS]) {
  end_vectors(to, type, first, rows, VECTORS, sums);
}

INLINE void fetch_cold_rows(const gemm_block *p, int panels, qf_int first, int rows) {
  for (const cold_rows *c = p->cold; c != p->cold + p->cold_count; c++)
    for (qf_int row = first; row < first + rows; row++)
      for (qf_int i = 0; i < panels * PANEL_BYTES; i += 64)
        PREFETCH(c->first + (uintptr_t)(row * c->pitch_bytes + i));
}

INLINE void gemm_tile(const gemm_block *p, int type, tile_width w, int rows, qf_int first,
                      uintptr_t ahead, qf_int ahead_step) {
  const qf_int step = type == QF_F32 ? p->step_bytes : 4;
  const char *a = p->rows + first * p->pitch_bytes, *b = p->weights;
  const char *const end = b + p->k * PANEL_BYTES;
  vi sums[TILE_PANELS][MR][VECTORS];
  if (LANES > 1 && type == QF_U8S8 && p->cold_count) fetch_cold_rows(p, w.panels, first, rows);
  UNROLLED (j, w.panels)
    UNROLLED (r, MR)
      EACH_VECTOR (v) sums[j][r][v] = p->to[j].start[v];
  if (p->k % STEPS_A_TURN) gemm_step(p, type, w, rows, a, b, sums), a += step, b += PANEL_BYTES;
  for (; b != end; a += STEPS_A_TURN * step, b += STEPS_A_TURN * PANEL_BYTES) {
    PREFETCH(ahead);
    ahead += (uintptr_t)(STEPS_A_TURN * ahead_step);
    UNROLLED (k, STEPS_A_TURN) gemm_step(p, type, w, rows, a + k * step, b + k * PANEL_BYTES, sums);
  }
  UNROLLED (j, w.panels) end_vectors(&p->to[j], type, first, rows, w.vectors, sums[j]);
}

/* Panels are used in the order of their addresses, so each tile fetches its share of the next. */
INLINE void gemm_tiles(const gemm_block *p, int type, tile_width w) {
  const qf_int width = w.panels * PANEL_BYTES;
  const qf_int step = (int)(width * MR + p->count - 1) / (int)p->count;
  uintptr_t ahead = (uintptr_t)p->weights + (uintptr_t)(p->k * width);
  qf_int row = 0;
  for (; row + MR <= p->count; row += MR, ahead += (uintptr_t)(step * p->k))
    gemm_tile(p, type, w, MR, row, ahead, step);
  UNROLLED (rest, MR)
    if (rest && rest == p->count - row)
      gemm_tile(p, type, w, rest, row, ahead, min(step * rest / MR + 1, width));
}

/* What the tiles read of a block. The stores of sums cannot change a copy. */
INLINE gemm_block local_copy(const gemm_block *given, int type) {
  gemm_block p;
  p.rows = given->rows;
  p.weights = given->weights;
  p.count = given->count;
  p.pitch_bytes = given->pitch_bytes;
  p.step_bytes = given->step_bytes;
  p.k = given->k;
  const int bytes = type == QF_U8S8 || type == QF_U8S8_INT16;
  p.cold_count = bytes ? given->cold_count : 0;
  for (qf_int i = 0; i < p.cold_count; i++) p.cold[i] = given->cold[i];
  /* A copy of the whole target would wait for the caller's stores to its parts. */
  UNROLLED (j, TILE_PANELS) {
    EACH_VECTOR (v) p.to[j].start[v] = given->to[j].start[v];
    p.to[j].sums = given->to[j].sums;
    if (bytes) p.to[j].requantizer = given->to[j].requantizer;
  }
  p.order = type == QF_U8S8_INT16 ? given->order : 0;
  p.tokens = type == QF_U8S8_INT16 ? given->tokens : 0;
  return p;
}

INLINE void multiply(const gemm_block *given, int type) {
  const gemm_block p = local_copy(given, type);
  if (TILE_PANELS == 1 || given->panels == TILE_PANELS)
    gemm_tiles(&p, type, (tile_width){TILE_PANELS, VECTORS});
  else
    gemm_tiles(&p, type, (tile_width){1, VECTORS});
}

OUTLINED void gemm_u8s8(const gemm_block *p) { multiply(p, QF_U8S8); }
OUTLINED void gemm_s16(const gemm_block *p) { multiply(p, QF_S16); }
OUTLINED void gemm_f32(const gemm_block *p) { multiply(p, QF_F32); }

/* For a last panel of which at most half is used. */
INLINE void multiply_half(const gemm_block *given, int type) {
  const gemm_block p = local_copy(given, type);
  gemm_tiles(&p, type, (tile_width){1, VECTORS / 2});
}

OUTLINED void gemm_u8s8_half(const gemm_block *p) { multiply_half(p, QF_U8S8); }
OUTLINED void gemm_s16_half(const gemm_block *p) { multiply_half(p, QF_S16); }

#endif
