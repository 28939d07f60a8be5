/* Where along an axis a resized output comes from. `ops/resize.py` takes the same steps. */
#ifndef QF_SAMPLING_H
#define QF_SAMPLING_H

#include "tasks.h"

/* An output's two inputs, and the second's weight. */
typedef struct {
  qf_int first, second;
  float weight;
} linear_source;

INLINE float sampling_step(const qf_sampling *axis) {
  if (axis->align_corners) return (float)(axis->size - 1) / (float)max(axis->outputs - 1, 1);
  return axis->has_step ? axis->step : (float)axis->size / (float)axis->outputs;
}

/* The input at or before a position that is not negative. */
INLINE qf_int input_at(const qf_sampling *axis, float position) {
  return position < (float)(axis->size - 1) ? (qf_int)position : axis->size - 1;
}

INLINE qf_int nearest_source(const qf_sampling *axis, float step, qf_int output) {
  if (axis->integral && axis->outputs == axis->size) return output;
  if (axis->integral && axis->outputs == 2 * axis->size) return output / 2;
  return input_at(axis, ((float)output + (axis->centred ? 0.5f : 0.0f)) * step);
}

INLINE linear_source linear_source_of(const qf_sampling *axis, float step, qf_int output) {
  float position = (float)output;
  if (axis->outputs != axis->size)
    position = axis->align_corners ? position * step : (position + 0.5f) * step - 0.5f;
  if (position < 0) position = 0;
  const qf_int first = input_at(axis, position);
  const float weight = position - (float)first;
  return (linear_source){
      .first = first, .second = min(first + 1, axis->size - 1), .weight = weight > 1 ? 1 : weight};
}

#endif
