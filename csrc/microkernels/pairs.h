/* Microkernels for 32-bit processors, on words that hold two int16. A Cortex-M4 or M7 widens two
 * bytes, or multiplies and adds two pairs, in one instruction. They build on isa/portable.h. */
#ifndef QF_PAIRS_H
#define QF_PAIRS_H

#include "epilogue.h"

/* The rows of a GEMM tile, which has one column. With more, Thumb's registers would not do. */
#define PAIRS_MR 4

/* A SPECIALIZED function is compiled anew for each shape, unless the build asks for small code. */
#if defined(__GNUC__) && defined(__OPTIMIZE__) && !defined(__OPTIMIZE_SIZE__)
#define SPECIALIZED static inline __attribute__((always_inline))
#else
#define SPECIALIZED static inline
#endif

#if defined(__arm__) && __GNUC__ >= 8 && !defined(__OPTIMIZE_SIZE__)
#define PRAGMA(text) _Pragma(#text)
#define UNROLL(times) PRAGMA(GCC unroll times)
#else
#define UNROLL(times)
#endif

/* Without optimization, a compiler cannot find the twelve registers that a tile takes. */
#if defined(__ARM_FEATURE_SIMD32) && defined(__GNUC__) && defined(__thumb2__) && \
    defined(__OPTIMIZE__)
#define ARM_PAIRS 1
#else
#define ARM_PAIRS 0
#endif

/* Holds back the loads through `pointer` until `sum` is known. GCC would start them all at once,
 * and then lack the registers for the weights. */
#if ARM_PAIRS
#define LOAD_AFTER(pointer, sum) __asm__("" : "+r"(pointer) : "r"(sum))
#else
#define LOAD_AFTER(pointer, sum) (void)0
#endif

/* Neither needs an aligned address. */
SPECIALIZED vi load_word(const void *from) {
#if defined(__ARM_FEATURE_UNALIGNED) && defined(__GNUC__)
  vi word;
  __builtin_memcpy(&word, from, 4);
  return word;
#else
  return vi_load(from);
#endif
}
SPECIALIZED void store_word(void *to, vi word) {
#if defined(__ARM_FEATURE_UNALIGNED) && defined(__GNUC__)
  __builtin_memcpy(to, &word, 4);
#else
  vi_store(to, word);
#endif
}

/* A word's bytes 0 and 2, and its bytes 1 and 3, as int16. */
typedef struct {
  vi even, odd;
} pairs;

INLINE vi pair_of(int32_t low, int32_t high) { return ((vi)low & 0xFFFF) | (vi)high << 16; }

/* Four codes less their zero point, so that padding is zero and sums start from zero. */
SPECIALIZED pairs widen_codes(vi word, int32_t zero_point) {
  pairs p;
#if ARM_PAIRS
  const vi offsets = pair_of(-zero_point, -zero_point);
  __asm__("uxtab16 %0, %1, %2" : "=r"(p.even) : "r"(offsets), "r"(word));
  __asm__("uxtab16 %0, %1, %2, ror #8" : "=r"(p.odd) : "r"(offsets), "r"(word));
#else
  p.even = pair_of((uint8_t)word - zero_point, (uint8_t)(word >> 16) - zero_point);
  p.odd = pair_of((uint8_t)(word >> 8) - zero_point, (uint8_t)(word >> 24) - zero_point);
#endif
  return p;
}

SPECIALIZED pairs widen_weights(vi word) {
  return (pairs){.even = pair_of((int8_t)word, (int8_t)(word >> 16)),
                 .odd = pair_of((int8_t)(word >> 8), (int8_t)(word >> 24))};
}

SPECIALIZED vi dot_pairs(vi sum, pairs a, pairs b) {
  return vi_dot16(vi_dot16(sum, a.even, b.even), a.odd, b.odd);
}

/* One column of a packed panel times `k` steps of PAIRS_MR widened rows. */
SPECIALIZED void multiply_tile(const pairs *rows, const vi *weights, qf_int k, vi sums[PAIRS_MR]) {
  vi a = 0, b = 0, c = 0, d = 0;
  UNROLL(4)
  for (qf_int i = 0; i < k; i++) {
#if ARM_PAIRS
    /* Thirteen instructions for sixteen products. A compiler would not load four words at once. */
    vi even, odd;
    __asm__("ldr %[odd], [%[w]], #16\n\t"
            "ldmia %[x]!, {r2-r5}\n\t"
            "sxtb16 %[even], %[odd]\n\t"
            "sxtb16 %[odd], %[odd], ror #8\n\t"
            "smlad %0, r2, %[even], %0\n\t"
            "smlad %1, r4, %[even], %1\n\t"
            "smlad %0, r3, %[odd], %0\n\t"
            "smlad %1, r5, %[odd], %1\n\t"
            "ldmia %[x]!, {r2-r5}\n\t"
            "smlad %2, r2, %[even], %2\n\t"
            "smlad %3, r4, %[even], %3\n\t"
            "smlad %2, r3, %[odd], %2\n\t"
            "smlad %3, r5, %[odd], %3"
            : "+r"(a), "+r"(b), "+r"(c),
              "+r"(d), [x] "+r"(rows), [w] "+r"(weights), [even] "=&r"(even), [odd] "=&r"(odd)
            :
            : "r2", "r3", "r4", "r5", "memory");
#else
    const pairs w = widen_weights(weights[i * PANEL]);
    a = dot_pairs(a, *rows++, w);
    b = dot_pairs(b, *rows++, w);
    c = dot_pairs(c, *rows++, w);
    d = dot_pairs(d, *rows++, w);
#endif
  }
  sums[0] = a;
  sums[1] = b;
  sums[2] = c;
  sums[3] = d;
}

/* Two neighbouring columns' share of a step. Weights never change, so memory goes unmentioned. */
#define ROW_STEP(first_sum, second_sum)                                             \
  __asm__("ldrd %[a], %[b], [%[w]], #8\n\t"                                         \
          "sxtb16 %[even], %[a]\n\t"                                                \
          "sxtb16 %[a], %[a], ror #8\n\t"                                           \
          "smlad %0, %[x_even], %[even], %0\n\t"                                    \
          "smlad %0, %[x_odd], %[a], %0\n\t"                                        \
          "sxtb16 %[even], %[b]\n\t"                                                \
          "sxtb16 %[b], %[b], ror #8\n\t"                                           \
          "smlad %1, %[x_even], %[even], %1\n\t"                                    \
          "smlad %1, %[x_odd], %[b], %1"                                            \
          : "+r"(first_sum), "+r"(second_sum), [w] "+r"(weights), [a] "=&r"(first), \
            [b] "=&r"(second), [even] "=&r"(even)                                   \
          : [x_even] "r"(x.even), [x_odd] "r"(x.odd))

/* Adds a few steps of a panel to one row's sums, and returns the weights that follow. */
SPECIALIZED const vi *add_row_steps(const uint8_t *codes, int32_t zero_point, const vi *weights,
                                    qf_int steps, vi sums[PANEL]) {
  UNROLL(4)
  for (qf_int i = 0; i < steps; i++) {
    const pairs x = widen_codes(load_word(codes + 4 * i), zero_point);
#if ARM_PAIRS
    vi first, second, even;
    ROW_STEP(sums[0], sums[1]);
    ROW_STEP(sums[2], sums[3]);
#else
    EACH_VECTOR (v) sums[v] = dot_pairs(sums[v], x, widen_weights(*weights++));
#endif
  }
  return weights;
}

/* A whole panel times one row of codes. */
SPECIALIZED void multiply_row(const uint8_t *codes, int32_t zero_point, const vi *weights, qf_int k,
                              vi sums[PANEL]) {
  vi totals[PANEL];
  EACH_VECTOR (v) totals[v] = 0;
  for (qf_int turn = 0; turn < k / 4; turn++, codes += 16)
    weights = add_row_steps(codes, zero_point, weights, 4, totals);
  add_row_steps(codes, zero_point, weights, k % 4, totals);
  EACH_VECTOR (v) sums[v] = totals[v];
}

#undef ROW_STEP

typedef struct {
  float scale, bias, gain;
} channel_terms;

/* `column` points at a channel's place in the first of its panels. */
SPECIALIZED channel_terms terms_at(const vi *column) {
  return (channel_terms){.scale = vf_from_bits(column[SCALES * PANEL]),
                         .bias = vf_from_bits(column[BIASES * PANEL]),
                         .gain = vf_from_bits(column[GAINS * PANEL])};
}

SPECIALIZED float clamped(const qf_epilogue *e, float x) {
  const qf_activation *a = &e->activation;
  return a->clamped ? at_most(at_least(x, a->low), a->high) : x;
}

/* `steps` is within an int32. */
SPECIALIZED uint8_t nearest_code(float steps, int32_t zero_point) {
  int32_t code;
#if ARM_PAIRS && (__ARM_FP & 4)
  __asm__("vcvtr.s32.f32 %1, %1\n\tvmov %0, %1" : "=r"(code), "+t"(steps));
  __asm__("usat %0, #8, %1" : "=r"(code) : "r"(code + zero_point));
#else
  code = (int32_t)vf_round(vf_min(steps, 255)) + zero_point;
  code = code < 0 ? 0 : code > 255 ? 255 : code;
#endif
  return (uint8_t)code;
}

/* The steps of requantize.h for one sum of a bounded epilogue, of which `e` need have no pointers.
 * `added` is where its residual is, if it has one. */
SPECIALIZED uint8_t requantized(const qf_epilogue *e, channel_terms terms, vi sum,
                                const uint8_t *residual, qf_int added) {
  float x = vf_from_int(sum) * terms.scale + terms.bias;
  if (e->residual.type == QF_UINT8)
    x += (float)(int32_t)(residual[added] - e->residual.zero_point) * e->residual.scale;
  return nearest_code(clamped(e, x) * terms.gain, (int32_t)e->y.zero_point);
}

#endif
