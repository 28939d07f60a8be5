/* The inner loop of every matrix product: rows times packed panels.
 * A packed panel is `depth` steps of four bytes for each of its columns. */
#ifndef QF_PRODUCT_H
#define QF_PRODUCT_H

#include "outlet.h"

/* AVX2's loops are limited by their number of instructions, so two steps share the loop's own. */
#define STEPS_A_TURN (LANES == 8 ? 2 : 1)

/* What one panel's sums start from, and where they go. */
typedef struct {
  vi start[VECTORS];
  char *sums;
  outlet outlet; /* For bytes only. */
} target;

/* Floats that the epilogue will read or write, and that have probably left the core's caches. */
typedef struct {
  uintptr_t first;
  qf_int pitch_bytes;
} cold_rows;

/* `weights` are up to TILE_PANELS packed `panels`, one after the other. */
typedef struct {
  const char *rows, *weights;
  qf_int count, pitch_bytes, step_bytes, depth, panels, cold_count;
  cold_rows cold[2]; /* For bytes only. */
  target to[TILE_PANELS];
} product;

INLINE vi multiply_add(int dot, vi sum, vi a, vi b) {
  if (dot == QF_BYTES) return vi_dot8(sum, a, b);
  if (dot == QF_WIDE) return vi_dot16(sum, a, b);
  return vf_bits(vf_fma(vf_from_bits(a), vf_from_bits(b), vf_from_bits(sum)));
}

INLINE void product_step(const product *p, int dot, int panels, int rows, const char *a,
                         const char *b, vi sums[][TILE_ROWS][VECTORS]) {
  vi weights[TILE_PANELS][VECTORS];
  UNROLLED (j, panels)
    EACH_VECTOR (v) weights[j][v] = vi_load(b + j * p->depth * PANEL_BYTES + v * VECTOR_BYTES);
  UNROLLED (r, rows) {
    const char *from = a + r * p->pitch_bytes;
    const vi x = dot == QF_BYTES ? vi_splat_codes(from) : vi_splat(from);
    UNROLLED (j, panels)
      EACH_VECTOR (v) sums[j][r][v] = multiply_add(dot, sums[j][r][v], x, weights[j][v]);
  }
}

INLINE void end_tile(const target *to, int dot, qf_int first, int rows, vi sums[][VECTORS]) {
  if (dot == QF_BYTES && is_open(&to->outlet))
    write_tile(&to->outlet, first, rows, sums);
  else
    store_tile(to->sums + first * PANEL_BYTES, rows, sums);
}

INLINE void fetch_cold_rows(const product *p, int panels, qf_int first, int rows) {
  for (const cold_rows *c = p->cold; c != p->cold + p->cold_count; c++)
    for (qf_int row = first; row < first + rows; row++)
      for (qf_int i = 0; i < panels * PANEL_BYTES; i += 64)
        PREFETCH(c->first + (uintptr_t)(row * c->pitch_bytes + i));
}

INLINE void product_tile(const product *p, int dot, int panels, int rows, qf_int first,
                         uintptr_t ahead, qf_int ahead_step) {
  const qf_int step = dot == QF_REAL ? p->step_bytes : 4;
  const char *a = p->rows + first * p->pitch_bytes, *b = p->weights;
  const char *const end = b + p->depth * PANEL_BYTES;
  vi sums[TILE_PANELS][TILE_ROWS][VECTORS];
  if (LANES > 1 && dot == QF_BYTES && p->cold_count) fetch_cold_rows(p, panels, first, rows);
  UNROLLED (j, panels)
    UNROLLED (r, TILE_ROWS)
      EACH_VECTOR (v) sums[j][r][v] = p->to[j].start[v];
  if (p->depth % STEPS_A_TURN)
    product_step(p, dot, panels, rows, a, b, sums), a += step, b += PANEL_BYTES;
  for (; b != end; a += STEPS_A_TURN * step, b += STEPS_A_TURN * PANEL_BYTES) {
    PREFETCH(ahead);
    ahead += (uintptr_t)(STEPS_A_TURN * ahead_step);
    UNROLLED (k, STEPS_A_TURN)
      product_step(p, dot, panels, rows, a + k * step, b + k * PANEL_BYTES, sums);
  }
  UNROLLED (j, panels) end_tile(&p->to[j], dot, first, rows, sums[j]);
}

/* Panels are used in the order of their addresses, so each tile fetches its share of the next. */
INLINE void product_tiles(const product *p, int dot, int panels) {
  const qf_int width = panels * PANEL_BYTES;
  const qf_int step = (int)(width * TILE_ROWS + p->count - 1) / (int)p->count;
  uintptr_t ahead = (uintptr_t)p->weights + (uintptr_t)(p->depth * width);
  qf_int row = 0;
  for (; row + TILE_ROWS <= p->count; row += TILE_ROWS, ahead += (uintptr_t)(step * p->depth))
    product_tile(p, dot, panels, TILE_ROWS, row, ahead, step);
  UNROLLED (rest, TILE_ROWS)
    if (rest && rest == p->count - row)
      product_tile(p, dot, panels, rest, row, ahead, least(step * rest / TILE_ROWS + 1, width));
}

INLINE void multiply(const product *given, int dot) {
  const product p = *given; /* The stores of sums cannot change a copy. */
  if (TILE_PANELS == 1 || p.panels == TILE_PANELS)
    product_tiles(&p, dot, TILE_PANELS);
  else
    product_tiles(&p, dot, 1);
}

OUTLINED void multiply_bytes(const product *p) { multiply(p, QF_BYTES); }
OUTLINED void multiply_wide(const product *p) { multiply(p, QF_WIDE); }
OUTLINED void multiply_reals(const product *p) { multiply(p, QF_REAL); }

#endif
