/* Reductions and running sums, element by element, along the middle axis of a dense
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

INLINE void scan_sum(const qf_scan *p, qf_int first, qf_int out) {
  uint64_t integer = 0;
  float real = 0;
  for (qf_int i = 0, at = first; i < p->length; i++, at += p->grid.columns) {
    const qf_int to = p->operation == QF_CUMSUM ? at : out;
    if (p->x.type == QF_FLOAT32)
      set_real(&p->y, to, real += real_at(&p->x, at));
    else
      set_integer(&p->y, to, (int64_t)(integer += (uint64_t)integer_at(&p->x, at)));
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
      if (p.operation == QF_SUM || p.operation == QF_CUMSUM)
        scan_sum(&p, first, row * p.grid.columns + column);
      else
        scan_extreme(&p, first, row * p.grid.columns + column);
    }
  return QF_OK;
}
