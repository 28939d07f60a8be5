/* The vector layer on 64-bit Arm, with dot and matrix products where the compiler is told of them.
 * portable.h says what each operation means. */
#include <arm_neon.h>
#include <stdint.h>
#include <string.h>

#define LANES 4
#define VECTORS 4
#define MR 5
#define TILE_PANELS 1
#ifdef __ARM_FEATURE_MATMUL_INT8
#define CODE_OFFSET 0
#else
#define CODE_OFFSET 128 /* Both factors of a product must be signed. */
#endif
#define INT16_SUMS 0
#define INTERLEAVES_ROWS /* See gemm_arm.h. */
/* The costs are not timed, but llvm-mca's for a Neoverse N1 or N2, or a Cortex-A72. */
#define S16_CYCLES 2.0
#define F32_CYCLES 0.5
#define INLINE static inline __attribute__((always_inline))

typedef uint32x4_t vi; /* Unsigned, so that it may wrap. */
typedef float32x4_t vf;
typedef uint32x4_t vmask;

INLINE vi vi_load(const void *p) { return (vi)vld1q_u8(p); }
INLINE void vi_store(void *p, vi a) { vst1q_u8(p, (uint8x16_t)a); }
INLINE vi vi_load_u16(const void *p) { return vmovl_u16((uint16x4_t)vld1_u8(p)); }
INLINE void vi_store_u16(void *p, vi a) { vst1_u8(p, (uint8x8_t)vmovn_u32(a)); }
INLINE vi vi_set(int32_t a) { return (vi)vdupq_n_s32(a); }
INLINE vi vi_splat(const void *p) {
  int32_t word;
  memcpy(&word, p, 4);
  return vi_set(word);
}
/* Loads for product loops, which stay where they are written and are never merged into `ldp`: a
 * Cortex-A55 would wait for that. */
INLINE vi load_indexed(const char *base, int64_t offset) {
  vi loaded;
  __asm__ volatile("ldr %q0, [%1, %2]" : "=w"(loaded) : "r"(base), "r"(offset) : "memory");
  return loaded;
}
/* Products by a lane of int16 need one of these low registers. */
INLINE vi load_indexed_lane(const char *base, int64_t offset) {
  vi word;
  __asm__ volatile("ldr %s0, [%1, %2]" : "=x"(word) : "r"(base), "r"(offset) : "memory");
  return word;
}
/* GCC would take two instructions. */
INLINE vi load_first_lane(const void *p) {
  vi word;
  __asm__("ldr %s0, %1" : "=w"(word) : "m"(*(const char (*)[4])p));
  return word;
}
INLINE vi vi_load_u8(const void *p) {
  /* An index outside the table gives zero. */
  const vi spread = {0xFFFFFF00, 0xFFFFFF01, 0xFFFFFF02, 0xFFFFFF03};
  return (vi)vqtbl1q_u8((uint8x16_t)load_first_lane(p), (uint8x16_t)spread);
}
INLINE vi vi_splat_codes(const void *p) {
  return (vi)veorq_u8((uint8x16_t)vi_splat(p), vdupq_n_u8(CODE_OFFSET));
}
INLINE vi vi_add(vi a, vi b) { return a + b; }
INLINE vi vi_sub(vi a, vi b) { return a - b; }
INLINE vi vi_mul(vi a, vi b) { return a * b; }
INLINE vi vi_and(vi a, vi b) { return a & b; }
INLINE vi vi_or(vi a, vi b) { return a | b; }
INLINE vi vi_xor(vi a, vi b) { return a ^ b; }
INLINE vi vi_left(vi a, int n) { return a << n; }
INLINE vi vi_right(vi a, int n) { return (vi)((int32x4_t)a >> n); }

#ifdef __ARM_FEATURE_DOTPROD
#define LANE_PRODUCTS
#define U8S8_CYCLES 0.5
#define PAIR_LIMITED 0
#define WINOGRAD 0 /* Its int16 products cost all that it saves. */
#ifdef __ARM_FEATURE_MATMUL_INT8
#define MATRIX_PRODUCTS
#define FEATURES (QF_CPU_DOT_PRODUCT | QF_CPU_I8MM)
INLINE vi vi_dot8(vi sum, vi a, vi b) {
  return (vi)vusdotq_s32((int32x4_t)sum, (uint8x16_t)a, (int8x16_t)b);
}
#else
#define FEATURES QF_CPU_DOT_PRODUCT
INLINE vi vi_dot8(vi sum, vi a, vi b) {
  return (vi)vdotq_s32((int32x4_t)sum, (int8x16_t)a, (int8x16_t)b);
}
#endif
#else
#define FEATURES 0
#define U8S8_CYCLES 2.0
#define PAIR_LIMITED 1
#define WINOGRAD 1
INLINE vi vi_dot8(vi sum, vi a, vi b) {
  const int16x8_t low = vmull_s8(vget_low_s8((int8x16_t)a), vget_low_s8((int8x16_t)b));
  const int16x8_t high = vmull_high_s8((int8x16_t)a, (int8x16_t)b);
  return (vi)vpadalq_s16((int32x4_t)sum, vpaddq_s16(low, high));
}
#endif

/* A tile narrows each factor once, and then pays two instructions for each sum. */
INLINE vi vi_dot16(vi sum, vi a, vi b) {
  const int32x4_t even =
      vmlal_s16((int32x4_t)sum, (int16x4_t)vmovn_u32(a), (int16x4_t)vmovn_u32(b));
  return (vi)vmlal_s16(even, (int16x4_t)vshrn_n_u32(a, 16), (int16x4_t)vshrn_n_u32(b, 16));
}

/* vi_dot16 of one pair with a step of a panel. The weights' halves are parted once, and each of
 * the pair is multiplied from its lane, so that a row takes no instruction but its products. */
#define PARTS_PAIRS
typedef struct {
  int16x8_t columns[VECTORS / 2][2];
} parted_step;
INLINE parted_step vi_load_parted(const void *p) {
  parted_step step;
  for (int i = 0; i < VECTORS / 2; i++) {
    const int16x8_t low = (int16x8_t)vi_load((const char *)p + 32 * i);
    const int16x8_t high = (int16x8_t)vi_load((const char *)p + 32 * i + 16);
    step.columns[i][0] = vuzp1q_s16(low, high);
    step.columns[i][1] = vuzp2q_s16(low, high);
  }
  return step;
}
INLINE void vi_dot16_parted(vi sums[VECTORS], vi pair, parted_step step) {
  const int16x8_t x = (int16x8_t)pair;
  for (int i = 0; i < VECTORS / 2; i++) {
    const int16x8_t first = step.columns[i][0], second = step.columns[i][1];
    const int32x4_t low = vmlal_laneq_s16((int32x4_t)sums[2 * i], vget_low_s16(first), x, 0);
    const int32x4_t high = vmlal_high_laneq_s16((int32x4_t)sums[2 * i + 1], first, x, 0);
    sums[2 * i] = (vi)vmlal_laneq_s16(low, vget_low_s16(second), x, 1);
    sums[2 * i + 1] = (vi)vmlal_high_laneq_s16(high, second, x, 1);
  }
}

INLINE int16x8_t shifted_halves(vi a, vi b, int32_t zero_point) {
  const int16x8_t halves = vqmovn_high_s32(vqmovn_s32((int32x4_t)a), (int32x4_t)b);
  return vqaddq_s16(halves, vdupq_n_s16((int16_t)zero_point));
}
INLINE void vi_store_codes(void *p, const vi a[VECTORS], int32_t zero_point) {
  const uint8x8_t low = vqmovun_s16(shifted_halves(a[0], a[1], zero_point));
  vst1q_u8(p, vqmovun_high_s16(low, shifted_halves(a[2], a[3], zero_point)));
}

#ifdef __ARM_FEATURE_DOTPROD
#define ZIPS_CODES
typedef uint8x16x2_t zipped_codes;
INLINE zipped_codes vi_zip_codes(const void *first, const void *second) {
  const uint8x16_t offset = vdupq_n_u8(CODE_OFFSET);
  return vzipq_u8(vld1q_u8(first) ^ offset, vld1q_u8(second) ^ offset);
}
INLINE void vi_store_quads(char *to, zipped_codes first, zipped_codes last) {
  for (int half = 0; half < 2; half++) {
    const uint16x8x2_t quads = vzipq_u16((uint16x8_t)first.val[half], (uint16x8_t)last.val[half]);
    vi_store(to + 32 * half, (vi)quads.val[0]);
    vi_store(to + 32 * half + 16, (vi)quads.val[1]);
  }
}
#endif

INLINE vi vs_load_u8(const void *p) { return (vi)vmovl_u8(vld1_u8(p)); }
INLINE vi vs_add(vi a, vi b) { return (vi)((uint16x8_t)a + (uint16x8_t)b); }
INLINE vi vs_sub(vi a, vi b) { return (vi)((uint16x8_t)a - (uint16x8_t)b); }
INLINE vi vs_left(vi a, int n) { return (vi)((uint16x8_t)a << (uint16_t)n); }

INLINE vi vf_bits(vf a) { return (vi)a; }
INLINE vf vf_from_bits(vi a) { return (vf)a; }
INLINE vf vf_set(float a) { return vdupq_n_f32(a); }
INLINE vf vf_from_int(vi a) { return vcvtq_f32_s32((int32x4_t)a); }
INLINE vf vf_add(vf a, vf b) { return a + b; }
INLINE vf vf_sub(vf a, vf b) { return a - b; }
INLINE vf vf_mul(vf a, vf b) { return a * b; }
INLINE vf vf_div(vf a, vf b) { return a / b; }
INLINE vmask vf_less(vf a, vf b) { return vcltq_f32(a, b); }
INLINE vf vf_select(vmask mask, vf a, vf b) { return vbslq_f32(mask, a, b); }
/* Arm's own minimum and maximum treat NaN and signed zeros otherwise. */
INLINE vf vf_min(vf a, vf b) { return vf_select(vf_less(a, b), a, b); }
INLINE vf vf_max(vf a, vf b) { return vf_select(vf_less(b, a), a, b); }
#define CLAMPS_FINITE /* For where neither matters. */
INLINE vf vf_clamp_finite(vf a, float low, float high) {
  return vminq_f32(vmaxq_f32(a, vf_set(low)), vf_set(high));
}
INLINE vi vf_round(vf a) { return (vi)vcvtnq_s32_f32(a); }
INLINE vf vf_fma(vf a, vf b, vf c) { return vfmaq_f32(c, a, b); }
/* vf_fma of one float with a step of a panel. A broadcast would take a product's turn. */
#define FMA_BY_LANE
INLINE void vf_fma_by_lane(vi sums[VECTORS], vi factor, const vi step[VECTORS]) {
  const vf x = (vf)factor;
  for (int v = 0; v < VECTORS; v++) sums[v] = (vi)vfmaq_laneq_f32((vf)sums[v], (vf)step[v], x, 0);
}
INLINE vf vf_sqrt(vf a) { return vsqrtq_f32(a); }
INLINE vf vf_load_halves(const void *p) { return vcvt_f32_f16((float16x4_t)vld1_u8(p)); }
INLINE void vf_store_halves(void *p, vf a) { vst1_u8(p, (uint8x8_t)vcvt_f16_f32(a)); }

INLINE void vf_transpose(vf square[LANES]) {
  const vf a = vzip1q_f32(square[0], square[2]), b = vzip2q_f32(square[0], square[2]);
  const vf c = vzip1q_f32(square[1], square[3]), d = vzip2q_f32(square[1], square[3]);
  square[0] = vzip1q_f32(a, c);
  square[1] = vzip2q_f32(a, c);
  square[2] = vzip1q_f32(b, d);
  square[3] = vzip2q_f32(b, d);
}

/* For 4-bit weights: see gemm_nibbles.h. */
#define QUADS
INLINE vi vi_pick_quads(const void *table, const uint8_t *selectors) {
  return vi_load((const char *)table + 16 * selectors[0]);
}
INLINE vi vi_splat_quad(const void *p) {
  return (vi)veorq_u8(vld1q_u8(p), vdupq_n_u8(CODE_OFFSET));
}
#define SHIFTS_BYTES
INLINE vi vi_high_nibbles(vi a) { return (vi)vshrq_n_u8((uint8x16_t)a, 4); }
INLINE vi vi_look_up(vi tables, vi positions) {
  return (vi)vqtbl1q_u8((uint8x16_t)tables, (uint8x16_t)positions);
}
INLINE void vi_transpose_quads(vi a[4]) {
  vf square[4] = {(vf)a[0], (vf)a[1], (vf)a[2], (vf)a[3]};
  vf_transpose(square);
  for (int i = 0; i < 4; i++) a[i] = (vi)square[i];
}
