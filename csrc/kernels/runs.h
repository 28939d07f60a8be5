/* The product of codes where no instruction sums into 32 bits. Widening costs as much as
 * multiplying, so several steps' products are first added in 16 bits. `order` starts with the
 * panel's number of runs of each length, the longest first, and then gives the step of depth that
 * each step of the reordered panel belongs to. executor/runs.c finds runs that cannot overflow. */
#ifndef QF_RUNS_H
#define QF_RUNS_H

#include "product.h"

#if RUNS

INLINE void runs_tile(const product *p, const uint16_t *order, int rows, qf_int first,
                      uintptr_t ahead, qf_int ahead_step) {
  const char *a[QF_RUN_ROWS], *b = p->weights;
  const uint16_t *step = order + QF_LONGEST_RUN;
  vi sums[QF_RUN_ROWS][VECTORS];
  UNROLLED (r, QF_RUN_ROWS)
    EACH_VECTOR (v) sums[r][v] = p->to->start[v];
  UNROLLED (r, rows) a[r] = p->rows + (first + r) * p->pitch_bytes;
  UNROLLED (kind, QF_LONGEST_RUN) {
    const int length = QF_LONGEST_RUN - kind;
    for (const uint16_t *end = step + order[kind] * length; step != end; step += length) {
      vi narrow[QF_RUN_ROWS][VECTORS];
      PREFETCH(ahead);
      UNROLLED (k, length) {
        const qf_int at = step[k];
        vi weights[VECTORS];
        EACH_VECTOR (v) weights[v] = vi_load(b + k * PANEL_BYTES + v * VECTOR_BYTES);
        UNROLLED (r, rows) {
          const vi x = vi_splat(a[r] + 4 * at);
          if (k == 0)
            EACH_VECTOR (v) narrow[r][v] = vs_products(x, weights[v]);
          else
            vs_add_products(narrow[r], x, weights);
        }
      }
      UNROLLED (r, rows)
        EACH_VECTOR (v) sums[r][v] = vi_add_halves(sums[r][v], narrow[r][v]);
      b += length * PANEL_BYTES, ahead += (uintptr_t)(length * ahead_step);
    }
  }
  end_tile(p->to, QF_BYTES, first, rows, sums);
}

OUTLINED void multiply_runs(const product *given, const uint16_t *order) {
  const product copy = *given, *p = &copy;
  const qf_int step = (int)(PANEL_BYTES * QF_RUN_ROWS + p->count - 1) / (int)p->count;
  uintptr_t ahead = (uintptr_t)p->weights + (uintptr_t)(p->depth * PANEL_BYTES);
  qf_int row = 0;
  for (qf_int i = 0; i < p->depth; i += 32) PREFETCH((uintptr_t)order + 2 * (p->depth + 32 + i));
  for (; row + QF_RUN_ROWS <= p->count; row += QF_RUN_ROWS, ahead += (uintptr_t)(step * p->depth))
    runs_tile(p, order, QF_RUN_ROWS, row, ahead, step);
  UNROLLED (rest, QF_RUN_ROWS)
    if (rest && rest == p->count - row)
      runs_tile(p, order, rest, row, ahead, least(step * rest / QF_RUN_ROWS + 1, PANEL_BYTES));
}

#else
#define multiply_runs(p, order) (void)(order)
#endif

#endif
