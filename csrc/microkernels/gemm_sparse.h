/* The U8S8 microkernel for rows that are mostly zeros, as ReLUs leave them deep in a network. It
 * takes one row at a time through QF_SPARSE_PANELS, and skips each pair of terms that are both
 * zero.
 *
 * Products are added in 16 bits for as long as that is sure to fit. `peaks` has, for each term,
 * half of its largest weight, rounded up. A pair's codes times those are its load, and the loads of
 * one 16-bit sum stay within SPARSE_CAPACITY. */
#ifndef QF_GEMM_SPARSE_H
#define QF_GEMM_SPARSE_H

#include "gemm.h"

/* A slab is so many steps of all panels. It stays in the first cache while the rows pass. */
#define SLAB_STEPS 32
#define SLAB_PAIRS (2 * SLAB_STEPS)
#define SLAB_BYTES (SLAB_STEPS * SPARSE_ROW_BYTES)
#define SPARSE_ROW_BYTES (QF_SPARSE_PANELS * PANEL_BYTES)
#define SPARSE_CAPACITY (INT16_MAX / 2)
#define SURVEYED_ROWS 16

/* The scratch: a slab, then 32-bit sums for each row. */
INLINE qf_int sparse_bytes(qf_int rows) { return SLAB_BYTES + rows * SPARSE_ROW_BYTES; }

#if INT16_SUMS

/* Writes the loads of a row's pairs in one slab, and returns a bit for each that has any. */
INLINE uint64_t survey(const char *row, const char *peaks, uint16_t loads[SLAB_PAIRS]) {
  uint64_t needed = 0;
  UNROLLED (half, 2) {
    vi load[2];
    UNROLLED (i, 2) {
      const qf_int at = (2 * half + i) * VECTOR_BYTES;
      load[i] = vs_products_at(vi_load(row + at), peaks + at);
      vi_store((char *)loads + at, load[i]);
    }
    const vi bytes = _mm256_permute4x64_epi64(_mm256_packs_epi16(load[0], load[1]), 0xD8);
    const uint32_t bits = (uint32_t)_mm256_movemask_epi8(_mm256_cmpgt_epi8(bytes, vi_set(0)));
    needed |= (uint64_t)bits << 32 * half;
  }
  return needed;
}

/* Whether a sample of the rows says that this beats spans. The costs are cycles on Zen 3, but
 * that of spans is set a tenth too low, since they lose less when the core is shared. */
OUTLINED int is_sparse(const gemm_block *p) {
  const qf_int a_pair = 7, a_sum = 35, a_row = 25, a_slab = 900, with_spans = 320;
  qf_int slabs = 0, pairs = 0, total = 0;
  for (qf_int step = 0, row = 0; step < p->k; step += SLAB_STEPS)
    for (row %= p->count; row < p->count; row += 11, slabs++) {
      uint16_t loads[SLAB_PAIRS];
      int32_t load = 0;
      const char *const codes = p->rows + row * p->pitch_bytes + 4 * step;
      pairs += __builtin_popcountll(survey(codes, p->peaks + 4 * step, loads));
      for (int i = 0; i < SLAB_PAIRS; i++) load += loads[i];
      total += load;
    }
  const qf_int fixed = a_sum + a_row + a_slab / p->count;
  return a_pair * pairs + a_sum * total / SPARSE_CAPACITY < (with_spans - fixed) * slabs;
}

/* A slab is [pair of terms][panel], a vector each. A lane has the pair's weights for a column of
 * the panel's first vector, and then for that of its second. */
INLINE void make_slab(const char *weights, qf_int panel_bytes, char *slab) {
  for (qf_int j = 0; j < QF_SPARSE_PANELS; j += 2)
    for (qf_int i = 0; i < SLAB_STEPS; i++)
      UNROLLED (next, 2) {
        const char *const from = weights + (j + next) * panel_bytes + i * PANEL_BYTES;
        char *const to = slab + i * SPARSE_ROW_BYTES + (j + next) * VECTOR_BYTES;
        const vi first = vi_load(from), second = vi_load(from + VECTOR_BYTES);
        vi_store(to, _mm256_blend_epi16(first, vi_left(second, 16), 0xAA));
        vi_store(to + SPARSE_ROW_BYTES / 2, _mm256_blend_epi16(vi_right(first, 16), second, 0xAA));
      }
}

/* GCC's own adds two instructions to a loop that has none to spare. */
INLINE qf_int lowest_bit(uint64_t bits) {
  qf_int index;
  __asm__("rep bsf %1, %0" : "=r"(index) : "r"(bits) : "cc");
  return index;
}

INLINE void multiply_pair(int adds, const char *row, const char *slab, qf_int pair, vi narrow[]) {
  int16_t codes;
  memcpy(&codes, row + 2 * pair, 2);
  const vi x = _mm256_set1_epi16(codes);
  UNROLLED (j, QF_SPARSE_PANELS) {
    const char *const b = slab + pair * (SPARSE_ROW_BYTES / 2) + j * VECTOR_BYTES;
    narrow[j] = adds ? vs_add_products_at(narrow[j], x, b) : vs_products_at(x, b);
  }
}

/* The pair limit lets any one pair start a 16-bit sum. */
INLINE void add_row(const char *row, const char *slab, uint64_t needed, const uint16_t *loads,
                    char *sums) {
  while (needed) {
    vi narrow[QF_SPARSE_PANELS];
    qf_int pair = lowest_bit(needed), room = SPARSE_CAPACITY - (qf_int)loads[pair];
    multiply_pair(0, row, slab, pair, narrow);
    while ((needed &= needed - 1) && (room -= loads[pair = lowest_bit(needed)]) >= 0)
      multiply_pair(1, row, slab, pair, narrow);
    __asm__ volatile("" ::: "memory"); /* Or GCC keeps a second copy of the sums on the stack. */
    UNROLLED (j, QF_SPARSE_PANELS) {
      char *const low = sums + j * PANEL_BYTES, *const high = low + VECTOR_BYTES;
      vi_store(low, vi_add(vi_load(low), _mm256_madd_epi16(narrow[j], vi_set(1))));
      vi_store(high, vi_add(vi_load(high), vi_right(narrow[j], 16)));
    }
  }
}

/* The first rows each fetch a step of the next slab, or of the next panels' first. */
OUTLINED void add_slab(const gemm_block *p, qf_int step) {
  const qf_int count = p->count, pitch = p->pitch_bytes, panel_bytes = p->k * PANEL_BYTES;
  const char *const weights = p->weights + step * PANEL_BYTES, *row = p->rows + 4 * step;
  const qf_int skipped = step + SLAB_STEPS == p->k ? (QF_SPARSE_PANELS - 1) * panel_bytes : 0;
  uintptr_t ahead = (uintptr_t)weights + (uintptr_t)(SLAB_STEPS * PANEL_BYTES + skipped);
  char *const slab = p->scratch, *sums = slab + SLAB_BYTES;
  make_slab(weights, panel_bytes, slab);
  for (qf_int first = 0; first < count; first += SURVEYED_ROWS) {
    const qf_int rows = min(count - first, SURVEYED_ROWS);
    uint16_t loads[SURVEYED_ROWS][SLAB_PAIRS];
    uint64_t needed[SURVEYED_ROWS];
    for (qf_int r = 0; r < rows; r++)
      needed[r] = survey(row + r * pitch, p->peaks + 4 * step, loads[r]);
    for (qf_int r = 0; r < rows; r++, row += pitch, sums += SPARSE_ROW_BYTES) {
      if (first < SLAB_STEPS)
        UNROLLED (j, QF_SPARSE_PANELS) PREFETCH(ahead + (uintptr_t)(j * panel_bytes));
      ahead += PANEL_BYTES;
      add_row(row, slab, needed[r], loads[r], sums);
    }
  }
}

INLINE void end_rows(const gemm_block *p, qf_int first, int rows) {
  for (qf_int j = 0; j < QF_SPARSE_PANELS; j++) {
    const char *const from = p->scratch + SLAB_BYTES + first * SPARSE_ROW_BYTES + j * PANEL_BYTES;
    vi sums[MAX_MR][VECTORS];
    UNROLLED (r, rows)
      EACH_VECTOR (v) sums[r][v] = vi_load(from + r * SPARSE_ROW_BYTES + v * VECTOR_BYTES);
    end_tile(&p->to[j], QF_U8S8, first, rows, sums);
  }
}

/* `k` is whole slabs. The zero point is 0, and so are the targets' starting sums. */
OUTLINED void gemm_u8s8_sparse(const gemm_block *p) {
  memset(p->scratch + SLAB_BYTES, 0, (size_t)(p->count * SPARSE_ROW_BYTES));
  for (qf_int step = 0; step < p->k; step += SLAB_STEPS) add_slab(p, step);
  qf_int row = 0;
  for (; row + 4 <= p->count; row += 4) end_rows(p, row, 4);
  for (; row < p->count; row++) end_rows(p, row, 1);
}

#else
#define gemm_u8s8_sparse 0
#define is_sparse(block) 0
#endif

#endif
