/* Elementwise operators that round nothing: comparisons, casts, selection, integer arithmetic.
 * OFFSET adds to `a` the index `b`, checked against `limit`, times `b_weight`. */
#include "../microkernels/numbers.h"
#include "walk.h"

INLINE int64_t weighted(int64_t a, int64_t a_weight, int64_t b, int64_t b_weight) {
  return (int64_t)((uint64_t)a * (uint64_t)a_weight + (uint64_t)b * (uint64_t)b_weight);
}

/* A negative power is truncated to zero, unless the base is 1 or -1. */
INLINE int64_t integer_power(int64_t base, int64_t exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  uint64_t power = 1;
  uint64_t square = (uint64_t)base;
  for (uint64_t bits = (uint64_t)exponent; bits; bits >>= 1) {
    if (bits & 1) power *= square;
    square *= square;
  }
  return (int64_t)power;
}

INLINE int integer_result(const qf_integer *p, int64_t a, int64_t b, int64_t *y) {
  switch (p->operation) {
  case QF_ADD: *y = weighted(a, p->a_weight, b, p->b_weight); break;
  case QF_MUL: *y = weighted(a, b, 0, 0); break;
  case QF_MAXIMUM: *y = a > b ? a : b; break;
  case QF_MINIMUM: *y = a < b ? a : b; break;
  case QF_EQ: *y = a == b; break;
  case QF_NE: *y = a != b; break;
  case QF_LT: *y = a < b; break;
  case QF_LE: *y = a <= b; break;
  case QF_AND: *y = a & b; break;
  case QF_OR: *y = a | b; break;
  case QF_OFFSET:
    if (b < -p->limit || b >= p->limit) return QF_BAD_INDEX;
    *y = weighted(a, 1, b < 0 ? b + p->limit : b, p->b_weight);
    break;
  case QF_POW: *y = integer_power(a, b); break;
  case QF_FMOD:
    if (b == 0) return QF_ZERO_DIVISOR;
    *y = b == -1 ? 0 : a % b;
    break;
  case QF_FLOOR_DIVIDE:
  case QF_REMAINDER:
    if (b == 0) return QF_ZERO_DIVISOR;
    *y = b == -1 ? weighted(a, -1, 0, 0) : a / b - (a % b != 0 && (a < 0) != (b < 0));
    if (p->operation == QF_REMAINDER) *y = weighted(a, 1, weighted(*y, b, 0, 0), -1);
    break;
  default: *y = a;
  }
  return QF_OK;
}

INLINE float real_result(qf_int operation, float a, float b) {
  switch (operation) {
  case QF_EQ: return a == b;
  case QF_NE: return a != b;
  case QF_LT: return a < b;
  case QF_LE: return a <= b;
  default: return a;
  }
}

PREPARE qf_prepare_integer(void *arguments, qf_team team) {
  return (qf_work){.tasks = prepare_walk(&((qf_integer *)arguments)->walk, team, 8)};
}

static int qf_run_integer(const void *arguments, qf_task task) {
  const qf_integer p = *(const qf_integer *)arguments;
  cursor c;
  for (start_walk(&p.walk, task.index, &c); c.rows; next_row(&p.walk, &c))
    for (qf_int i = 0; i < c.n; i++) {
      const qf_int out = c.at[0] + i * c.step[0], b = c.at[2] + i * c.step[2];
      const int second = p.c.data && !integer_at(&p.c, c.at[3] + i * c.step[3]);
      const qf_tensor *const first = second ? &p.b : &p.a;
      const qf_int a = second ? b : c.at[1] + i * c.step[1];
      if (p.a.type == QF_FLOAT32) {
        set_real(&p.y, out,
                 real_result(p.operation, real_at(first, a), p.b.data ? real_at(&p.b, b) : 0));
        continue;
      }
      int64_t y = 0;
      const int status =
          integer_result(&p, integer_at(first, a), p.b.data ? integer_at(&p.b, b) : 0, &y);
      if (status != QF_OK) return status;
      set_integer(&p.y, out, y);
    }
  return QF_OK;
}
