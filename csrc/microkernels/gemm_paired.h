/* The S16 microkernel with half the multiplications, by Winograd's inner product of 1968. For two
 * steps of K, (a + v)(b + u) = a u + b v + a b + u v. The sum of all `a b` belongs to a row and
 * that of all `u v` to a column, so both are taken out beforehand. That pays where additions have
 * units of their own. `k` is even, and the caller has proved that no `a + v` leaves an int16. */
#ifndef QF_GEMM_PAIRED_H
#define QF_GEMM_PAIRED_H

#include "gemm.h"

#define PAIRED_MR 4

#ifdef PAIRED_CYCLES

/* For each row, the sum of the products of its pairs of steps. */
OUTLINED void find_row_terms(const gemm_block *p, int32_t *terms) {
  const qf_int count = p->count, k = p->k;
  for (qf_int r = 0; r < count; r++) {
    const char *row = p->rows + r * p->pitch_bytes;
    vi sum = vi_set(0);
    for (qf_int i = 0; i < k; i += PANEL) {
      const panel steps = load_floats(row + 4 * i, k - i);
      EACH_VECTOR (v) sum = vi_dot16(sum, vf_bits(steps.v[v]), vi_odd_lanes(vf_bits(steps.v[v])));
    }
    terms[r] = vi_total(sum);
  }
}

INLINE void paired_tile(const gemm_block *p, const int32_t *terms, int rows, qf_int first,
                        uintptr_t ahead, qf_int ahead_step) {
  const char *a = p->rows + first * p->pitch_bytes, *b = p->weights;
  const char *const end = b + p->k * PANEL_BYTES;
  vi sums[PAIRED_MR][VECTORS];
  UNROLLED (r, rows)
    EACH_VECTOR (v) sums[r][v] = vi_sub(p->to->start[v], vi_splat(terms + first + r));
  for (; b != end; a += 8, b += 2 * PANEL_BYTES, ahead += (uintptr_t)ahead_step) {
    vi weights[2][VECTORS];
    PREFETCH(ahead);
    UNROLLED (i, 2)
      EACH_VECTOR (v) weights[i][v] = vi_load(b + i * PANEL_BYTES + v * VECTOR_BYTES);
    UNROLLED (r, rows) {
      const vi x = vi_splat(a + r * p->pitch_bytes), y = vi_splat(a + r * p->pitch_bytes + 4);
      EACH_VECTOR (v) sums[r][v] = vi_dot_sums(sums[r][v], x, weights[1][v], y, weights[0][v]);
    }
  }
  store_tile(p->to->sums + first * PANEL_BYTES, rows, sums);
}

/* The target starts from minus the columns' terms. Each tile fetches its share of the next panel.
 */
OUTLINED void gemm_s16_paired(const gemm_block *given) {
  const gemm_block p = local_copy(given, QF_S16);
  const int32_t *const terms = given->row_terms;
  const qf_int step = (int)(2 * PANEL_BYTES * PAIRED_MR + p.count - 1) / (int)p.count;
  uintptr_t ahead = (uintptr_t)p.weights + (uintptr_t)(p.k * PANEL_BYTES);
  qf_int row = 0;
  for (; row + PAIRED_MR <= p.count; row += PAIRED_MR, ahead += (uintptr_t)(step * p.k / 2))
    paired_tile(&p, terms, PAIRED_MR, row, ahead, step);
  UNROLLED (rest, PAIRED_MR)
    if (rest && rest == p.count - row)
      paired_tile(&p, terms, rest, row, ahead, step * rest / PAIRED_MR + 1);
}

#else
#define PAIRED_CYCLES 0
#define gemm_s16_paired 0
INLINE void find_row_terms(const gemm_block *p, int32_t *terms) { (void)p, (void)terms; }
#endif

#endif
