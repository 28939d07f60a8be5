/* Along the middle axis of a dense [outer, length, inner] tensor, each of `outputs` is a weighted
 * sum of `window` inputs. The `taps` are their offsets, and are checked already. */
#include "../microkernels/weighted_sum.h"
#include "tasks.h"

PREPARE qf_prepare_resample(void *arguments, qf_team team) {
  qf_resample *p = (qf_resample *)arguments;
  const qf_int rows = p->outer * p->outputs;
  const double cycles = (double)rows * (double)p->window * (2 + 0.3 * (double)p->inner);
  p->grid = split(rows, p->inner, wanted_tasks(team, cycles));
  return (qf_work){.tasks = blocks_in(&p->grid)};
}

static int qf_run_resample(const void *arguments, qf_task task) {
  const qf_resample p = *(const qf_resample *)arguments;
  const block b = block_of(&p.grid, task.index);
  const float *x = (const float *)p.x + b.row / p.outputs * p.length * p.inner + b.column;
  qf_int output = b.row % p.outputs;
  for (qf_int row = b.row; row < b.row + b.rows; row++, output++) {
    if (output == p.outputs) {
      output = 0;
      x += p.length * p.inner;
    }
    const weighted_rows rows = {.offsets = (const int64_t *)p.taps + output * p.window,
                                .weights = (const float *)p.weights + output * p.window,
                                .count = p.window};
    weighted_sum((float *)p.y + row * p.inner + b.column, x, rows, 0, b.columns);
  }
  return QF_OK;
}
