/* Products with the 4-bit weights of nibbles.h. A few rows meet each block while it is in
 * registers. For more, panels are first expanded to the int8 that the other microkernels read.
 *
 * With QUADS, an instruction set has these operations on the 128-bit parts of its vectors:
 *   vi_pick_quads(table, selectors)  quad `i` is the 16 bytes at `table + 16 * selectors[i]`
 *   vi_splat_quad(codes)             16 codes in every quad, less CODE_OFFSET
 *   vi_look_up(tables, positions)    for each byte from 0 to 15, that byte of its quad's table
 *   vi_transpose_quads(a)            transposes each square that the quads of four vectors form */
#ifndef QF_GEMM_NIBBLES_H
#define QF_GEMM_NIBBLES_H

#include "gemm_arm.h"
#include "nibbles.h"

/* So many panels, far apart in memory, are read side by side for one row. */
#define NIBBLE_STREAMS 2

/* A panel's first column, and what its sums start from. */
typedef struct {
  vi start[VECTORS];
  qf_int column;
} nibble_panel;

#ifdef QUADS
#define NIBBLE_MR (LANES == 8 ? 5 : 4)
/* A row takes a register for each of a strip's four vectors. Where that is too many, the rows go
 * along the strip twice, with two vectors each time. */
#define NIBBLE_REGISTERS (LANES == 8 ? 8 : 16)
#define NIBBLES_AHEAD 2048

/* Where a strip's next blocks are. */
typedef struct {
  const char *codes, *codebooks;
  const uint8_t *selectors;
} strip_cursor;

INLINE strip_cursor strip_at(const qf_nibbles *w, qf_int column) {
  const qf_int index = column * blocks_in_row(w);
  return (strip_cursor){.codes = (const char *)w->codes + index * BLOCK_BYTES,
                        .codebooks = (const char *)w->codebooks,
                        .selectors = (const uint8_t *)w->selectors + index};
}

/* Some of a strip's vectors. */
typedef struct {
  int first, count;
} strip_part;

#define WHOLE_STRIP ((strip_part){0, 4})

INLINE void next_blocks(strip_cursor *c, strip_part part) {
  const uintptr_t ahead = (uintptr_t)c->codes + NIBBLES_AHEAD + part.first * VECTOR_BYTES;
  UNROLLED (line, part.count * VECTOR_BYTES / 64) PREFETCH(ahead + 64 * line);
  PREFETCH((uintptr_t)c->selectors + NIBBLES_AHEAD / BLOCK_BYTES);
  c->codes += LANES * BLOCK_BYTES;
  c->selectors += LANES;
}

#ifndef SHIFTS_BYTES
INLINE vi vi_high_nibbles(vi a) { return vi_and(vi_right(a, 4), vi_set(0x0F0F0F0F)); }
#endif

/* The int8 of the first and second halves of the blocks in vector `j`. */
INLINE void look_up_blocks(const strip_cursor *c, int j, vi *first, vi *second) {
  const vi levels = vi_pick_quads(c->codebooks, c->selectors + j * (LANES / 4));
  const vi codes = vi_load(c->codes + j * VECTOR_BYTES);
  *first = vi_look_up(levels, vi_and(codes, vi_set(0x0F0F0F0F)));
  *second = vi_look_up(levels, vi_high_nibbles(codes));
}

INLINE void add_blocks(const strip_cursor *c, strip_part part, const char *x, qf_int pitch,
                       int rows, vi sums[][4]) {
  UNROLLED (i, part.count) {
    const int j = part.first + i;
    vi first, second;
    look_up_blocks(c, j, &first, &second);
    UNROLLED (r, rows) {
      sums[r][j] = vi_dot8(sums[r][j], vi_splat_quad(x + r * pitch), first);
      sums[r][j] = vi_dot8(sums[r][j], vi_splat_quad(x + r * pitch + BLOCK_BYTES), second);
    }
  }
}

/* A row's last codes, followed by what adds nothing to a sum. */
INLINE void pad_last_block(const char *row, qf_int terms, char padded[BLOCK_WEIGHTS]) {
  fill_bytes(padded, CODE_OFFSET, BLOCK_WEIGHTS);
  copy_bytes(padded, row + terms - terms % BLOCK_WEIGHTS, terms % BLOCK_WEIGHTS);
}

INLINE void sum_strips(const qf_nibbles *w, const nibble_panel *panels, int streams, qf_int v,
                       strip_part part, const char *x, qf_int pitch, int rows, vi sums[][4]) {
  const qf_int terms = w->terms;
  strip_cursor c[NIBBLE_STREAMS];
  UNROLLED (s, streams) c[s] = strip_at(w, panels[s].column + v * LANES);
  UNROLLED (r, streams * rows)
    UNROLLED (j, part.count) sums[r][part.first + j] = vi_set(0);
  for (qf_int i = 0; i + BLOCK_WEIGHTS <= terms; i += BLOCK_WEIGHTS)
    UNROLLED (s, streams) {
      add_blocks(&c[s], part, x + i, pitch, rows, sums + s * rows);
      next_blocks(&c[s], part);
    }
  if (terms % BLOCK_WEIGHTS) {
    char last[NIBBLE_MR][BLOCK_WEIGHTS];
    UNROLLED (r, rows) pad_last_block(x + r * pitch, terms, last[r]);
    UNROLLED (s, streams) add_blocks(&c[s], part, last[0], BLOCK_WEIGHTS, rows, sums + s * rows);
  }
}

/* Stores one vector of sums for each stream and row, a panel apart. */
INLINE void multiply_strips(const qf_nibbles *w, const nibble_panel *panels, int streams, qf_int v,
                            const char *x, qf_int pitch, int rows, char *to) {
  const int count = 4 * streams * rows > NIBBLE_REGISTERS ? 2 : 4;
  vi sums[NIBBLE_MR][4];
  UNROLLED (pass, 4 / count)
    sum_strips(w, panels, streams, v, (strip_part){pass * count, count}, x, pitch, rows, sums);
  UNROLLED (r, streams * rows) {
    vi *s = sums[r];
    vi_transpose_quads(s);
    const vi total = vi_add(vi_add(s[0], s[1]), vi_add(s[2], s[3]));
    vi_store(to + r * PANEL_BYTES, vi_add(panels[r / rows].start[v], total));
  }
}

/* A panel of sums for each of `count` rows of codes. One row meets NIBBLE_STREAMS `panels`. */
OUTLINED void multiply_nibbles(const qf_nibbles *w, const nibble_panel *panels, const qf_tensor *x,
                               qf_int count, char *sums) {
  for (qf_int v = 0; v < VECTORS; v++, sums += VECTOR_BYTES) {
    if (count == 1)
      multiply_strips(w, panels, NIBBLE_STREAMS, v, (const char *)x->data, 0, 1, sums);
    for (qf_int first = 0; count > 1 && first < count; first += NIBBLE_MR) {
      const char *const row = (const char *)x->data + first * x->pitch;
      UNROLLED (r, NIBBLE_MR)
        if (r + 1 == min(NIBBLE_MR, count - first))
          multiply_strips(w, panels, 1, v, row, x->pitch, r + 1, sums + first * PANEL_BYTES);
    }
  }
}

/* Each panel's last block is written whole, and so may reach this far past the panel. */
#define EXPANSION_SLACK (BLOCK_WEIGHTS / 4 * PANEL_BYTES)

/* With `places`, each step of K goes where they say. */
INLINE void expand_steps(const qf_nibbles *w, qf_int column, qf_int count, const uint16_t *places,
                         char *to) {
  const qf_int terms = w->terms, k = ceil_div(terms, 4);
  const vi used = vi_set((int32_t)(UINT32_MAX >> 8 * (4 * k - terms)));
  strip_cursor c = strip_at(w, column);
  for (qf_int strip = 0; strip < count * VECTORS; strip++) {
    char *const start = to + strip / VECTORS * k * PANEL_BYTES + strip % VECTORS * VECTOR_BYTES;
    for (qf_int step = 0; step < k; step += 8, next_blocks(&c, WHOLE_STRIP)) {
      vi steps[8];
      UNROLLED (j, 4) look_up_blocks(&c, j, &steps[j], &steps[4 + j]);
      vi_transpose_quads(steps);
      vi_transpose_quads(steps + 4);
      UNROLLED (i, 8)
        vi_store(start + (places ? places[step + i] : step + i) * PANEL_BYTES, steps[i]);
    }
    char *const last = start + (places ? places[k - 1] : k - 1) * PANEL_BYTES;
    vi_store(last, vi_and(vi_load(last), used));
  }
}

/* Writes `count` panels from `column` on, as `gemm_u8s8` reads them. */
OUTLINED void expand_panels(const qf_nibbles *w, qf_int column, qf_int count, char *to) {
  expand_steps(w, column, count, 0, to);
}

#else
#define NIBBLE_MR 0
#define EXPANSION_SLACK 0
#define multiply_nibbles(w, panels, x, count, sums) (void)panels

OUTLINED void expand_panels(const qf_nibbles *w, qf_int column, qf_int count, char *to) {
  const qf_int terms = w->terms, k = ceil_div(terms, 4);
  for (qf_int j = 0; j < count * PANEL; j++) {
    char *step = to + j / PANEL * k * PANEL_BYTES + j % PANEL * 4;
    qf_int index = first_block(w, column + j);
    for (qf_int first = 0; first < terms; first += BLOCK_WEIGHTS, index += w->strip) {
      int8_t weights[BLOCK_WEIGHTS];
      expand_block(w, index, weights);
      for (qf_int i = terms - first; i < BLOCK_WEIGHTS; i++) weights[i] = 0;
      for (qf_int i = 0; i < min(BLOCK_WEIGHTS, terms - first); i += 4, step += PANEL_BYTES)
        copy_bytes(step, weights + i, 4);
    }
  }
}
#endif

/* The scratch that follows the slack, for the place of each step of K in a reordered panel. */
INLINE qf_int place_bytes(qf_int k) { return INT16_SUMS ? round_up(2 * k, PANEL_BYTES) : 0; }

#if INT16_SUMS
/* Writes one panel as `gemm_u8s8_int16` reads it, given its `order`. */
OUTLINED void expand_in_order(const qf_nibbles *w, qf_int column, const uint16_t *order, char *to) {
  const qf_int k = ceil_div(w->terms, 4);
  uint16_t *const places = (uint16_t *)(to + k * PANEL_BYTES + EXPANSION_SLACK);
  for (qf_int i = 0; i < k; i++) places[order[QF_INT16_STEPS + i]] = (uint16_t)i;
  for (qf_int i = k; i % 8; i++) places[i] = (uint16_t)k;
  expand_steps(w, column, 1, places, to);
}
#else
#define expand_in_order(w, column, order, to) (void)0
#endif

#ifdef MATRIX_PRODUCTS
/* expand_panels for `gemm_u8s8_matrix`, of weights that fill whole turns. */
OUTLINED void expand_matrix_panels(const qf_nibbles *w, qf_int column, qf_int count, char *to) {
  const qf_int k = w->terms / 4;
  strip_cursor c = strip_at(w, column);
  for (qf_int strip = 0; strip < count * VECTORS; strip++) {
    char *const start = to + strip / VECTORS * k * PANEL_BYTES + strip % VECTORS * 2 * VECTOR_BYTES;
    for (qf_int step = 0; step < k; step += 8, next_blocks(&c, WHOLE_STRIP))
      UNROLLED (pair, 2) {
        vi left[2], right[2];
        look_up_blocks(&c, 2 * pair, &left[0], &left[1]);
        look_up_blocks(&c, 2 * pair + 1, &right[0], &right[1]);
        UNROLLED (half, 2) {
          char *const at = start + (step + 4 * half) * PANEL_BYTES + pair * VECTOR_BYTES;
          vi_store(at, first_halves(left[half], right[half]));
          vi_store(at + 2 * PANEL_BYTES, second_halves(left[half], right[half]));
        }
      }
  }
}
#else
#define expand_matrix_panels expand_panels
#endif

#endif
