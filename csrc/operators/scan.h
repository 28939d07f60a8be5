/* Reductions, and running sums and products, element by element, along the middle axis of a dense
 * [rows, length, columns] tensor. A NaN is both the largest and the smallest float. */
#include "../microkernels/numbers.h"
#include "tasks.h"

INLINE int beats(const qf_scan *p, qf_int challenger, qf_int holder) {
  const qf_int high = p->operation == QF_AMIN ? holder : challenger,
               low = challenger + holder - high;
  if (p->x.type != QF_FLOAT32) return integer_at(&p->x, high) > integer_at(&p->x, low);
  const float held = real_at(&p->x, holder);
  return held == held && !(real_at(&p->x, high) <= real_at(&p->x, low));
}

INLINE void scan_extreme(const qf_scan *p, qf_int first, qf_int out) {
  const qf_int step = p->grid.columns;
  qf_int best = 0;
  for (qf_int i = 1; i < p->length; i++)
    if (beats(p, first + i * step, first + best * step)) best = i;
  if (p->operation == QF_ARGMAX)
    set_integer(&p->y, out, best);
  else
    copy_bytes(element(&p->y, out), element(&p->x, first + best * step), size_of(p->x.type));
}

/* A sum or a product, or a running one. Floats gather in a double if the step is `precise`. */
INLINE void scan_total(const qf_scan *p, qf_int first, qf_int out) {
  const int multiplies = p->operation == QF_PROD || p->operation == QF_CUMPROD;
  const int runs = p->operation == QF_CUMSUM || p->operation == QF_CUMPROD;
  uint64_t integer = (uint64_t)multiplies;
  double real = multiplies;
  for (qf_int i = 0, at = first; i < p->length; i++, at += p->grid.columns) {
    if (p->x.type == QF_FLOAT32) {
      const float x = real_at(&p->x, at);
      real = multiplies ? real * x : p->precise ? real + x : (float)real + x;
      set_real(&p->y, runs ? at : out, (float)real);
    } else {
      const uint64_t x = (uint64_t)integer_at(&p->x, at);
      integer = multiplies ? integer * x : integer + x;
      set_integer(&p->y, runs ? at : out, (int64_t)integer);
    }
  }
}

PREPARE qf_prepare_scan(void *arguments, qf_team team) {
  qf_scan *p = (qf_scan *)arguments;
  p->grid = split(p->outer, p->inner,
                  wanted_tasks(team, 6.0 * (double)(p->outer * p->length * p->inner)));
  return (qf_work){.tasks = blocks_in(&p->grid)};
}

static int qf_run_scan(const void *arguments, qf_task task) {
  const qf_scan p = *(const qf_scan *)arguments;
  const block b = block_of(&p.grid, task.index);
  for (qf_int row = b.row; row < b.row + b.rows; row++)
    for (qf_int column = b.column; column < b.column + b.columns; column++) {
      const qf_int first = row * p.length * p.grid.columns + column;
      if (p.operation == QF_AMAX || p.operation == QF_AMIN || p.operation == QF_ARGMAX)
        scan_extreme(&p, first, row * p.grid.columns + column);
      else
        scan_total(&p, first, row * p.grid.columns + column);
    }
  return QF_OK;
}
