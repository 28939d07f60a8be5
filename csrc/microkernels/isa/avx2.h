/* The vector layer on AVX2 with FMA and F16C, and with AVX-VNNI where the compiler is told of it.
 * portable.h says what each operation means. */
#include <immintrin.h>
#include <stdint.h>
#include <string.h>

#define LANES 8
#define VECTORS 2
#define TILE_PANELS 1
#define CODE_OFFSET 0
#define WINOGRAD 1
#define INLINE static inline __attribute__((always_inline))

typedef __m256i vi;
typedef __m256 vf;
typedef __m256 vmask;

INLINE vi vi_load(const void *p) { return _mm256_loadu_si256((const vi *)p); }
INLINE void vi_store(void *p, vi a) { _mm256_storeu_si256((vi *)p, a); }
INLINE vi vi_load_u8(const void *p) { return _mm256_cvtepu8_epi32(_mm_loadl_epi64(p)); }
INLINE vi vi_load_u16(const void *p) { return _mm256_cvtepu16_epi32(_mm_loadu_si128(p)); }
INLINE void vi_store_u16(void *p, vi a) {
  _mm_storeu_si128(p, _mm_packus_epi32(_mm256_castsi256_si128(a), _mm256_extracti128_si256(a, 1)));
}
INLINE vi vi_set(int32_t a) { return _mm256_set1_epi32(a); }
/* The first `n` lanes, and zeros in the others, whose memory is not touched. */
#define WORD_MASKS
INLINE vi vi_load_words(const void *p, long n) {
  const vi lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
  return _mm256_maskload_epi32(p, _mm256_cmpgt_epi32(vi_set((int32_t)n), lanes));
}
INLINE vi vi_splat(const void *p) {
  int32_t word;
  memcpy(&word, p, 4);
  return vi_set(word);
}
INLINE vi vi_splat_codes(const void *p) { return vi_splat(p); }
INLINE vi vi_add(vi a, vi b) { return _mm256_add_epi32(a, b); }
INLINE vi vi_sub(vi a, vi b) { return _mm256_sub_epi32(a, b); }
INLINE vi vi_mul(vi a, vi b) { return _mm256_mullo_epi32(a, b); }
INLINE vi vi_and(vi a, vi b) { return _mm256_and_si256(a, b); }
INLINE vi vi_or(vi a, vi b) { return _mm256_or_si256(a, b); }
INLINE vi vi_xor(vi a, vi b) { return _mm256_xor_si256(a, b); }
INLINE vi vi_left(vi a, int n) { return _mm256_slli_epi32(a, n); }
INLINE vi vi_right(vi a, int n) { return _mm256_srai_epi32(a, n); }

#ifdef __AVXVNNI__
#define FEATURES (QF_CPU_AVX2 | QF_CPU_AVX_VNNI)
#define U8S8_CYCLES 0.5
#define S16_CYCLES 0.5
#define F32_CYCLES 0.5
#define MR 6
#define PAIR_LIMITED 0
#define INT16_SUMS 0
INLINE vi vi_dot8(vi sum, vi a, vi b) { return _mm256_dpbusd_avx_epi32(sum, a, b); }
INLINE vi vi_dot16(vi sum, vi a, vi b) { return _mm256_dpwssd_avx_epi32(sum, a, b); }
#else
#define FEATURES QF_CPU_AVX2
#define U8S8_CYCLES 1.0
#define S16_CYCLES 0.7
#define F32_CYCLES 0.5
#define MR 5
#define PAIR_LIMITED 1
#define INT16_SUMS 1
#ifdef __clang__
#define ANYWHERE "x" /* Offered memory, Clang always takes it, by way of the stack. */
#else
#define ANYWHERE "xm"
#endif
/* Left to itself, GCC computes all of a tile's products before it adds any, and spills them. */
INLINE vi vi_dot16(vi sum, vi a, vi b) {
  vi product;
  __asm__ volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
                   : "+x"(sum), "=x"(product)
                   : "x"(a), ANYWHERE(b));
  return sum;
}
INLINE vi vi_dot8(vi sum, vi a, vi b) {
  vi product;
  __asm__ volatile("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
                   : "+x"(sum), "=&x"(product)
                   : "x"(a), "x"(b), "x"(_mm256_set1_epi16(1)));
  return sum;
}
/* For int16 accumulation: each pair of codes times its weights as an int16, and two int16 into a
 * lane. */
INLINE vi vs_products(vi a, vi b) {
  vi products;
  __asm__ volatile("vpmaddubsw %2, %1, %0" : "=x"(products) : "x"(a), "x"(b));
  return products;
}
INLINE vi vs_products_at(vi a, const void *b) { return _mm256_maddubs_epi16(a, vi_load(b)); }
INLINE vi vs_add_products_at(vi sum, vi a, const void *b) {
  vi products;
  __asm__ volatile("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
                   : "+x"(sum), "=x"(products)
                   : "x"(a), "m"(*(const __m256i_u *)b));
  return sum;
}
INLINE void vs_add_products(vi sums[VECTORS], vi a, const vi b[VECTORS]) {
  vi products;
  __asm__ volatile("vpmaddubsw %4, %2, %3\n\tvpmaddubsw %5, %2, %2\n\t"
                   "vpaddw %3, %0, %0\n\tvpaddw %2, %1, %1"
                   : "+x"(sums[0]), "+x"(sums[1]), "+x"(a), "=&x"(products)
                   : "x"(b[0]), "x"(b[1]));
}
INLINE vi vs_pair_sums(vi halves) { return _mm256_madd_epi16(halves, _mm256_set1_epi16(1)); }
INLINE vi vs_widened(vi halves, const void *sum) {
  __asm__ volatile("vpmaddwd %1, %0, %0\n\tvpaddd %2, %0, %0"
                   : "+x"(halves)
                   : ANYWHERE(_mm256_set1_epi16(1)), "m"(*(const __m256i_u *)sum));
  return halves;
}
/* The same in two parts, each of which stays where it is written. */
INLINE vi vi_join_halves(vi halves) {
  static const vi ones = {0x1000100010001, 0x1000100010001, 0x1000100010001, 0x1000100010001};
  __asm__ volatile("vpmaddwd %1, %0, %0" : "+x"(halves) : "m"(ones));
  return halves;
}
INLINE vi vi_add_here(vi sum, vi joined) {
  __asm__ volatile("vpaddd %1, %0, %0" : "+x"(sum) : "x"(joined));
  return sum;
}
#endif

INLINE void vi_store_codes(void *p, const vi a[VECTORS], int32_t zero_point) {
  const vi halves =
      _mm256_adds_epi16(_mm256_packs_epi32(a[0], a[1]), _mm256_set1_epi16((int16_t)zero_point));
  const __m128i bytes =
      _mm_packus_epi16(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
  _mm_storeu_si128(p, _mm_shuffle_epi32(bytes, 0xD8));
}

/* vi_store_codes for two panels at once, which fills the vectors. For requantize.h. */
#define STORES_TWO_ROWS
INLINE void vi_store_two_rows(void *p, void *q, vi a[2][VECTORS], int32_t zero_point) {
  vi halves[2];
  for (int r = 0; r < 2; r++) {
    halves[r] = _mm256_packs_epi32(a[r][0], a[r][1]);
    if (zero_point)
      halves[r] = _mm256_adds_epi16(halves[r], _mm256_set1_epi16((int16_t)zero_point));
  }
  const vi bytes = _mm256_packus_epi16(halves[0], halves[1]);
  const __m128i low = _mm256_castsi256_si128(bytes), high = _mm256_extracti128_si256(bytes, 1);
  _mm_storeu_si128(p, _mm_unpacklo_epi32(low, high));
  _mm_storeu_si128(q, _mm_unpackhi_epi32(low, high));
}

#ifdef __AVXVNNI__
/* For spread.h: two panels of codes side by side, and four as the bytes of each lane. */
#define ZIPS_CODES
typedef vi zipped_codes;
INLINE zipped_codes vi_zip_codes(const void *first, const void *second) {
  const vi pairs =
      _mm256_or_si256(_mm256_cvtepu8_epi16(_mm_loadu_si128(first)),
                      _mm256_slli_epi16(_mm256_cvtepu8_epi16(_mm_loadu_si128(second)), 8));
  return _mm256_permute4x64_epi64(pairs, 0xD8);
}
INLINE void vi_store_quads(char *to, zipped_codes first, zipped_codes last) {
  vi_store(to, _mm256_unpacklo_epi16(first, last));
  vi_store(to + sizeof(vi), _mm256_unpackhi_epi16(first, last));
}
#endif

/* A quicker way to a panel of lanes that each hold two codes as int16, for spread.h. */
#define PAIRS_CODES
INLINE void vi_pair_codes(char *to, const void *first, const void *second) {
  /* Loads fill both halves of a vector at no cost, while a shuffle across them is slow. */
  const vi a = _mm256_broadcastsi128_si256(_mm_loadu_si128(first));
  const vi b = _mm256_broadcastsi128_si256(_mm_loadu_si128(second));
  const vi order = _mm256_setr_epi8(0, -1, 1, -1, 2, -1, 3, -1, 4, -1, 5, -1, 6, -1, 7, -1, 8, -1,
                                    9, -1, 10, -1, 11, -1, 12, -1, 13, -1, 14, -1, 15, -1);
  vi_store(to, _mm256_shuffle_epi8(_mm256_unpacklo_epi8(a, b), order));
  vi_store(to + sizeof(vi), _mm256_shuffle_epi8(_mm256_unpackhi_epi8(a, b), order));
}

/* For 4-bit weights: see gemm_nibbles.h. */
#define QUADS
INLINE vi vi_pick_quads(const void *table, const uint8_t *selectors) {
  const __m128i *quads = table;
  return _mm256_loadu2_m128i(quads + selectors[1], quads + selectors[0]);
}
INLINE vi vi_splat_quad(const void *p) { return _mm256_broadcastsi128_si256(_mm_loadu_si128(p)); }
INLINE vi vi_look_up(vi tables, vi positions) { return _mm256_shuffle_epi8(tables, positions); }
INLINE void vi_transpose_quads(vi a[4]) {
  const vi low[2] = {_mm256_unpacklo_epi32(a[0], a[1]), _mm256_unpacklo_epi32(a[2], a[3])};
  const vi high[2] = {_mm256_unpackhi_epi32(a[0], a[1]), _mm256_unpackhi_epi32(a[2], a[3])};
  a[0] = _mm256_unpacklo_epi64(low[0], low[1]);
  a[1] = _mm256_unpackhi_epi64(low[0], low[1]);
  a[2] = _mm256_unpacklo_epi64(high[0], high[1]);
  a[3] = _mm256_unpackhi_epi64(high[0], high[1]);
}

/* A vector as twice as many int16, which wrap. */
INLINE vi vs_load_u8(const void *p) { return _mm256_cvtepu8_epi16(_mm_loadu_si128(p)); }
INLINE vi vs_add(vi a, vi b) { return _mm256_add_epi16(a, b); }
INLINE vi vs_sub(vi a, vi b) { return _mm256_sub_epi16(a, b); }
INLINE vi vs_left(vi a, int n) { return _mm256_slli_epi16(a, n); }

#ifndef __AVXVNNI__
/* For gemm_paired.h: vi_dot16 of two sums, the odd lanes moved onto the even, and a total. */
#define PAIRED_CYCLES 0.64
INLINE vi vi_dot_sums(vi sum, vi a, vi b, vi c, vi d) {
  vi first, second;
  __asm__ volatile("vpaddw %4, %3, %1\n\tvpaddw %6, %5, %2\n\tvpmaddwd %2, %1, %1\n\t"
                   "vpaddd %1, %0, %0"
                   : "+x"(sum), "=&x"(first), "=x"(second)
                   : "x"(a), "x"(b), "x"(c), "x"(d));
  return sum;
}
INLINE vi vi_odd_lanes(vi a) { return _mm256_srli_epi64(a, 32); }
INLINE int32_t vi_total(vi a) {
  __m128i sums = _mm_add_epi32(_mm256_castsi256_si128(a), _mm256_extracti128_si256(a, 1));
  sums = _mm_add_epi32(sums, _mm_shuffle_epi32(sums, 0x4E));
  return _mm_cvtsi128_si32(_mm_add_epi32(sums, _mm_shuffle_epi32(sums, 0xB1)));
}
#endif

INLINE vi vf_bits(vf a) { return _mm256_castps_si256(a); }
INLINE vf vf_from_bits(vi a) { return _mm256_castsi256_ps(a); }
INLINE vf vf_set(float a) { return _mm256_set1_ps(a); }
INLINE vf vf_from_int(vi a) { return _mm256_cvtepi32_ps(a); }
INLINE vf vf_add(vf a, vf b) { return _mm256_add_ps(a, b); }
INLINE vf vf_sub(vf a, vf b) { return _mm256_sub_ps(a, b); }
INLINE vf vf_mul(vf a, vf b) { return _mm256_mul_ps(a, b); }
INLINE vf vf_div(vf a, vf b) { return _mm256_div_ps(a, b); }
INLINE vf vf_min(vf a, vf b) { return _mm256_min_ps(a, b); }
INLINE vf vf_max(vf a, vf b) { return _mm256_max_ps(a, b); }
INLINE vmask vf_less(vf a, vf b) { return _mm256_cmp_ps(a, b, _CMP_LT_OQ); }
INLINE vf vf_select(vmask mask, vf a, vf b) { return _mm256_blendv_ps(b, a, mask); }
INLINE vi vf_round(vf a) { return _mm256_cvtps_epi32(a); }
INLINE vf vf_fma(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
#ifdef __FMA__
/* vf_fma for a tile's sums. GCC would move them from register to register, and spill one. */
#define SUMS_IN_PLACE
INLINE vf vf_add_product(vf sum, vf a, vf b) {
  __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
}
#endif
INLINE vf vf_sqrt(vf a) { return _mm256_sqrt_ps(a); }
INLINE vf vf_load_halves(const void *p) { return _mm256_cvtph_ps(_mm_loadu_si128(p)); }
INLINE void vf_store_halves(void *p, vf a) {
  _mm_storeu_si128(p, _mm256_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT));
}

INLINE void vf_transpose(vf square[LANES]) {
  vf pairs[8], quads[8];
  for (int i = 0; i < 8; i += 2) {
    pairs[i] = _mm256_unpacklo_ps(square[i], square[i + 1]);
    pairs[i + 1] = _mm256_unpackhi_ps(square[i], square[i + 1]);
  }
  for (int i = 0; i < 8; i += 2) {
    const int from = i / 4 * 4 + i / 2 % 2;
    quads[i] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0x44);
    quads[i + 1] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0xEE);
  }
  for (int i = 0; i < 4; i++) {
    square[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
    square[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
  }
}
