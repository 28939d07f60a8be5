/* The weights' side of the proof in microkernels/overflow_bound.h, found when they are packed. */
#ifndef QF_WEIGHT_LIMITS_H
#define QF_WEIGHT_LIMITS_H

#include "int16_groups.h"

/* Writes QF_SEGMENT_BOUNDS limits for each segment of a panel of `k` steps. With `centred`,
 * they hold for inputs of either sign. */
void qf_find_weight_limits(const int8_t *panel, qf_int k, int centred, uint16_t *limits);

#endif
