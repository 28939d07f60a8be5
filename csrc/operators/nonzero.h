/* The first `picks` positions at which a dense mask is true, filled up with -1. */
#include "tasks.h"

PREPARE qf_prepare_nonzero(void *arguments, qf_team team) {
  (void)arguments;
  (void)team;
  return (qf_work){.tasks = 1};
}

static int qf_run_nonzero(const void *arguments, qf_task task) {
  const qf_nonzero p = *(const qf_nonzero *)arguments;
  int64_t *const y = (int64_t *)p.y;
  qf_int found = 0;
  (void)task;
  /* Every position is written, and a false one is overwritten: that spares a branch. */
  for (qf_int i = 0; i < p.length && found < p.picks; i++) {
    y[found] = i;
    found += ((const uint8_t *)p.mask)[i] != 0;
  }
  while (found < p.picks) y[found++] = -1;
  return QF_OK;
}
