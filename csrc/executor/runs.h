/* Reorders packed int8 weights for kernels/runs.h. */
#ifndef QF_EXECUTOR_RUNS_H
#define QF_EXECUTOR_RUNS_H

#include "../kernels/steps.h"

#define QF_RUN_STEP_BYTES 64 /* Four weights for each of a panel's 16 columns. */

/* Writes `panel`'s `depth` steps to `reordered`, and QF_LONGEST_RUN + `depth` numbers to `order`.
 * The weights are within the pair limit, and `depth` is below 65,536. */
void qf_find_runs(const int8_t *panel, qf_int depth, int8_t *reordered, uint16_t *order);

#endif
