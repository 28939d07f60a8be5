/* Functions of one double, accurate to about 13 digits, so that a float32 result is almost always
 * the nearest one. They need no library, whose last bits would differ between systems, and most
 * have no branch, so that compilers turn loops over them into vectors. */
#ifndef QF_DOUBLES_H
#define QF_DOUBLES_H

#include "panel.h"

#define D_PI 3.141592653589793
#define D_LN2 0.6931471805599453
#define D_LOG2E 1.4426950408889634
#define D_SIGN ((uint64_t)1 << 63)
#define D_INFINITY d_from_bits((uint64_t)0x7FF << 52)
#define D_NAN d_from_bits((uint64_t)0xFFF << 51)

typedef union {
  uint64_t bits;
  double real;
} double_word;

INLINE uint64_t d_bits(double x) {
  const double_word word = {.real = x};
  return word.bits;
}

INLINE double d_from_bits(uint64_t bits) {
  const double_word word = {.bits = bits};
  return word.real;
}

INLINE double d_select(int condition, double a, double b) {
  const uint64_t mask = condition ? UINT64_MAX : 0;
  return d_from_bits((d_bits(a) & mask) | (d_bits(b) & ~mask));
}

INLINE double d_abs(double x) { return d_from_bits(d_bits(x) & ~D_SIGN); }

INLINE double d_copysign(double magnitude, double sign) {
  return d_from_bits((d_bits(magnitude) & ~D_SIGN) | (d_bits(sign) & D_SIGN));
}

/* Keeps a NaN. */
INLINE double d_limit(double x, double bound) {
  return d_select(d_abs(x) > bound, d_copysign(bound, x), x);
}

/* To the nearest integer, ties to even. */
INLINE double d_round(double x) {
  const double magnitude = d_abs(x);
  return d_copysign(d_select(magnitude < 0x1p52, magnitude + 0x1p52 - 0x1p52, magnitude), x);
}

INLINE double d_floor(double x) {
  const double nearest = d_round(x);
  return d_select(nearest > x, nearest - 1, nearest);
}

/* For a whole `power` from -1022 to 1023. */
INLINE double d_two_to(double power) { return d_from_bits(d_bits(power + (0x1p52 + 1023)) << 52); }

/* The whole part of the binary logarithm of a positive number. */
INLINE double d_exponent(double x) {
  return d_from_bits(d_bits(x) >> 52 | d_bits(0x1p52)) - (0x1p52 + 1023);
}

/* Taylor's series of e^x - 1, for x within ln(2) / 2 of zero. */
INLINE double expm1_series(double x) {
  double sum = 1;
  UNROLLED (i, 10) sum = 1 + sum * (x * (1.0 / (11 - i)));
  return sum * x;
}

INLINE double d_exp2(double x) {
  x = d_limit(x, 1000);
  const double power = d_round(x);
  return (1 + expm1_series((x - power) * D_LN2)) * d_two_to(power);
}

INLINE double d_expm1(double x) {
  x = d_limit(x, 700);
  const double power = d_round(x * D_LOG2E);
  const double scale = d_two_to(power);
  return d_copysign(scale * expm1_series(x - power * D_LN2) + (scale - 1), x);
}

/* With x = 2^k m and s = (m - 1) / (m + 1), it is k + 2 atanh(s) / ln(2). */
INLINE double d_log2(double x) {
  const double power = d_exponent(d_abs(x) * 1.4142135623730951);
  const double mantissa = x * d_two_to(-power);
  const double s = (mantissa - 1) / (mantissa + 1);
  double sum = 0;
  UNROLLED (i, 9) sum = sum * (s * s) + 2 * D_LOG2E / (17 - 2 * i);
  const double inside = d_select(x < D_INFINITY, power + s * sum, x);
  return d_select(x > 0, inside, d_select(x == 0, -D_INFINITY, D_NAN));
}

/* The last term puts back what the sum rounded off. */
INLINE double d_log1p(double x) {
  const double sum = 1 + x;
  const double lost = d_select(d_abs(x) < 0.5, (x - (sum - 1)) / sum, 0);
  return d_copysign(d_log2(sum) * D_LN2 + lost, x);
}

/* Newton's method on the inverse root, from a guess that halves the exponent. */
INLINE double d_sqrt(double x) {
  double inverse = d_from_bits(UINT64_C(0x5FE6EB50C7B537A9) - (d_bits(d_abs(x)) >> 1));
  UNROLLED (i, 4) inverse *= 1.5 - 0.5 * x * inverse * inverse;
  return d_select(x < 0, D_NAN, d_select(x < D_INFINITY, x * inverse, x));
}

INLINE double d_pow(double base, double exponent) {
  const double power = exponent * d_log2(d_abs(base));
  const double magnitude = d_exp2(d_select(d_abs(base) == 1, d_limit(exponent, 1) * 0, power));
  const int whole = d_round(exponent) == exponent;
  const int odd = whole & (d_round(0.5 * exponent) != 0.5 * exponent);
  const double y = d_select(odd, d_copysign(magnitude, base), magnitude);
  const int imaginary = !whole & (base < 0) & (base > -D_INFINITY);
  return d_select((exponent == 0) | (base == 1), 1, d_select(imaginary, D_NAN, y));
}

/* Symmetries bring the angle within an eighth of pi, where Taylor's series serves. */
INLINE double d_atan2(double y, double x) {
  const double up = d_limit(d_abs(y), 0x1p1000);
  const double along = d_limit(d_abs(x), 0x1p1000);
  const double small = d_select(up > along, along, up);
  const double large = d_select(up > along, up, along);
  const int turned = small > 0.4142135623730951 * large;
  const double divisor = d_select(turned, small + large, d_select(large == 0, 1, large));
  const double t = d_select(turned, small - large, small) / divisor;
  double sum = 0;
  UNROLLED (i, 15) sum = 1.0 / (29 - 2 * i) - sum * (t * t);
  double angle = t * sum + d_select(turned, D_PI / 4, 0);
  angle = d_select(up > along, D_PI / 2 - angle, angle);
  return d_copysign(d_select(d_copysign(1, x) < 0, D_PI - angle, angle), y);
}

/* sin(pi t), for t within 1/2 of zero. */
INLINE double d_sinpi(double t) {
  const double x = D_PI * t;
  double sum = 1;
  UNROLLED (i, 9) sum = 1 - sum * (x * x * (1.0 / ((19 - 2 * i) * (18 - 2 * i))));
  return sum * x;
}

/* For a float32. Its product with 29 bits of 1 / pi is exact, so any angle is reduced exactly. */
INLINE double d_tan(double x) {
  static const double inverse_pi[7] = {0x1.45f306cp-2,  0x1.c9c882ap-30,  0x1.4fe13aap-60,
                                       0x1.e8fa9a6p-88, 0x1.dc0db62p-117, 0x1.2b32788p-146,
                                       0x1.c820ff2p-176};
  double t = 0;
  UNROLLED (i, 7) {
    const double part = x * inverse_pi[i];
    t += part - d_round(part);
    t -= d_round(t);
  }
  return d_sinpi(t) / d_sinpi(0.5 - d_abs(t));
}

/* For two float32. Each round takes 24 bits off the quotient, and is exact. */
INLINE double d_fmod(double a, double b) {
  const double divisor = d_abs(b);
  double rest = d_abs(a);
  if (!(rest < D_INFINITY && divisor > 0)) return D_NAN;
  while (rest >= divisor) {
    double step = divisor;
    while (rest >= step * 0x1p24) step *= 0x1p24;
    rest -= (int32_t)(rest / step) * step;
  }
  return d_copysign(rest, a);
}

#endif
