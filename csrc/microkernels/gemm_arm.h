/* The U8S8 microkernels for 64-bit Arm. Both read rows that `interleave_rows` has laid out for a
 * whole block, so that their loops only load and multiply. A turn of a loop is two steps of K. For
 * each turn, a tile has one vector for each two rows.
 *
 * U8S8_LANES multiplies plain panels by one lane of those vectors at a time. U8S8_MATRIX multiplies
 * two rows by two columns, so its panels hold both steps of a turn together for each column. An odd
 * last step is plain. */
#ifndef QF_GEMM_ARM_H
#define QF_GEMM_ARM_H

#include "gemm.h"

#ifdef LANE_PRODUCTS
#define INTERLEAVED_MR 6
#else
#define INTERLEAVED_MR 4
#endif
#define ROW_PAIRS (INTERLEAVED_MR / 2)
#define TURN_BYTES (8 * INTERLEAVED_MR)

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

#ifdef LANE_PRODUCTS
#ifdef MATRIX_PRODUCTS
#define LANE_DOT "sudot"
#else
#define LANE_DOT "sdot"
#endif

/* Volatile, so that no compiler moves products or loads: a core that runs in order needs them as
 * they are written. */
#define PRODUCT(instruction) __asm__ volatile(instruction : "+w"(sum) : "w"(codes), "w"(weights))

/* vi_dot8 with one lane of `codes` for all columns. */
INLINE vi lane_product(vi sum, vi codes, int lane, vi weights) {
  if (lane == 0) PRODUCT(LANE_DOT " %0.4s, %2.16b, %1.4b[0]");
  if (lane == 1) PRODUCT(LANE_DOT " %0.4s, %2.16b, %1.4b[1]");
  if (lane == 2) PRODUCT(LANE_DOT " %0.4s, %2.16b, %1.4b[2]");
  if (lane == 3) PRODUCT(LANE_DOT " %0.4s, %2.16b, %1.4b[3]");
  return sum;
}

/* Two rows of eight codes by two columns of eight weights. */
INLINE vi matrix_product(vi sum, vi codes, vi weights) {
#ifdef MATRIX_PRODUCTS
  PRODUCT("usmmla %0.4s, %1.16b, %2.16b");
#else
  (void)codes, (void)weights;
#endif
  return sum;
}

#undef PRODUCT
#undef LANE_DOT

/* The registers that the sums leave. Weights come two vectors at a time, four times a turn. */
typedef struct {
  vi codes[ROW_PAIRS], weights[2][2];
} factors;

INLINE void load_weights(factors *f, const char *b, int quarter) {
  UNROLLED (i, 2) f->weights[quarter % 2][i] = vi_load(b + (2 * quarter + i) * VECTOR_BYTES);
}

INLINE void load_first_factors(factors *f, const char *a, const char *b, int rows) {
  UNROLLED (pair, (rows + 1) / 2) f->codes[pair] = vi_load(a + pair * VECTOR_BYTES);
  load_weights(f, b, 0);
}

/* For matrix products, two rows' sums hold a vector's first two columns, and its last two. */
INLINE void multiply_pair(const factors *f, int type, int quarter, int pair, int rows,
                          vi sums[][VECTORS]) {
  UNROLLED (i, 2) {
    const vi codes = f->codes[pair], weights = f->weights[quarter % 2][i];
    const int v = quarter % 2 * 2 + i, step = quarter / 2, r = 2 * pair;
    if (type == QF_U8S8_MATRIX)
      sums[r + i][quarter] = matrix_product(sums[r + i][quarter], codes, weights);
    else
      UNROLLED (j, 2)
        if (r + j < rows)
          sums[r + j][v] = lane_product(sums[r + j][v], codes, 2 * j + step, weights);
  }
}

/* Takes the first factors as loaded. If there is `more`, it loads those of the next turn. */
INLINE void turn(factors *f, int type, int steps, int more, const char *a, const char *b, int rows,
                 vi sums[][VECTORS]) {
  UNROLLED (quarter, 2 * steps) {
    if (quarter + 1 < 2 * steps || more) load_weights(f, b, quarter + 1);
    UNROLLED (pair, (rows + 1) / 2) {
      multiply_pair(f, type, quarter, pair, rows, sums);
      if (quarter == 3 && more) f->codes[pair] = vi_load(a + TURN_BYTES + pair * VECTOR_BYTES);
    }
  }
}

#else
/* Without dot products, 16 bits hold the sum of an even and an odd term: hence the pair limit. A
 * row's products come in an order that keeps a core busy even if it runs them in that order. */
#define ROW_PRODUCTS(even, odd)                                                  \
  __asm__ volatile("dup %[e].8h, %[x].h[" #even "]\n\t"                          \
                   "dup %[o].8h, %[x].h[" #odd "]\n\t"                           \
                   "smull %0.8h, %[e0].8b, %[e].8b\n\t"                          \
                   "smull2 %1.8h, %[e0].16b, %[e].16b\n\t"                       \
                   "smull %2.8h, %[e1].8b, %[e].8b\n\t"                          \
                   "smull2 %3.8h, %[e1].16b, %[e].16b\n\t"                       \
                   "smlal %0.8h, %[o0].8b, %[o].8b\n\t"                          \
                   "smlal2 %1.8h, %[o0].16b, %[o].16b\n\t"                       \
                   "smlal %2.8h, %[o1].8b, %[o].8b\n\t"                          \
                   "smlal2 %3.8h, %[o1].16b, %[o].16b"                           \
                   : "=&w"(halves[0]), "=&w"(halves[1]), "=&w"(halves[2]),       \
                     "=&w"(halves[3]), [e] "=&w"(spare[0]), [o] "=&w"(spare[1])  \
                   : [x] "w"(codes), [e0] "w"(low.val[0]), [o0] "w"(low.val[1]), \
                     [e1] "w"(high.val[0]), [o1] "w"(high.val[1]))

INLINE void add_row(vi sums[VECTORS], vi codes, int lane, uint8x16x2_t low, uint8x16x2_t high) {
  vi halves[VECTORS], spare[2];
  switch (lane) {
  case 0: ROW_PRODUCTS(0, 1); break;
  case 1: ROW_PRODUCTS(2, 3); break;
  case 2: ROW_PRODUCTS(4, 5); break;
  default: ROW_PRODUCTS(6, 7);
  }
  EACH_VECTOR (v) __asm__ volatile("sadalp %0.4s, %1.8h" : "+w"(sums[v]) : "w"(halves[v]));
}

#undef ROW_PRODUCTS

typedef struct {
  vi codes[ROW_PAIRS];
} factors;

INLINE void load_first_factors(factors *f, const char *a, const char *b, int rows) {
  (void)b;
  UNROLLED (pair, (rows + 1) / 2) f->codes[pair] = vi_load(a + pair * VECTOR_BYTES);
}

INLINE void turn(factors *f, int type, int steps, int more, const char *a, const char *b, int rows,
                 vi sums[][VECTORS]) {
  (void)type;
  UNROLLED (step, steps) {
    const uint8_t *const weights = (const uint8_t *)b + step * PANEL_BYTES;
    const uint8x16x2_t low = vld2q_u8(weights), high = vld2q_u8(weights + 2 * VECTOR_BYTES);
    UNROLLED (r, rows) add_row(sums[r], f->codes[r / 2], r % 2 * 2 + step, low, high);
  }
  if (more) load_first_factors(f, a + TURN_BYTES, b, rows);
}
#endif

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
  const char *b = p->weights;
  vi sums[INTERLEAVED_MR][VECTORS];
  factors f;
  if (p->cold_count) fetch_cold_rows(p, 1, first, rows);
  UNROLLED (r, INTERLEAVED_MR)
    EACH_VECTOR (v) sums[r][v] = p->to->start[v];
  if (p->k > 1) {
    const char *const last = b + (p->k / 2 - 1) * 2 * PANEL_BYTES;
    if (type == QF_U8S8_MATRIX) exchange_halves(rows, sums);
    load_first_factors(&f, a, b, rows);
    for (; b != last; a += TURN_BYTES, b += 2 * PANEL_BYTES) {
      PREFETCH(ahead);
      ahead += (uintptr_t)(2 * ahead_step);
      turn(&f, type, 2, 1, a, b, rows, sums);
    }
    turn(&f, type, 2, 0, a, b, rows, sums);
    if (type == QF_U8S8_MATRIX) exchange_halves(rows, sums);
    a += TURN_BYTES;
    b += 2 * PANEL_BYTES;
  }
  if (p->k % 2) {
    load_first_factors(&f, a, b, rows);
    turn(&f, QF_U8S8_LANES, 1, 0, a, b, rows, sums);
  }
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
  factors f;
  UNROLLED (pair, (rows + 1) / 2)
    f.codes[pair] = first_halves(load_steps(x + 2 * pair * pitch, steps),
                                 load_steps(x + min(2 * pair + 1, rows - 1) * pitch, steps));
  load_weights(&f, b, 0);
  turn(&f, steps == 2 ? QF_U8S8_MATRIX : QF_U8S8_LANES, steps, 0, x, b, rows, sums);
}
#else
#define gemm_u8s8_matrix 0
#endif

#endif
