/* The inner loop of every matrix product: rows times one packed panel.
 * A packed panel is `depth` steps of four bytes for each of its columns. */
#ifndef QF_PRODUCT_H
#define QF_PRODUCT_H

#include "outlet.h"

/* AVX2's loops are limited by their number of instructions, so two steps share the loop's own. */
#define STEPS_A_TURN (LANES == 8 ? 2 : 1)

typedef struct {
  const char *rows;
  qf_int count, pitch_bytes, step_bytes, depth;
  const char *panel;
  vi start[VECTORS];
  char *sums;
  outlet outlet; /* For bytes only. */
} product;

INLINE vi multiply_add(int dot, vi sum, vi a, vi b) {
  if (dot == QF_BYTES) return vi_dot8(sum, a, b);
  if (dot == QF_WIDE) return vi_dot16(sum, a, b);
  return vf_bits(vf_fma(vf_from_bits(a), vf_from_bits(b), vf_from_bits(sum)));
}

INLINE void product_step(int dot, int rows, const char *a, qf_int pitch, const char *b,
                         vi sums[TILE_ROWS][VECTORS]) {
  vi weights[VECTORS];
  EACH_VECTOR (v) weights[v] = vi_load(b + v * VECTOR_BYTES);
  UNROLLED (r, rows) {
    const vi x = dot == QF_BYTES ? vi_splat_codes(a + r * pitch) : vi_splat(a + r * pitch);
    EACH_VECTOR (v) sums[r][v] = multiply_add(dot, sums[r][v], x, weights[v]);
  }
}

INLINE void end_tile(const product *p, int dot, qf_int first, int rows, vi sums[][VECTORS]) {
  if (dot == QF_BYTES && is_open(&p->outlet))
    write_tile(&p->outlet, first, rows, sums);
  else
    store_tile(p->sums + first * PANEL_BYTES, rows, sums);
}

INLINE void product_tile(const product *p, int dot, int rows, qf_int first, uintptr_t ahead,
                         qf_int ahead_step) {
  const qf_int pitch = p->pitch_bytes, step = dot == QF_REAL ? p->step_bytes : 4;
  const char *a = p->rows + first * pitch, *b = p->panel;
  const char *const end = b + p->depth * PANEL_BYTES;
  vi sums[TILE_ROWS][VECTORS];
  UNROLLED (r, TILE_ROWS)
    EACH_VECTOR (v) sums[r][v] = p->start[v];
  if (p->depth % STEPS_A_TURN)
    product_step(dot, rows, a, pitch, b, sums), a += step, b += PANEL_BYTES;
  for (; b != end; a += STEPS_A_TURN * step, b += STEPS_A_TURN * PANEL_BYTES) {
    PREFETCH(ahead);
    ahead += (uintptr_t)(STEPS_A_TURN * ahead_step);
    UNROLLED (k, STEPS_A_TURN)
      product_step(dot, rows, a + k * step, pitch, b + k * PANEL_BYTES, sums);
  }
  end_tile(p, dot, first, rows, sums);
}

/* Panels are used in the order of their addresses, so each tile fetches its share of the next. */
INLINE void product_tiles(const product *given, int dot) {
  const product copy = *given, *p = &copy; /* The stores of sums cannot change a copy. */
  const qf_int step = (int)(PANEL_BYTES * TILE_ROWS + p->count - 1) / (int)p->count;
  uintptr_t ahead = (uintptr_t)p->panel + (uintptr_t)(p->depth * PANEL_BYTES);
  qf_int row = 0;
  for (; row + TILE_ROWS <= p->count; row += TILE_ROWS, ahead += (uintptr_t)(step * p->depth))
    product_tile(p, dot, TILE_ROWS, row, ahead, step);
  UNROLLED (rest, TILE_ROWS)
    if (rest && rest == p->count - row)
      product_tile(p, dot, rest, row, ahead, least(step * rest / TILE_ROWS + 1, PANEL_BYTES));
}

OUTLINED void multiply_bytes(const product *p) { product_tiles(p, QF_BYTES); }
OUTLINED void multiply_wide(const product *p) { product_tiles(p, QF_WIDE); }
OUTLINED void multiply_reals(const product *p) { product_tiles(p, QF_REAL); }

#endif
