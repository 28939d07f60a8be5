/* Functions of one float. The reference operators take the same steps, and explain them. */
#ifndef QF_FUNCTIONS_H
#define QF_FUNCTIONS_H

#include "panel.h"

#define K vf_set

INLINE vf vf_abs(vf x) { return vf_from_bits(vi_and(vf_bits(x), vi_set(0x7FFFFFFF))); }
INLINE vf vf_negate(vf x) { return vf_mul(x, K(-1)); }
/* These keep a NaN. */
INLINE vf at_most(vf x, float high) { return vf_min(K(high), x); }
INLINE vf at_least(vf x, float low) { return vf_max(K(low), x); }

INLINE vf exp_parts(vi power, vf r) {
  vf y = vf_fma(K(0.008312521f), r, K(0.041890297f));
  y = vf_fma(vf_fma(y, r, K(0.16667116f)), r, K(0.4999923f));
  y = vf_fma(vf_fma(y, r, K(1)), r, K(1));
  return vf_mul(y, vf_from_bits(vi_left(vi_add(power, vi_set(127)), 23)));
}

INLINE vf vf_exp(vf x) {
  x = at_most(at_least(x, -88), 88.7f);
  const vi power = vf_round(vf_mul(x, K(1.44269504f)));
  const vf k = vf_from_int(power);
  return exp_parts(power, vf_fma(k, K(2.12194440e-4f), vf_fma(k, K(-0.693359375f), x)));
}

/* For x from 0 to 4. */
INLINE vf vf_erfc(vf x) {
  vf y = vf_fma(K(0.00014204167f), x, K(-0.0036642721f));
  y = vf_fma(vf_fma(y, x, K(0.030896174f)), x, K(-0.14969942f));
  y = vf_mul(vf_fma(vf_fma(y, x, K(-0.91816545f)), x, K(-1.627925f)), x);
  const vi power = vf_round(y);
  return exp_parts(power, vf_mul(vf_sub(y, vf_from_int(power)), K(0.693147181f)));
}

INLINE vf vf_coarse_erf(vf x) {
  const vf magnitude = vf_abs(vf_sub(K(1), vf_erfc(at_most(vf_abs(x), 4))));
  return vf_from_bits(vi_or(vf_bits(magnitude), vi_and(vf_bits(x), vi_set(INT32_MIN))));
}

INLINE vf vf_erf(vf x) {
  const vf square = vf_mul(x, x);
  vf y = vf_fma(vf_fma(K(-0.0008548327f), square, K(0.0052239776f)), square, K(-0.026866171f));
  y = vf_fma(vf_fma(y, square, K(0.11283792f)), square, K(-0.37612639f));
  y = vf_mul(x, vf_fma(y, square, K(1.1283792f)));
  return vf_select(vf_less(square, K(0.25f)), y, vf_coarse_erf(x));
}

/* For x up to 0. */
INLINE vf vf_expm1(vf x) {
  vf y = vf_fma(vf_fma(K(1 / 720.0f), x, K(1 / 120.0f)), x, K(1 / 24.0f));
  y = vf_fma(vf_mul(x, x), vf_fma(vf_fma(y, x, K(1 / 6.0f)), x, K(0.5f)), x);
  return vf_select(vf_less(K(-0.25f), x), y, vf_sub(vf_exp(x), K(1)));
}

INLINE vf vf_gelu(vf x) {
  const vf z = at_least(vf_from_bits(vi_or(vf_bits(x), vi_set(INT32_MIN))), -5.5f);
  vf y = vf_fma(vf_fma(K(-1.7263955e-6f), z, K(2.994006e-5f)), z, K(0.0006393036f));
  y = vf_fma(vf_fma(y, z, K(0.001311321f)), z, K(-0.017833f));
  y = vf_fma(vf_fma(y, z, K(0.047757596f)), z, K(0.9576034f));
  UNROLLED (squarings, 4) y = vf_mul(y, y);
  return vf_fma(z, y, at_least(x, 0));
}

INLINE vf vf_erfc_gelu(vf x) {
  const vf z = at_most(vf_mul(vf_abs(x), K(0.707106781f)), 4);
  return vf_fma(vf_mul(z, K(-0.707106781f)), vf_erfc(z), at_least(x, 0));
}

INLINE vf gated(vf x, vf gate) { return vf_div(x, vf_add(K(1), vf_exp(vf_negate(gate)))); }

INLINE vf vf_leaky_relu(vf x, vf slope) { return vf_select(vf_less(K(0), x), x, vf_mul(x, slope)); }

INLINE vf vf_tanh(vf x) {
  const vf square = vf_mul(x, x);
  const vf series = vf_fma(vf_fma(K(-17 / 315.0f), square, K(2 / 15.0f)), square, K(-1 / 3.0f));
  const vf large = vf_sub(K(1), vf_div(K(2), vf_add(vf_exp(vf_add(x, x)), K(1))));
  return vf_select(vf_less(square, K(0.03f)), vf_fma(vf_mul(x, square), series, x), large);
}

INLINE vf vf_hardsigmoid(vf x) {
  return vf_mul(at_most(at_least(vf_add(x, K(3)), 0), 6), K(1 / 6.0f));
}

INLINE vf vf_mish(vf x) {
  const vf e = vf_exp(at_most(x, 20)), n = vf_mul(e, vf_add(e, K(2)));
  return vf_mul(x, vf_div(n, vf_add(n, K(2))));
}

INLINE vf vf_log(vf x) {
  const vmask tiny = vf_less(x, K(0x1p-100f));
  const vi bits = vf_bits(vf_select(tiny, vf_mul(x, K(0x1p50f)), x));
  const vi power = vi_right(vi_sub(bits, vi_set(0x3F3504F3)), 23);
  const vf mantissa = vf_from_bits(vi_sub(bits, vi_left(power, 23)));
  const vf s = vf_div(vf_sub(mantissa, K(1)), vf_add(mantissa, K(1))), z = vf_mul(s, s);
  vf y = vf_fma(vf_fma(K(2 / 9.0f), z, K(2 / 7.0f)), z, K(2 / 5.0f));
  y = vf_mul(s, vf_fma(vf_fma(y, z, K(2 / 3.0f)), z, K(2)));
  y = vf_fma(vf_sub(vf_from_int(power), vf_select(tiny, K(50), K(0))), K(0.693147181f), y);
  const vf not_a_number = vf_from_bits(vi_set(0x7FC00000));
  const vf outside = vf_select(vf_less(x, K(0)), not_a_number, vf_div(K(-1), vf_abs(x)));
  return vf_select(vf_less(K(0), x), vf_select(vf_less(x, INFINITE), y, x), outside);
}

INLINE vf vf_softplus(vf x) {
  const vf e = vf_exp(vf_negate(vf_abs(x)));
  const vf s = vf_div(e, vf_add(e, K(2)));
  const vf z = vf_mul(s, s);
  vf y = vf_fma(vf_fma(K(2 / 13.0f), z, K(2 / 11.0f)), z, K(2 / 9.0f));
  y = vf_fma(vf_fma(vf_fma(y, z, K(2 / 7.0f)), z, K(2 / 5.0f)), z, K(2 / 3.0f));
  return vf_fma(s, vf_fma(y, z, K(2)), at_least(x, 0));
}

INLINE vf vf_coarse_softplus(vf x) {
  return vf_add(at_least(x, 0), vf_log(vf_add(K(1), vf_exp(vf_negate(vf_abs(x))))));
}

INLINE vf vf_fraction(vf x) {
  const vf large = vf_select(vf_less(x, K(0)), K(-0x1p23f), K(0x1p23f));
  const vf whole = vf_sub(vf_add(x, large), large);
  return vf_sub(x, vf_select(vf_less(vf_abs(x), K(0x1p23f)), whole, x));
}

INLINE vf vf_turns(vf x) {
  const vf rough = vf_mul(x, K(0.15915494f));
  const vf rest = vf_fma(x, K(6.4206382e-9f), vf_fma(x, K(0.15915494f), vf_negate(rough)));
  return vf_fraction(vf_add(vf_fraction(rough), rest));
}

/* For up to a quarter of a turn either way. */
INLINE vf sine_of_turns(vf t) {
  const vf square = vf_mul(t, t);
  const vf y = vf_fma(vf_fma(K(39.760498f), square, K(-76.58125f)), square, K(81.60248f));
  const vf sine = vf_mul(t, vf_fma(vf_fma(y, square, K(-41.341682f)), square, K(6.2831855f)));
  return at_most(at_least(sine, -1), 1);
}

INLINE vf vf_sin(vf x) {
  const vf t = vf_turns(x);
  return sine_of_turns(vf_max(vf_sub(K(-0.5f), t), vf_min(vf_sub(K(0.5f), t), t)));
}

INLINE vf vf_cos(vf x) { return sine_of_turns(vf_sub(K(0.25f), vf_abs(vf_turns(x)))); }

#define APPLY(name, result)                 \
  case QF_##name:                           \
    for (qf_int i = 0; i < n; i += LANES) { \
      const vf x = vf_load(values + i);     \
      vf_store(values + i, result);         \
    }                                       \
    break

/* Applies the function, not yet the clamp, in place to whole vectors. */
OUTLINED void apply_function(const qf_activation *activation, float *values, qf_int n) {
  const vf p = K(activation->parameter);
  switch (activation->function) {
    APPLY(ABS, vf_abs(x));
    APPLY(COS, vf_cos(x));
    APPLY(ELU, vf_select(vf_less(K(0), x), x, vf_mul(p, vf_expm1(x))));
    APPLY(COARSE_ERF, vf_coarse_erf(x));
    APPLY(COARSE_SOFTPLUS, vf_coarse_softplus(x));
    APPLY(COARSE_ELU, vf_select(vf_less(K(0), x), x, vf_mul(p, vf_sub(vf_exp(x), K(1)))));
    APPLY(ERF, vf_erf(x));
    APPLY(ERFC_GELU, vf_erfc_gelu(x));
    APPLY(EXP, vf_exp(x));
    APPLY(GELU, vf_gelu(x));
    APPLY(GELU_TANH, gated(x, vf_mul(x, vf_fma(vf_mul(x, x), K(0.0713548163f), K(1.59576912f)))));
    APPLY(HARDSIGMOID, vf_hardsigmoid(x));
    APPLY(HARDSWISH, vf_mul(x, vf_hardsigmoid(x)));
    APPLY(LEAKY_RELU, vf_leaky_relu(x, p));
    APPLY(LOG, vf_log(x));
    APPLY(MISH, vf_mish(x));
    APPLY(RSQRT, vf_div(K(1), vf_sqrt(x)));
    APPLY(SIGMOID, gated(K(1), x));
    APPLY(SILU, gated(x, vf_mul(x, p)));
    APPLY(SIN, vf_sin(x));
    APPLY(SOFTPLUS, vf_softplus(x));
    APPLY(SQRT, vf_sqrt(x));
    APPLY(TANH, vf_tanh(x));
  }
}

INLINE panel apply_clamp(const qf_activation *activation, panel p) {
  if (activation->clamped)
    EACH_VECTOR (v) p.v[v] = at_most(at_least(p.v[v], activation->low), activation->high);
  return p;
}

#undef APPLY
#undef K

#endif
