#include "formulas.h"

static int apply(int64_t function, int64_t a, int64_t b, int64_t *y) {
  switch (function) {
  case QF_FORMULA_add: return !__builtin_add_overflow(a, b, y);
  case QF_FORMULA_mul: return !__builtin_mul_overflow(a, b, y);
  case QF_FORMULA_floordiv:
  case QF_FORMULA_mod: {
    if (b == 0 || a == INT64_MIN) return 0;
    /* Python rounds a quotient down, where C rounds it toward zero. */
    const int below = a % b != 0 && (a < 0) != (b < 0);
    *y = function == QF_FORMULA_mod ? a % b + below * b : a / b - below;
    break;
  }
  case QF_FORMULA_min: *y = a < b ? a : b; break;
  case QF_FORMULA_max: *y = a > b ? a : b; break;
  case QF_FORMULA_eq: *y = a == b; break;
  case QF_FORMULA_ne: *y = a != b; break;
  case QF_FORMULA_lt: *y = a < b; break;
  case QF_FORMULA_le: *y = a <= b; break;
  default: return (*y = a) != 0;
  }
  return 1;
}

int qf_evaluate(const qf_formula *formulas, int64_t count, const int64_t *sizes, int64_t *numbers) {
  for (int64_t i = 0; i < count; i++) {
    const qf_formula f = formulas[i];
    if (f.function == QF_FORMULA_constant)
      numbers[i] = f.left;
    else if (f.function == QF_FORMULA_size)
      numbers[i] = sizes[f.left];
    else if (!apply(f.function, numbers[f.left], numbers[f.right], numbers + i))
      return 0;
  }
  return 1;
}
