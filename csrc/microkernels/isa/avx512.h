/* The vector layer on AVX-512 with VNNI. portable.h says what each operation means. */
#include <immintrin.h>
#include <stdint.h>
#include <string.h>

#define LANES 16
#define VECTORS 2
#define MR 6
#define TILE_PANELS 2 /* With one, loads hold the multiplications up. */
#define CODE_OFFSET 0
#define PAIR_LIMITED 0
#define INT16_SUMS 0
#define WINOGRAD 1
#define FEATURES (QF_CPU_AVX2 | QF_CPU_AVX512_VNNI)
#define U8S8_CYCLES 0.5
#define S16_CYCLES 0.5
#define F32_CYCLES 0.5
#define INLINE static inline __attribute__((always_inline))

typedef __m512i vi;
typedef __m512 vf;
typedef __mmask16 vmask;

INLINE vi vi_load(const void *p) { return _mm512_loadu_si512(p); }
INLINE void vi_store(void *p, vi a) { _mm512_storeu_si512(p, a); }
INLINE vi vi_load_u8(const void *p) { return _mm512_cvtepu8_epi32(_mm_loadu_si128(p)); }
INLINE vi vi_load_u16(const void *p) { return _mm512_cvtepu16_epi32(_mm256_loadu_si256(p)); }
INLINE void vi_store_u16(void *p, vi a) { _mm256_storeu_si256(p, _mm512_cvtepi32_epi16(a)); }
INLINE vi vi_set(int32_t a) { return _mm512_set1_epi32(a); }
INLINE vi vi_splat(const void *p) {
  int32_t word;
  memcpy(&word, p, 4);
  return vi_set(word);
}
INLINE vi vi_splat_codes(const void *p) { return vi_splat(p); }
INLINE vi vi_add(vi a, vi b) { return _mm512_add_epi32(a, b); }
INLINE vi vi_sub(vi a, vi b) { return _mm512_sub_epi32(a, b); }
INLINE vi vi_mul(vi a, vi b) { return _mm512_mullo_epi32(a, b); }
INLINE vi vi_and(vi a, vi b) { return _mm512_and_si512(a, b); }
INLINE vi vi_or(vi a, vi b) { return _mm512_or_si512(a, b); }
INLINE vi vi_xor(vi a, vi b) { return _mm512_xor_si512(a, b); }
INLINE vi vi_left(vi a, int n) { return _mm512_slli_epi32(a, n); }
INLINE vi vi_right(vi a, int n) { return _mm512_srai_epi32(a, n); }
INLINE vi vi_dot8(vi sum, vi a, vi b) { return _mm512_dpbusd_epi32(sum, a, b); }
INLINE vi vi_dot16(vi sum, vi a, vi b) { return _mm512_dpwssd_epi32(sum, a, b); }

/* Masks make part of a panel as quick to read and write as all of it. */
#define MASKS

INLINE uint32_t first_columns(int64_t n) { return (uint32_t)((UINT64_C(1) << n) - 1); }

/* The vector `v` of a panel of elements of `size` bytes, of which only the first `n` exist. */
INLINE vi vi_load_lanes(const void *p, int64_t size, int64_t n, int v) {
  const __mmask16 mask = (__mmask16)(first_columns(n) >> LANES * v);
  const char *const from = (const char *)p + LANES * v * size;
  if (size == 1) return _mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8(mask, from));
  if (size == 2) return _mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(mask, from));
  return _mm512_maskz_loadu_epi32(mask, from);
}
INLINE void vi_store_lanes(void *p, int64_t n, int v, vi a) {
  _mm512_mask_storeu_epi32((int32_t *)p + LANES * v, (__mmask16)(first_columns(n) >> LANES * v), a);
}

INLINE __m256i packed_codes(const vi a[VECTORS], int32_t zero_point) {
  const vi halves =
      _mm512_adds_epi16(_mm512_packs_epi32(a[0], a[1]), _mm512_set1_epi16((int16_t)zero_point));
  const vi order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 0, 0, 0, 0, 0, 0, 0, 0);
  const vi bytes = _mm512_permutexvar_epi32(order, _mm512_packus_epi16(halves, halves));
  return _mm512_castsi512_si256(bytes);
}
INLINE void vi_store_codes(void *p, const vi a[VECTORS], int32_t zero_point) {
  _mm256_storeu_si256(p, packed_codes(a, zero_point));
}
/* The first `n` columns of a panel, as vi_store_codes and vi_store_u16 write them. */
INLINE void vi_store_part(void *p, int64_t n, const vi a[VECTORS], int32_t zero_point) {
  _mm256_mask_storeu_epi8(p, first_columns(n), packed_codes(a, zero_point));
}
INLINE void vi_store_part16(void *p, int64_t n, const vi a[VECTORS]) {
  const vi order = _mm512_setr_epi32(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
  const vi halves = _mm512_permutexvar_epi32(order, _mm512_packus_epi32(a[0], a[1]));
  _mm512_mask_storeu_epi16(p, first_columns(n), halves);
}

/* The first `n` bytes, then zeros. */
INLINE vi vi_load_part(const void *p, int64_t n) {
  return _mm512_maskz_loadu_epi8(n >= 64 ? UINT64_MAX : (UINT64_C(1) << n) - 1, p);
}

/* vi_store_codes for the first `n` columns of two panels at once, which fills the vectors. */
INLINE void vi_store_two_parts(void *p, void *q, int64_t n, const vi a[VECTORS],
                               const vi b[VECTORS], int32_t zero_point) {
  const vi zero = _mm512_set1_epi16((int16_t)zero_point);
  const vi bytes = _mm512_packus_epi16(_mm512_adds_epi16(_mm512_packs_epi32(a[0], a[1]), zero),
                                       _mm512_adds_epi16(_mm512_packs_epi32(b[0], b[1]), zero));
  const vi order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
  const vi rows = _mm512_permutexvar_epi32(order, bytes);
  const uint32_t mask = first_columns(n);
  _mm256_mask_storeu_epi8(p, mask, _mm512_castsi512_si256(rows));
  _mm256_mask_storeu_epi8(q, mask, _mm512_extracti64x4_epi64(rows, 1));
}

/* For spread.h: two panels of codes side by side, and four as the bytes of each lane. */
#define ZIPS_CODES
typedef vi zipped_codes;
INLINE zipped_codes vi_zip_codes(const void *first, const void *second) {
  const vi a = _mm512_castsi256_si512(_mm256_loadu_si256(first));
  const vi b = _mm512_castsi256_si512(_mm256_loadu_si256(second));
  /* Each 16 bytes get four codes of both for the first vector, and then for the second. */
  const vi order = _mm512_setr_epi32(0, 16, 4, 20, 1, 17, 5, 21, 2, 18, 6, 22, 3, 19, 7, 23);
  const vi pairs = _mm512_set4_epi32(0x0F0B0E0A, 0x0D090C08, 0x07030602, 0x05010400);
  return _mm512_shuffle_epi8(_mm512_permutex2var_epi32(a, order, b), pairs);
}
INLINE void vi_store_quads(char *to, zipped_codes first, zipped_codes last) {
  vi_store(to, _mm512_unpacklo_epi16(first, last));
  vi_store(to + sizeof(vi), _mm512_unpackhi_epi16(first, last));
}

/* For 4-bit weights: see gemm_nibbles.h. */
#define QUADS
INLINE __m256i two_quads(const __m128i *table, const uint8_t *selectors) {
  return _mm256_loadu2_m128i(table + selectors[1], table + selectors[0]);
}
INLINE vi vi_pick_quads(const void *table, const uint8_t *selectors) {
  const vi low = _mm512_castsi256_si512(two_quads(table, selectors));
  return _mm512_inserti64x4(low, two_quads(table, selectors + 2), 1);
}
INLINE vi vi_splat_quad(const void *p) { return _mm512_broadcast_i32x4(_mm_loadu_si128(p)); }
INLINE vi vi_look_up(vi tables, vi positions) { return _mm512_shuffle_epi8(tables, positions); }
INLINE void vi_transpose_quads(vi a[4]) {
  const vi low[2] = {_mm512_unpacklo_epi32(a[0], a[1]), _mm512_unpacklo_epi32(a[2], a[3])};
  const vi high[2] = {_mm512_unpackhi_epi32(a[0], a[1]), _mm512_unpackhi_epi32(a[2], a[3])};
  a[0] = _mm512_unpacklo_epi64(low[0], low[1]);
  a[1] = _mm512_unpackhi_epi64(low[0], low[1]);
  a[2] = _mm512_unpacklo_epi64(high[0], high[1]);
  a[3] = _mm512_unpackhi_epi64(high[0], high[1]);
}

INLINE vi vs_load_u8(const void *p) { return _mm512_cvtepu8_epi16(_mm256_loadu_si256(p)); }
INLINE vi vs_add(vi a, vi b) { return _mm512_add_epi16(a, b); }
INLINE vi vs_sub(vi a, vi b) { return _mm512_sub_epi16(a, b); }
INLINE vi vs_left(vi a, int n) { return _mm512_slli_epi16(a, n); }

INLINE vi vf_bits(vf a) { return _mm512_castps_si512(a); }
INLINE vf vf_from_bits(vi a) { return _mm512_castsi512_ps(a); }
INLINE vf vf_set(float a) { return _mm512_set1_ps(a); }
INLINE vf vf_from_int(vi a) { return _mm512_cvtepi32_ps(a); }
INLINE vf vf_add(vf a, vf b) { return _mm512_add_ps(a, b); }
INLINE vf vf_sub(vf a, vf b) { return _mm512_sub_ps(a, b); }
INLINE vf vf_mul(vf a, vf b) { return _mm512_mul_ps(a, b); }
INLINE vf vf_div(vf a, vf b) { return _mm512_div_ps(a, b); }
INLINE vf vf_min(vf a, vf b) { return _mm512_min_ps(a, b); }
INLINE vf vf_max(vf a, vf b) { return _mm512_max_ps(a, b); }
INLINE vmask vf_less(vf a, vf b) { return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ); }
INLINE vf vf_select(vmask mask, vf a, vf b) { return _mm512_mask_blend_ps(mask, b, a); }
INLINE vi vf_round(vf a) { return _mm512_cvtps_epi32(a); }
INLINE vf vf_fma(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vf vf_sqrt(vf a) { return _mm512_sqrt_ps(a); }
INLINE vf vf_load_halves(const void *p) { return _mm512_cvtph_ps(_mm256_loadu_si256(p)); }
INLINE void vf_store_halves(void *p, vf a) {
  _mm256_storeu_si256(p, _mm512_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT));
}

/* Interleaving the two halves moves one bit of the row's number into the column's. */
INLINE void vf_transpose(vf square[LANES]) {
  const vi low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  const vi high = vi_add(low, vi_set(8));
  for (int bit = 0; bit < 4; bit++) {
    vf mixed[16];
    for (int i = 0; i < 8; i++) {
      mixed[2 * i] = _mm512_permutex2var_ps(square[i], low, square[i + 8]);
      mixed[2 * i + 1] = _mm512_permutex2var_ps(square[i], high, square[i + 8]);
    }
    for (int i = 0; i < 16; i++) square[i] = mixed[i];
  }
}
