/* Elementary functions of one or two floats with any strides, computed in double and rounded once.
 * The operands are copied a chunk at a time, so that the loops over them become vectors. */
#include "../microkernels/doubles.h"
#include "walk.h"

#define ELEMENTARY_CHUNK 64

/* The nearest number of a narrower float type, which has `digits` bits after the point. */
INLINE double narrowed(double x, double digits, double lowest_exponent, double largest) {
  const double exponent = d_exponent(d_abs(d_limit(x, 0x1p200)));
  const double place = d_select(exponent > lowest_exponent, exponent, lowest_exponent) - digits;
  const double nearest = d_round(x * d_two_to(-place)) * d_two_to(place);
  return d_select(d_abs(nearest) > largest, d_copysign(D_INFINITY, x), nearest);
}

INLINE double d_sinh(double x) {
  const double grown = d_expm1(d_abs(x));
  return d_copysign(0.5 * (grown + grown / (grown + 1)), x);
}

INLINE double d_cosh(double x) {
  const double power = d_expm1(d_abs(x)) + 1;
  return 0.5 * (power + 1 / power);
}

INLINE double d_asinh(double x) {
  const double finite = d_limit(x, 0x1p200);
  const double square = finite * finite;
  return d_copysign(d_log1p(d_abs(x) + square / (1 + d_sqrt(1 + square))), x);
}

INLINE double d_acosh(double x) {
  return d_select(x < 1, D_NAN, d_log1p(x - 1 + d_sqrt((x - 1) * (x + 1))));
}

INLINE double d_atanh(double x) {
  return d_copysign(0.5 * d_log1p(2 * d_abs(x) / (1 - d_abs(x))), x);
}

INLINE double d_hypot(double a, double b) {
  const int infinite = (int)(d_abs(a) == D_INFINITY) | (d_abs(b) == D_INFINITY);
  return d_select(infinite, D_INFINITY, d_sqrt(a * a + b * b));
}

INLINE double d_remainder(double a, double b) {
  const double rest = d_fmod(a, b);
  if (rest == 0) return d_copysign(0, b);
  return (rest < 0) != (b < 0) ? rest + b : rest;
}

INLINE double d_floor_divide(double a, double b) {
  if (b == 0) return a / b;
  const double rest = d_fmod(a, b);
  const int borrows = rest != 0 && (rest < 0) != (b < 0);
  return d_round((a - rest) / b) - borrows;
}

#define APPLY(name, result)          \
  case QF_##name:                    \
    for (qf_int i = 0; i < n; i++) { \
      const double a = values[i];    \
      values[i] = (float)(result);   \
    }                                \
    break

OUTLINED void apply_elementary(qf_int function, float *restrict values, const float *restrict b,
                               qf_int n) {
  switch (function) {
    APPLY(FLOOR, d_floor(a));
    APPLY(CEIL, -d_floor(-a));
    APPLY(TRUNC, d_copysign(d_floor(d_abs(a)), a));
    APPLY(ROUND, d_round(a));
    APPLY(SIGN, (a > 0) - (a < 0));
    APPLY(ROUND_FLOAT16, narrowed(a, 10, -14, 65504));
    APPLY(ROUND_BFLOAT16, narrowed(a, 7, -126, 3.4e38));
    APPLY(EXP2, d_exp2(a));
    APPLY(EXPM1, d_expm1(a));
    APPLY(LOG1P, d_log1p(a));
    APPLY(LOG2, d_log2(a));
    APPLY(LOG10, d_log2(a) * 0.3010299956639812);
    APPLY(TAN, d_tan(a));
    APPLY(SINH, d_sinh(a));
    APPLY(COSH, d_cosh(a));
    APPLY(ASIN, d_atan2(a, d_sqrt((1 - a) * (1 + a))));
    APPLY(ACOS, d_atan2(d_sqrt((1 - a) * (1 + a)), a));
    APPLY(ATAN, d_atan2(a, 1));
    APPLY(ASINH, d_asinh(a));
    APPLY(ACOSH, d_acosh(a));
    APPLY(ATANH, d_atanh(a));
    APPLY(ATAN2, d_atan2(a, b[i]));
    APPLY(HYPOT, d_hypot(a, b[i]));
    /* The sign of a NaN differs from CPU to CPU. */
    APPLY(COPYSIGN, d_copysign(a, b[i] == b[i] ? b[i] : 1));
    APPLY(POW, d_pow(a, b[i]));
    APPLY(FMOD, d_fmod(a, b[i]));
    APPLY(REMAINDER, d_remainder(a, b[i]));
    APPLY(FLOOR_DIVIDE, d_floor_divide(a, b[i]));
  }
}

#undef APPLY

PREPARE qf_prepare_elementary(void *arguments, qf_team team) {
  qf_elementary *p = (qf_elementary *)arguments;
  return (qf_work){.tasks = prepare_walk(&p->walk, team, 12)};
}

static int qf_run_elementary(const void *arguments, qf_task task) {
  const qf_elementary *p = (const qf_elementary *)arguments;
  float a[ELEMENTARY_CHUNK];
  float b[ELEMENTARY_CHUNK];
  cursor c;
  for (start_walk(&p->walk, task.index, &c); c.rows; next_row(&p->walk, &c))
    for (qf_int first = 0; first < c.n; first += ELEMENTARY_CHUNK) {
      const qf_int n = min(ELEMENTARY_CHUNK, c.n - first);
      const float *from = (const float *)p->a + c.at[1] + first * c.step[1];
      for (qf_int i = 0; i < n; i++) a[i] = from[i * c.step[1]];
      if (p->b) {
        from = (const float *)p->b + c.at[2] + first * c.step[2];
        for (qf_int i = 0; i < n; i++) b[i] = from[i * c.step[2]];
      }
      apply_elementary(p->function, a, b, n);
      float *to = (float *)p->y + c.at[0] + first * c.step[0];
      for (qf_int i = 0; i < n; i++) to[i * c.step[0]] = a[i];
    }
  return QF_OK;
}
