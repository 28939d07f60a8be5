/* The U8S8 microkernels for 64-bit Arm. Both read rows that `interleave_rows` has laid out for a
 * whole block, so that their loops in turns_arm.h only load and multiply. For each turn of two
 * steps, a tile has one vector for each two rows.
 *
 * U8S8_LANES multiplies plain panels by one lane of those vectors at a time. U8S8_MATRIX multiplies
 * two rows by two columns, so its panels hold both steps of a turn together for each column. An odd
 * last step is plain. */
#ifndef QF_GEMM_ARM_H
#define QF_GEMM_ARM_H

#include "gemm.h"
#include "turns_arm.h"

INLINE qf_int interleaved_bytes(qf_int rows, qf_int k) {
  return ceil_div(rows, INTERLEAVED_MR) * ceil_div(k, 2) * TURN_BYTES;
}

#ifdef INTERLEAVES_ROWS

INLINE int reads_interleaved(qf_int type) {
  return type == QF_U8S8_LANES || type == QF_U8S8_MATRIX;
}

INLINE vi first_halves(vi a, vi b) { return (vi)vzip1q_u64((uint64x2_t)a, (uint64x2_t)b); }
INLINE vi second_halves(vi a, vi b) { return (vi)vzip2q_u64((uint64x2_t)a, (uint64x2_t)b); }

/* Up to four steps of a row, in the form that the products take. */
INLINE vi load_steps(const char *row, int steps) {
  vi codes = vi_set(0);
  if (steps == 2)
    codes = (vi)vcombine_u8(vld1_u8((const uint8_t *)row), vdup_n_u8(0));
  else
    memcpy(&codes, row, 4 * (size_t)steps);
#ifndef LANE_PRODUCTS
  const uint8x16_t even_first = {0, 2, 1, 3, 4, 6, 5, 7, 8, 10, 9, 11, 12, 14, 13, 15};
  codes = (vi)vqtbl1q_u8((uint8x16_t)codes, even_first);
#endif
  return (vi)veorq_u8((uint8x16_t)codes, vdupq_n_u8(CODE_OFFSET));
}

INLINE void interleave_steps(const char *const rows[], qf_int step, int steps, char *to) {
  UNROLLED (pair, ROW_PAIRS) {
    const vi a = load_steps(rows[2 * pair] + 4 * step, steps);
    const vi b = load_steps(rows[2 * pair + 1] + 4 * step, steps);
    char *const turn = to + step * (TURN_BYTES / 2) + pair * VECTOR_BYTES;
    vi_store(turn, first_halves(a, b));
    if (steps > 2) vi_store(turn + TURN_BYTES, second_halves(a, b));
  }
}

/* The last row also fills what is left of the last tile. */
OUTLINED void interleave_rows(const char *first, qf_int count, qf_int pitch, qf_int k, char *to) {
  for (qf_int row = 0; row < count; row += INTERLEAVED_MR, to += interleaved_bytes(1, k)) {
    const char *rows[INTERLEAVED_MR];
    UNROLLED (r, INTERLEAVED_MR) rows[r] = first + min(row + r, count - 1) * pitch;
    qf_int step = 0;
    for (; step + 4 <= k; step += 4) interleave_steps(rows, step, 4, to);
    UNROLLED (rest, 4)
      if (rest && rest == k - step) interleave_steps(rows, step, rest, to);
  }
}

/* Between sums by rows and sums of two by two, either way. */
INLINE void exchange_halves(int rows, vi sums[][VECTORS]) {
  UNROLLED (pair, (rows + 1) / 2)
    EACH_VECTOR (v) {
      const vi upper = sums[2 * pair][v], lower = sums[2 * pair + 1][v];
      sums[2 * pair][v] = first_halves(upper, lower);
      sums[2 * pair + 1][v] = second_halves(upper, lower);
    }
}

INLINE void interleaved_tile(const gemm_block *p, int type, int rows, qf_int first, const char *a,
                             uintptr_t ahead, qf_int ahead_step) {
  tile_cursor at = {a, p->weights, ahead, ahead_step};
  vi sums[INTERLEAVED_MR][VECTORS];
  if (p->cold_count) fetch_cold_rows(p, 1, first, rows);
  UNROLLED (r, INTERLEAVED_MR)
    EACH_VECTOR (v) sums[r][v] = p->to->start[v];
  if (p->k > 1 && type == QF_U8S8_LANES) lane_turns(&at, p->k / 2, rows, sums);
  if (p->k > 1 && type == QF_U8S8_MATRIX) {
    exchange_halves(rows, sums);
    matrix_turns(&at, p->k / 2, rows, sums);
    exchange_halves(rows, sums);
  }
  if (p->k % 2) lane_step(&at, rows, sums);
  end_tile(p->to, QF_U8S8, first, rows, sums);
}

/* Panels are used in the order of their addresses, so each tile fetches its share of the next. */
INLINE void interleaved_tiles(const gemm_block *p, int type) {
  const qf_int step = (int)(PANEL_BYTES * INTERLEAVED_MR + p->count - 1) / (int)p->count;
  uintptr_t ahead = (uintptr_t)p->weights + (uintptr_t)(p->k * PANEL_BYTES);
  const char *a = p->rows;
  qf_int row = 0;
  for (; row + INTERLEAVED_MR <= p->count; row += INTERLEAVED_MR) {
    interleaved_tile(p, type, INTERLEAVED_MR, row, a, ahead, step);
    a += interleaved_bytes(1, p->k);
    ahead += (uintptr_t)(step * p->k);
  }
  UNROLLED (rest, INTERLEAVED_MR)
    if (rest && rest == p->count - row)
      interleaved_tile(p, type, rest, row, a, ahead,
                       min(step * rest / INTERLEAVED_MR + 1, PANEL_BYTES));
}

OUTLINED void gemm_u8s8_lanes(const gemm_block *given) {
  const gemm_block p = local_copy(given, QF_U8S8);
  interleaved_tiles(&p, QF_U8S8_LANES);
}
#else
#define gemm_u8s8_lanes 0
#define reads_interleaved(type) 0
#define interleave_rows(rows, count, pitch, k, to) (void)0
#endif

#ifdef MATRIX_PRODUCTS
OUTLINED void gemm_u8s8_matrix(const gemm_block *given) {
  const gemm_block p = local_copy(given, QF_U8S8);
  interleaved_tiles(&p, QF_U8S8_MATRIX);
}

/* A turn of a matrix panel, or its odd last step, times rows that have not been interleaved. */
INLINE void add_plain_rows(const char *x, qf_int pitch, int rows, int steps, const char *b,
                           vi sums[][VECTORS]) {
  vi codes[ROW_PAIRS];
  UNROLLED (pair, (rows + 1) / 2)
    codes[pair] = first_halves(load_steps(x + 2 * pair * pitch, steps),
                               load_steps(x + min(2 * pair + 1, rows - 1) * pitch, steps));
  if (steps == 1) {
    EACH_VECTOR (v)
      UNROLLED (r, rows)
        sums[r][v] =
            lane_product(sums[r][v], codes[r / 2], r % 2 * 2, vi_load(b + v * VECTOR_BYTES));
    return;
  }
  vi weights[4][2]; /* Each quarter is loaded before the products of the one before. */
  UNROLLED (quarter, 5) {
    if (quarter < 4)
      UNROLLED (i, 2) weights[quarter][i] = vi_load(b + quarter * QUARTER_BYTES + i * VECTOR_BYTES);
    if (quarter) multiply_quarter(codes, weights[quarter - 1], quarter - 1, rows, sums);
  }
}
#else
#define gemm_u8s8_matrix 0
#endif

#endif
