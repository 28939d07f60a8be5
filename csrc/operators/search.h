/* For each element, its place among ascending boundaries. The grid is one row of elements. */
#include "../microkernels/numbers.h"
#include "tasks.h"

#define SEARCH_CYCLES 60

PREPARE qf_prepare_search(void *arguments, qf_team team) {
  qf_search *p = (qf_search *)arguments;
  p->grid = split(1, p->count, wanted_tasks(team, (double)p->count * SEARCH_CYCLES));
  return (qf_work){.tasks = blocks_in(&p->grid)};
}

/* Whether a boundary lies past the place of element `i`. None does for NaN. */
INLINE int lies_past(const qf_search *p, qf_int boundary, qf_int i) {
  if (p->x.type == QF_FLOAT32) {
    const float a = real_at(&p->boundaries, boundary), b = real_at(&p->x, i);
    return p->right ? a > b : a >= b;
  }
  const int64_t a = integer_at(&p->boundaries, boundary), b = integer_at(&p->x, i);
  return p->right ? a > b : a >= b;
}

static int qf_run_search(const void *arguments, qf_task task) {
  const qf_search p = *(const qf_search *)arguments;
  const block b = block_of(&p.grid, task.index);
  for (qf_int i = b.column; i < b.column + b.columns; i++) {
    qf_int low = 0;
    for (qf_int high = p.length; low < high;) {
      const qf_int middle = low + (high - low) / 2;
      if (lies_past(&p, middle, i))
        high = middle;
      else
        low = middle + 1;
    }
    ((int64_t *)p.y)[i] = low;
  }
  return QF_OK;
}
