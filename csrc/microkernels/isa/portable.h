/* The vector layer in freestanding C99, with vectors of one lane. It also defines what each
 * operation means: every other instruction set must give the same bits. Little-endian only. */
#ifndef QF_PORTABLE_H
#define QF_PORTABLE_H

#include <stdint.h>

#define LANES 1        /* 32-bit lanes in a vector */
#define VECTORS 4      /* vectors in a panel */
#define MR 2           /* rows of a panel that a GEMM keeps in registers */
#define TILE_PANELS 1  /* and how many panels side by side: 1 or 2 */
#define CODE_OFFSET 0  /* what vi_splat_codes subtracts from each code */
#define PAIR_LIMITED 0 /* whether vi_dot8 needs weights within the pair limit */
#define INT16_SUMS 0   /* whether the operations of gemm_int16.h exist */
#define WINOGRAD 0     /* whether the 16-bit operations vs_* exist */
#define FEATURES 0     /* what platform/cpu.h must find in the CPU */
/* The cycles that a vector's multiply-add takes in each GEMM microkernel. */
#define U8S8_CYCLES 0.5
#define S16_CYCLES 0.5
#define F32_CYCLES 0.5
#define INLINE static inline

typedef uint32_t vi; /* int32 that wraps */
typedef float vf;
typedef int vmask;

INLINE vi vi_load(const void *p) {
  const uint8_t *b = (const uint8_t *)p;
  return (vi)b[0] | (vi)b[1] << 8 | (vi)b[2] << 16 | (vi)b[3] << 24;
}
INLINE void vi_store(void *p, vi a) {
  uint8_t *b = (uint8_t *)p;
  b[0] = (uint8_t)a;
  b[1] = (uint8_t)(a >> 8);
  b[2] = (uint8_t)(a >> 16);
  b[3] = (uint8_t)(a >> 24);
}
INLINE vi vi_load_u8(const void *p) { return *(const uint8_t *)p; }
INLINE vi vi_load_u16(const void *p) {
  return vi_load_u8(p) | vi_load_u8((const char *)p + 1) << 8;
}
/* Each lane is from 0 to 65535. */
INLINE void vi_store_u16(void *p, vi a) { *(uint16_t *)p = (uint16_t)a; }
INLINE vi vi_splat(const void *p) { return vi_load(p); }
INLINE vi vi_splat_codes(const void *p) { return vi_load(p); }
INLINE vi vi_set(int32_t a) { return (vi)a; }
INLINE vi vi_add(vi a, vi b) { return a + b; }
INLINE vi vi_sub(vi a, vi b) { return a - b; }
INLINE vi vi_mul(vi a, vi b) { return a * b; }
INLINE vi vi_and(vi a, vi b) { return a & b; }
INLINE vi vi_or(vi a, vi b) { return a | b; }
INLINE vi vi_xor(vi a, vi b) { return a ^ b; }
INLINE vi vi_left(vi a, int n) { return a << n; }
INLINE vi vi_right(vi a, int n) { return (vi)((int32_t)a >> n); }

#if defined(__ARM_FEATURE_SIMD32) && defined(__GNUC__) && !defined(__aarch64__)
/* A Cortex-M4 or M7 multiplies pairs of int16 in one instruction. The sums are the same. */
INLINE vi vi_dot16(vi sum, vi a, vi b) {
  __asm__("smlad %0, %1, %2, %0" : "+r"(sum) : "r"(a), "r"(b));
  return sum;
}
INLINE vi vi_dot8(vi sum, vi a, vi b) {
  vi even_a, even_b, odd_a, odd_b;
  __asm__("uxtb16 %0, %1" : "=r"(even_a) : "r"(a));
  __asm__("sxtb16 %0, %1" : "=r"(even_b) : "r"(b));
  __asm__("uxtb16 %0, %1, ror #8" : "=r"(odd_a) : "r"(a));
  __asm__("sxtb16 %0, %1, ror #8" : "=r"(odd_b) : "r"(b));
  return vi_dot16(vi_dot16(sum, even_a, even_b), odd_a, odd_b);
}
#else
/* Adds the four products of a lane's codes with its int8 weights. */
INLINE vi vi_dot8(vi sum, vi a, vi b) {
  return sum + (a & 255) * (vi)(int8_t)b + (a >> 8 & 255) * (vi)(int8_t)(b >> 8) +
         (a >> 16 & 255) * (vi)(int8_t)(b >> 16) + (a >> 24) * (vi)(int8_t)(b >> 24);
}
/* Adds the two products of a lane's int16. */
INLINE vi vi_dot16(vi sum, vi a, vi b) {
  return sum + (vi)((int16_t)a * (int16_t)b) + (vi)((int16_t)(a >> 16) * (int16_t)(b >> 16));
}
#endif
/* Writes a panel of `a + zero_point`, saturated. No lane exceeds 255. */
INLINE void vi_store_codes(void *p, const vi a[VECTORS], int32_t zero_point) {
  for (int v = 0; v < VECTORS; v++) {
    const int32_t code = (int32_t)a[v] + zero_point;
    ((uint8_t *)p)[v] = (uint8_t)(code < 0 ? 0 : code > 255 ? 255 : code);
  }
}

typedef union {
  vi bits;
  vf real;
} qf_word;

INLINE vi vf_bits(vf a) {
  qf_word word;
  word.real = a;
  return word.bits;
}
INLINE vf vf_from_bits(vi a) {
  qf_word word;
  word.bits = a;
  return word.real;
}
INLINE vf vf_set(float a) { return a; }
INLINE vf vf_from_int(vi a) { return (float)(int32_t)a; }
INLINE vf vf_add(vf a, vf b) { return a + b; }
INLINE vf vf_sub(vf a, vf b) { return a - b; }
INLINE vf vf_mul(vf a, vf b) { return a * b; }
INLINE vf vf_div(vf a, vf b) { return a / b; }
/* Both give `b` if either is NaN, or if both are zero. */
INLINE vf vf_min(vf a, vf b) { return a < b ? a : b; }
INLINE vf vf_max(vf a, vf b) { return a > b ? a : b; }
INLINE vmask vf_less(vf a, vf b) { return a < b; }
INLINE vf vf_select(vmask mask, vf a, vf b) { return mask ? a : b; }
/* Transposes the square that LANES vectors form. */
INLINE void vf_transpose(vf square[LANES]) { (void)square; }

/* A vector of float16 in memory. Storing rounds to the nearest, ties to even, and may overflow. */
INLINE vf vf_load_halves(const void *p) {
  const vi half = vi_load_u16(p), sign = (half & 0x8000) << 16, rest = half & 0x7FFF;
  if (rest < 0x400) return vf_from_bits(sign | vf_bits((float)rest * 0x1p-24f));
  return vf_from_bits(sign | ((rest << 13) + (rest < 0x7C00 ? 0x38000000 : 0x70000000)));
}
INLINE void vf_store_halves(void *p, vf a) {
  const vi rest = vf_bits(a) & 0x7FFFFFFF;
  vi half = (rest - 0x38000000 + 0xFFF + (rest >> 13 & 1)) >> 13;
  /* The last bit of 0.5 is worth that of a subnormal float16. */
  if (rest < 0x38800000) half = vf_bits(vf_from_bits(rest) + 0.5f) - vf_bits(0.5f);
  if (rest >= 0x47800000) half = rest > 0x7F800000 ? 0x7E00 : 0x7C00;
  vi_store_u16(p, half | (vf_bits(a) >> 16 & 0x8000));
}

/* To the nearest integer, ties to even. Below -2^22 any result that low will do, and for NaN any
 * at all. No caller exceeds 2^22. */
INLINE vi vf_round(vf a) {
  return vf_bits(vf_max(a, -4194304.0f) + 12582912.0f) - vf_bits(12582912.0f);
}

#ifdef __FP_FAST_FMAF
INLINE vf vf_fma(vf a, vf b, vf c) { return __builtin_fmaf(a, b, c); }
#else
/* The product is exact in double. The sum is rounded to odd, so that narrowing it rounds once. */
INLINE vf vf_fma(vf a, vf b, vf c) {
  const double product = (double)a * b;
  union {
    double real;
    uint64_t bits;
  } sum;
  sum.real = product + c;
  const double shifted = sum.real - product;
  const double error = (product - (sum.real - shifted)) + (c - shifted);
  if ((error < 0 || error > 0) && !(sum.bits & 1))
    sum.bits += (error > 0) == (sum.real > 0) ? 1 : UINT64_MAX;
  return (float)sum.real;
}
#endif

/* Newton's method in double ends close enough to round correctly, and needs no library. */
INLINE vf vf_sqrt(vf a) {
  if (!(a > 0) || a > 3.4028235e38f) return a < 0 ? vf_from_bits(0x7FC00000u) : a;
  const int tiny = a < 1e-30f;
  const float scaled = tiny ? a * 18446744073709551616.0f : a;
  double root = vf_from_bits((vf_bits(scaled) >> 1) + 0x1FBD1DF5u);
  for (int i = 0; i < 5; i++) root = 0.5 * (root + scaled / root);
  return (float)(tiny ? root / 4294967296.0 : root);
}

#endif
