/* Reorders packed int8 weights for microkernels/gemm_int16.h. */
#ifndef QF_INT16_GROUPS_H
#define QF_INT16_GROUPS_H

#include "../arguments.h"

#define QF_INT16_STEP_BYTES 64 /* Four weights for each of a panel's 16 columns. */

/* Writes `panel`'s `depth` steps to `reordered`, and QF_INT16_STEPS + `depth` numbers to `order`.
 * The weights are within the pair limit, and `depth` is below 65,536. */
void qf_find_int16_groups(const int8_t *panel, qf_int depth, int8_t *reordered, uint16_t *order);

#endif
