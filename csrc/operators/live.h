/* Which tokens of each sequence are live: those that some query sees through the mask, and the
 * first `kept`. The mask is [sequences, rows, tokens], and `y` a byte for each token. */
#include "tasks.h"

PREPARE qf_prepare_live(void *arguments, qf_team team) {
  (void)team;
  return (qf_work){.tasks = ((const qf_live *)arguments)->sequences};
}

static int qf_run_live(const void *arguments, qf_task task) {
  const qf_live p = *(const qf_live *)arguments;
  const float *restrict mask = (const float *)p.mask + task.index * p.rows * p.tokens;
  uint8_t *restrict live = (uint8_t *)p.y + task.index * p.tokens;
  for (qf_int i = 0; i < p.tokens; i++) live[i] = i < p.kept;
  for (qf_int row = 0; row < p.rows; row++, mask += p.tokens) {
    int sees_any = 0;
    for (qf_int i = 0; i < p.tokens; i++) sees_any |= mask[i] >= QF_VISIBLE;
    for (qf_int i = 0; i < p.tokens; i++) live[i] |= !(sees_any & (mask[i] <= QF_HIDDEN));
  }
  return QF_OK;
}
