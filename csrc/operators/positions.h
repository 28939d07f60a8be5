/* Integers that depend on sizes alone: a range, or the offsets from which `copy` reads a padded or
 * resized axis. Each of `rows` rows holds `stride` times the position of each output, counted from
 * `first`, plus that row's element of `outer` if there is one. */
#include "sampling.h"

INLINE qf_int position_of(const qf_positions *p, float step, qf_int i) {
  const qf_int last = p->axis.size - 1;
  switch (p->operation) {
  case QF_NEAREST: return nearest_source(&p->axis, step, i);
  case QF_REFLECT: return i < 0 ? -i : i > last ? 2 * last - i : i;
  case QF_REPLICATE: return max(min(i, last), 0);
  case QF_CIRCULAR: return (i + p->axis.size) % p->axis.size;
  default: return i;
  }
}

PREPARE qf_prepare_positions(void *arguments, qf_team team) {
  (void)arguments;
  (void)team;
  return (qf_work){.tasks = 1};
}

static int qf_run_positions(const void *arguments, qf_task task) {
  const qf_positions p = *(const qf_positions *)arguments;
  const qf_int n = p.axis.outputs;
  const float step = sampling_step(&p.axis);
  int64_t *const y = (int64_t *)p.y;
  (void)task;
  for (qf_int i = 0; i < n; i++) y[i] = (int64_t)position_of(&p, step, p.first + i) * p.stride;
  /* The first row is the pattern for the others, so it is finished last. */
  for (qf_int row = p.outer ? p.rows - 1 : -1; row >= 0; row--) {
    const int64_t offset = ((const int64_t *)p.outer)[row];
    for (qf_int i = 0; i < n; i++) y[row * n + i] = y[i] + offset;
  }
  return QF_OK;
}
