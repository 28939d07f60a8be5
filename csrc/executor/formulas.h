/* Works out the numbers that depend on a call's sizes: shapes, strides, offsets and conditions. */
#ifndef QF_FORMULAS_H
#define QF_FORMULAS_H

#include <stdint.h>

/* clang-format off */
#define QF_FORMULAS(X) \
  X(constant) X(size) X(require) X(add) X(mul) X(floordiv) X(mod) X(min) X(max) X(eq) X(ne) X(lt) \
  X(le)
#define QF_FORMULA_NUMBER(name) QF_FORMULA_##name,
enum { QF_FORMULAS(QF_FORMULA_NUMBER) QF_FORMULA_COUNT };
/* clang-format on */

/* A `constant` is `left` itself, and a `size` is the call's size of that index. For the others,
 * `left` and `right` are the indices of earlier formulas. */
typedef struct {
  int64_t function, left, right;
} qf_formula;

/* Writes a number for each formula. Returns 0 if a requirement is zero, or a result has no value.
 */
int qf_evaluate(const qf_formula *formulas, int64_t count, const int64_t *sizes, int64_t *numbers);

#endif
