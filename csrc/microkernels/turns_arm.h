/* The inner loops of gemm_arm.h. A turn of a loop is two steps of K: a vector of codes for each two
 * rows, and four quarters of two vectors of weights.
 *
 * They are volatile assembly, so that no compiler moves or merges instructions. The order comes
 * from benchmarks/arm_loops.py, whose small cores start and finish instructions in order: one that
 * is quicker than a product waits for it, and holds up the next. Hence loads take a slow form, and
 * counting is left to the end of a turn, where the branch waits anyway. */
#ifndef QF_TURNS_ARM_H
#define QF_TURNS_ARM_H

#include "panel.h"

#ifdef LANE_PRODUCTS
#define INTERLEAVED_MR 6
#else
#define INTERLEAVED_MR 4
#endif
#define ROW_PAIRS (INTERLEAVED_MR / 2)
#define TURN_BYTES (8 * INTERLEAVED_MR)
#define QUARTER_BYTES (2 * VECTOR_BYTES)

#ifdef INTERLEAVES_ROWS

/* Where a tile's turn is, and what it fetches for later tiles. */
typedef struct {
  const char *codes, *weights;
  uintptr_t ahead;
  qf_int ahead_step;
} tile_cursor;

#define ADVANCE(x, by) __asm__ volatile("add %0, %0, %1" : "+r"(x) : "I"(by))
#define ADVANCE_TWICE(x, by) __asm__ volatile("add %0, %0, %1, lsl 1" : "+r"(x) : "r"(by))
#define COUNT_DOWN(x) __asm__ volatile("sub %0, %0, 1" : "+r"(x))
#define FETCH(address) __asm__ volatile("prfm pldl2keep, [%0]" : : "r"(address))
#define PRODUCT(instruction) __asm__ volatile(instruction : "+w"(sum) : "w"(codes), "w"(weights))

#ifdef LANE_PRODUCTS
#ifdef MATRIX_PRODUCTS
#define LANE_DOT "sudot"
#else
#define LANE_DOT "sdot"
#endif

/* vi_dot8 with one lane of `codes` for all columns. */
INLINE vi lane_product(vi sum, vi codes, int lane, vi weights) {
  if (lane == 0) PRODUCT(LANE_DOT " %0.4s, %2.16b, %1.4b[0]");
  if (lane == 1) PRODUCT(LANE_DOT " %0.4s, %2.16b, %1.4b[1]");
  if (lane == 2) PRODUCT(LANE_DOT " %0.4s, %2.16b, %1.4b[2]");
  if (lane == 3) PRODUCT(LANE_DOT " %0.4s, %2.16b, %1.4b[3]");
  return sum;
}

/* The registers that the sums leave. */
typedef struct {
  vi codes[ROW_PAIRS], weights[2][2];
} factors;

INLINE void load_first_factors(factors *f, const tile_cursor *at, int rows) {
  UNROLLED (pair, (rows + 1) / 2) f->codes[pair] = vi_load(at->codes + pair * VECTOR_BYTES);
  UNROLLED (i, 2) f->weights[0][i] = vi_load(at->weights + i * VECTOR_BYTES);
}

/* Takes the first factors as loaded. If there is `more`, it loads those of the next turn. */
INLINE void turn(factors *f, const tile_cursor *at, int steps, int more, int rows,
                 vi sums[][VECTORS]) {
  UNROLLED (quarter, 2 * steps)
    UNROLLED (r, rows) {
      const int pair = r / 2, lane = r % 2 * 2 + quarter / 2, next = quarter + 1;
      UNROLLED (i, 2) {
        vi *const sum = &sums[r][quarter % 2 * 2 + i];
        *sum = lane_product(*sum, f->codes[pair], lane, f->weights[quarter % 2][i]);
        if (!r && (more || next < 2 * steps))
          f->weights[next % 2][i] = load_indexed(at->weights, (2 * next + i) * VECTOR_BYTES);
      }
      if (more && quarter == 3 && (r % 2 || r + 1 == rows))
        f->codes[pair] = load_indexed(at->codes, TURN_BYTES + pair * VECTOR_BYTES);
    }
}

#else
/* Without dot products, 16 bits hold the sum of an even and an odd term: hence the pair limit.
 * `even` and `odd` are a row's codes for one step, in every lane. Half of a row's products are
 * `unadded` until the next row. `ld2` takes no offset, so each `later` quarter has a pointer. */
typedef struct {
  vi codes[ROW_PAIRS], even, odd, unadded[2];
  uint8x16x2_t weights[2];
  const uint8_t *later[4];
} factors;

#define DUPLICATE(first, second)                                                 \
  __asm__ volatile("dup %0.8h, %2.h[" #first "]\n\tdup %1.8h, %2.h[" #second "]" \
                   : "=&w"(f->even), "=w"(f->odd)                                \
                   : "w"(f->codes[row / 2]))

INLINE void duplicate_codes(factors *f, int step, int row) {
  const int lane = row % 2 * 2 + step;
  if (lane == 0) DUPLICATE(0, 1);
  if (lane == 1) DUPLICATE(2, 3);
  if (lane == 2) DUPLICATE(4, 5);
  if (lane == 3) DUPLICATE(6, 7);
}

INLINE void load_first_factors(factors *f, const tile_cursor *at, int rows) {
  const uint8_t *const weights = (const uint8_t *)at->weights;
  UNROLLED (pair, (rows + 1) / 2) f->codes[pair] = vi_load(at->codes + pair * VECTOR_BYTES);
  UNROLLED (quarter, 2) f->weights[quarter] = vld2q_u8(weights + quarter * QUARTER_BYTES);
  UNROLLED (quarter, 4) f->later[quarter] = weights + (quarter + 2) * QUARTER_BYTES;
  duplicate_codes(f, 0, 0);
  f->unadded[0] = f->unadded[1] = vi_set(0);
}

#define HALVES(product, access, low, high, codes, weights)                              \
  __asm__ volatile(product " %0.8h, %3.8b, %2.8b\n\t" product "2 %1.8h, %3.16b, %2.16b" \
                   : access(low), access(high)                                          \
                   : "w"(codes), "w"(weights))
#define WIDEN(sum, half) __asm__ volatile("sadalp %0.4s, %1.8h" : "+w"(sum) : "w"(half))
#define LOAD_PARTED(even, odd, from) \
  __asm__ volatile("ld2 {%0.16b, %1.16b}, [%2]" : "=w"(even), "=w"(odd) : "r"(from) : "memory")

/* The rows overlap, so that no instruction needs any of the five before it. Registers have names,
 * because `ld2` needs neighbours, and because GCC would copy between others. */
INLINE void turn(factors *f, const tile_cursor *at, int steps, int more, int rows,
                 vi sums[][VECTORS]) {
  register uint8x16_t even0 __asm__("v0") = f->weights[0].val[0];
  register uint8x16_t odd0 __asm__("v1") = f->weights[0].val[1];
  register uint8x16_t even1 __asm__("v2") = f->weights[1].val[0];
  register uint8x16_t odd1 __asm__("v3") = f->weights[1].val[1];
  register vi h0 __asm__("v4"), h1 __asm__("v5");
  register vi h2 __asm__("v6") = f->unadded[0], h3 __asm__("v7") = f->unadded[1];
  UNROLLED (step, steps)
    UNROLLED (r, rows) {
      const int last = r + 1 == rows, goes_on = more || !last || step + 1 < steps;
      const vi even = f->even, odd = f->odd;
      vi *const before = sums[(r + rows - 1) % rows];
      if (more && step && (r % 2 || last))
        f->codes[r / 2] = load_indexed(at->codes, TURN_BYTES + r / 2 * VECTOR_BYTES);
      HALVES("smull", "=&w", h0, h1, even, even0);
      WIDEN(before[2], h2);
      WIDEN(before[3], h3);
      HALVES("smull", "=&w", h2, h3, even, even1);
      HALVES("smlal", "+w", h0, h1, odd, odd0);
      if (last && goes_on) LOAD_PARTED(even0, odd0, f->later[2 * step]);
      if (goes_on) duplicate_codes(f, (step + last) % 2, (r + 1) % rows);
      HALVES("smlal", "+w", h2, h3, odd, odd1);
      if (last && goes_on) LOAD_PARTED(even1, odd1, f->later[2 * step + 1]);
      WIDEN(sums[r][0], h0);
      WIDEN(sums[r][1], h1);
    }
  if (!more) {
    WIDEN(sums[rows - 1][2], h2);
    WIDEN(sums[rows - 1][3], h3);
    return;
  }
  f->weights[0].val[0] = even0, f->weights[0].val[1] = odd0;
  f->weights[1].val[0] = even1, f->weights[1].val[1] = odd1;
  f->unadded[0] = h2, f->unadded[1] = h3;
  UNROLLED (quarter, 4) ADVANCE(f->later[quarter], 2 * PANEL_BYTES);
}
#endif

/* These loops add at least one turn to the sums, and leave the cursor after the last. */
INLINE void lane_turns(tile_cursor *at, qf_int turns, int rows, vi sums[][VECTORS]) {
  factors f;
  load_first_factors(&f, at, rows);
  for (qf_int left = turns - 1; left;) {
    FETCH(at->ahead);
    turn(&f, at, 2, 1, rows, sums);
    COUNT_DOWN(left);
    ADVANCE_TWICE(at->ahead, at->ahead_step);
    ADVANCE(at->codes, TURN_BYTES);
    ADVANCE(at->weights, 2 * PANEL_BYTES);
  }
  turn(&f, at, 2, 0, rows, sums);
  at->codes += TURN_BYTES;
  at->weights += 2 * PANEL_BYTES;
}

INLINE void lane_step(const tile_cursor *at, int rows, vi sums[][VECTORS]) {
  factors f;
  load_first_factors(&f, at, rows);
  turn(&f, at, 1, 0, rows, sums);
}

#ifdef MATRIX_PRODUCTS
/* Two rows of eight codes by two columns of eight weights. */
INLINE vi matrix_product(vi sum, vi codes, vi weights) {
  PRODUCT("usmmla %0.4s, %1.16b, %2.16b");
  return sum;
}

/* Two rows' sums hold a vector's first two columns, and its last two. */
INLINE void multiply_quarter(const vi codes[], const vi weights[2], int quarter, int rows,
                             vi sums[][VECTORS]) {
  UNROLLED (r, rows + rows % 2)
    sums[r][quarter] = matrix_product(sums[r][quarter], codes[r / 2], weights[r % 2]);
}

/* `ld1` needs neighbouring registers, which both compilers give without copies only by name. */
#define LOAD_TWO(to, from, first, second)                                                     \
  do {                                                                                        \
    register vi x __asm__(first), y __asm__(second);                                          \
    __asm__ volatile("ld1 {%0.16b, %1.16b}, [%2]" : "=w"(x), "=w"(y) : "r"(from) : "memory"); \
    (to)[0] = x, (to)[1] = y;                                                                 \
  } while (0)

INLINE void load_quarter(factors *f, int quarter, const char *from) {
  if (quarter % 2)
    LOAD_TWO(f->weights[1], from, "v2", "v3");
  else
    LOAD_TWO(f->weights[0], from, "v0", "v1");
}

INLINE void load_row_pairs(factors *f, const char *from, int rows) {
  if (rows > 2)
    LOAD_TWO(f->codes, from, "v4", "v5");
  else
    f->codes[0] = load_indexed(from, 0);
  if (rows > 4) {
    register vi last __asm__("v6"); /* Or GCC 14 copies its neighbour. */
    __asm__ volatile("ldr %q0, [%1, 32]" : "=w"(last) : "r"(from) : "memory");
    f->codes[2] = last;
  }
}

/* Each quarter makes room for the one after next. `ld1` takes no offset, so each has a pointer. */
INLINE void matrix_turn(factors *f, const char *const later[4], int more, int rows,
                        vi sums[][VECTORS]) {
  UNROLLED (quarter, 4) {
    multiply_quarter(f->codes, f->weights[quarter % 2], quarter, rows, sums);
    if (more || quarter < 2) load_quarter(f, quarter, later[quarter]);
  }
}

INLINE void matrix_turns(tile_cursor *at, qf_int turns, int rows, vi sums[][VECTORS]) {
  factors f;
  const char *later[4];
  UNROLLED (quarter, 4) later[quarter] = at->weights + (quarter + 2) * QUARTER_BYTES;
  UNROLLED (quarter, 2) load_quarter(&f, quarter, at->weights + quarter * QUARTER_BYTES);
  load_row_pairs(&f, at->codes, rows);
  at->codes += TURN_BYTES;
  for (qf_int left = turns - 1; left;) {
    matrix_turn(&f, later, 1, rows, sums);
    load_row_pairs(&f, at->codes, rows);
    FETCH(at->ahead);
    ADVANCE_TWICE(at->ahead, at->ahead_step);
    COUNT_DOWN(left);
    UNROLLED (quarter, 4) ADVANCE(later[quarter], 2 * PANEL_BYTES);
    ADVANCE(at->codes, TURN_BYTES); /* If an UNROLLED loop came last, GCC would unroll this too. */
  }
  matrix_turn(&f, later, 0, rows, sums);
  at->weights += turns * 2 * PANEL_BYTES;
}
#else
#define matrix_turns lane_turns
#endif

#undef ADVANCE
#undef ADVANCE_TWICE
#undef COUNT_DOWN
#undef FETCH
#undef PRODUCT
#undef LOAD_TWO
#undef LANE_DOT
#undef HALVES
#undef WIDEN
#undef LOAD_PARTED
#undef DUPLICATE
#endif

#endif
