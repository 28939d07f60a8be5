/* Products of up to MR rows with one block of a cache's keys or values, which is not packed. */
#ifndef QF_CACHE_PRODUCTS_H
#define QF_CACHE_PRODUCTS_H

#include "panel.h"

/* The widest tile. Only one row leaves registers for it. */
#define ROW_PANELS (PANEL == 32 ? 2 : 4)
#define AHEAD_STREAMS 4

/* `c` = `a` times `b`, or with `adds`, plus itself. As `b` is read, as much of the block `ahead` is
 * fetched, in AHEAD_STREAMS streams that lie `ahead_pitch` bytes apart. The items of `b` have
 * `size` bytes, as float32 or float16. */
typedef struct {
  const float *a;
  const char *b;
  float *c;
  qf_int a_pitch, b_pitch, c_pitch, k, adds, ahead_pitch;
  uintptr_t ahead;
} product;

#ifndef SUMS_IN_PLACE
INLINE vf vf_add_product(vf sum, vf a, vf b) { return vf_fma(a, b, sum); }
#endif

INLINE void product_step(const product *m, int size, int rows, int panels, qf_int i,
                         vf sums[][ROW_PANELS * VECTORS]) {
  vf b[ROW_PANELS * VECTORS];
  UNROLLED (v, panels * VECTORS) {
    const char *const from = m->b + size * (i * m->b_pitch + v * LANES);
    b[v] = size == 2 ? vf_load_halves(from) : vf_load(from);
  }
  UNROLLED (r, rows) {
    const vf a = vf_set(m->a[r * m->a_pitch + i]);
    UNROLLED (v, panels * VECTORS) sums[r][v] = vf_add_product(sums[r][v], a, b[v]);
  }
}

INLINE void product_tile(product *m, int size, int rows, int panels) {
  const int bytes = size * panels * PANEL;
  vf sums[MR][ROW_PANELS * VECTORS];
  UNROLLED (r, rows)
    UNROLLED (v, panels * VECTORS)
      sums[r][v] = m->adds ? vf_load(m->c + r * m->c_pitch + v * LANES) : vf_set(0);
  qf_int i = 0;
  for (; i + AHEAD_STREAMS <= m->k; i += AHEAD_STREAMS, m->ahead += bytes)
    UNROLLED (stream, AHEAD_STREAMS) {
      fetch_bytes(m->ahead + (uintptr_t)(stream * m->ahead_pitch), bytes);
      product_step(m, size, rows, panels, i + stream, sums);
    }
  for (; i < m->k; i++) product_step(m, size, rows, panels, i, sums);
  UNROLLED (r, rows)
    UNROLLED (v, panels * VECTORS) vf_store(m->c + r * m->c_pitch + v * LANES, sums[r][v]);
  m->b += bytes;
  m->c += panels * PANEL;
}

/* Computes whole panels, as many as hold `columns`. */
INLINE void product_rows(product m, int size, qf_int rows, qf_int columns) {
  qf_int panels = ceil_div(columns, PANEL);
  UNROLLED (r, MR) {
    if (r + 1 != rows) continue;
    const int wide = r == 0 ? ROW_PANELS : r == 1 ? 2 : TILE_PANELS;
    for (; wide > 1 && panels >= wide; panels -= wide) product_tile(&m, size, r + 1, wide);
    for (; panels; panels--) product_tile(&m, size, r + 1, 1);
  }
}

OUTLINED void rows_by_halves(const product *m, qf_int rows, qf_int columns) {
  product_rows(*m, 2, rows, columns);
}
OUTLINED void rows_by_floats(const product *m, qf_int rows, qf_int columns) {
  product_rows(*m, 4, rows, columns);
}

#endif
