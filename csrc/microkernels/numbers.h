/* Single elements of any type, for masks, positions and conditions. */
#ifndef QF_NUMBERS_H
#define QF_NUMBERS_H

#include "panel.h"

INLINE int64_t integer_at(const qf_tensor *t, qf_int i) {
  switch (t->type) {
  case QF_INT64: return ((const int64_t *)t->data)[i];
  case QF_INT32: return ((const int32_t *)t->data)[i];
  case QF_UINT16: return ((const uint16_t *)t->data)[i];
  case QF_BOOL: return ((const uint8_t *)t->data)[i] != 0;
  default: return ((const uint8_t *)t->data)[i];
  }
}

INLINE float real_at(const qf_tensor *t, qf_int i) { return ((const float *)t->data)[i]; }

/* Integers wrap, as PyTorch's do. */
INLINE void set_integer(const qf_tensor *t, qf_int i, int64_t value) {
  switch (t->type) {
  case QF_FLOAT32: ((float *)t->data)[i] = (float)value; break;
  case QF_INT64: ((int64_t *)t->data)[i] = value; break;
  case QF_INT32: ((int32_t *)t->data)[i] = (int32_t)value; break;
  case QF_BOOL: ((uint8_t *)t->data)[i] = value != 0; break;
  default: ((uint8_t *)t->data)[i] = (uint8_t)value;
  }
}

INLINE void set_real(const qf_tensor *t, qf_int i, float value) {
  if (t->type == QF_FLOAT32)
    ((float *)t->data)[i] = value;
  else if (t->type == QF_BOOL)
    set_integer(t, i, value != 0);
  else
    set_integer(t, i, value > -0x1p63f && value < 0x1p63f ? (int64_t)value : INT64_MIN);
}

#endif
