/* Combines dense updates [outer, picks, inner] with the rows of `y` [outer, length, inner] that
 * `places` name, which are checked already. One task writes an element, in the updates' order. */
#include "../microkernels/numbers.h"
#include "tasks.h"

INLINE void scatter_reals(qf_int operation, float *restrict y, const float *restrict x, qf_int n) {
  for (qf_int i = 0; i < n; i++)
    if (operation == QF_ADD)
      y[i] += x[i];
    else if (operation == QF_MUL)
      y[i] *= x[i];
    else if (x[i] != x[i] || (operation == QF_MAXIMUM ? x[i] > y[i] : x[i] < y[i]))
      y[i] = x[i];
}

INLINE int64_t scattered_integer(qf_int operation, int64_t old, int64_t update) {
  if (operation == QF_ADD) return (int64_t)((uint64_t)old + (uint64_t)update);
  if (operation == QF_MUL) return (int64_t)((uint64_t)old * (uint64_t)update);
  return (operation == QF_MAXIMUM) == (update > old) ? update : old;
}

INLINE void scatter_row(const qf_scatter *p, qf_int to, qf_int from, qf_int n) {
  if (p->operation == QF_CAST)
    copy_bytes(element(&p->y, to), element(&p->updates, from), n * size_of(p->y.type));
  else if (p->y.type == QF_FLOAT32)
    scatter_reals(p->operation, (float *)p->y.data + to, (const float *)p->updates.data + from, n);
  else
    for (qf_int i = 0; i < n; i++) {
      const int64_t old = integer_at(&p->y, to + i);
      const int64_t update = integer_at(&p->updates, from + i);
      set_integer(&p->y, to + i, scattered_integer(p->operation, old, update));
    }
}

PREPARE qf_prepare_scatter(void *arguments, qf_team team) {
  qf_scatter *p = (qf_scatter *)arguments;
  const double cycles = (double)(p->outer * p->picks) * (8 + 0.5 * (double)p->inner);
  p->grid = split(p->outer, p->inner, wanted_tasks(team, cycles));
  return (qf_work){.tasks = blocks_in(&p->grid)};
}

static int qf_run_scatter(const void *arguments, qf_task task) {
  const qf_scatter p = *(const qf_scatter *)arguments;
  const block b = block_of(&p.grid, task.index);
  for (qf_int outer = b.row; outer < b.row + b.rows; outer++)
    for (qf_int i = 0; i < p.picks; i++) {
      const qf_int to = (outer * p.length + (qf_int)((const int64_t *)p.places)[i]) * p.inner;
      scatter_row(&p, to + b.column, (outer * p.picks + i) * p.inner + b.column, b.columns);
    }
  return QF_OK;
}
