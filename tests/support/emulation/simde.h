/* Comes before each source of a build on SIMDe, which computes the VNNI and AVX-512 intrinsics with
 * AVX2. tiles.h adds AMX. The CPU then seems to have every feature. */
#include <cpuid.h>
#define SAVED_REGISTERS(low, high) (low = high = ~0u)
#define EMULATED_TILES
#define __get_cpuid_count(leaf, part, a, b, c, d) (*(a) = *(b) = *(c) = *(d) = ~0u)

#ifdef QF_ISA
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#include "tiles.h"

#define __AVXVNNI__ 1
#undef _mm256_dpbusd_avx_epi32
#undef _mm256_dpwssd_avx_epi32
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm256_dpwssd_avx_epi32 simde_mm256_dpwssd_epi32

/* Those that SIMDe 0.7 lacks. */
#define EACH_LANE(name, from, to, lanes, value)                                         \
  static inline simde__##to name(simde__##from x, int n) {                              \
    const simde__##from##_private a = simde__##from##_to_private(x);                    \
    simde__##to##_private r;                                                            \
    for (size_t i = 0; i < sizeof r.lanes / sizeof r.lanes[0]; i++) r.lanes[i] = value; \
    return (void)n, simde__##to##_from_private(r);                                      \
  }
EACH_LANE(to_floats, m512i, m512, f32, (float)a.i32[i])
EACH_LANE(to_integers, m512, m512i, i32, _mm_cvtss_si32(_mm_set_ss(a.f32[i])))
EACH_LANE(to_halves, m256i, m512i, i16, a.u8[i])
EACH_LANE(to_words, m128i, m512i, i32, a.u8[i])
EACH_LANE(halves_to_words, m256i, m512i, i32, a.u16[i])
EACH_LANE(words_to_halves, m512i, m256i, u16, (uint16_t)a.u32[i])
EACH_LANE(shift_right, m512i, m512i, i32, a.i32[i] >> n)
#undef _mm512_cvtepi32_ps
#undef _mm512_cvtps_epi32
#undef _mm512_cvtepu8_epi16
#undef _mm512_cvtepu8_epi32
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi32_epi16
#undef _mm512_srai_epi32
#define _mm512_cvtepi32_ps(a) to_floats(a, 0)
#define _mm512_cvtps_epi32(a) to_integers(a, 0)
#define _mm512_cvtepu8_epi16(a) to_halves(a, 0)
#define _mm512_cvtepu8_epi32(a) to_words(a, 0)
#define _mm512_cvtepu16_epi32(a) halves_to_words(a, 0)
#define _mm512_cvtepi32_epi16(a) words_to_halves(a, 0)
#define _mm512_srai_epi32 shift_right

static inline simde__m512i load_masked(uint64_t mask, const void *from) {
  simde__m512i_private r;
  for (int i = 0; i < 64; i++) r.i8[i] = mask >> i & 1 ? ((const int8_t *)from)[i] : 0;
  return simde__m512i_from_private(r);
}
static inline void store_masked(void *to, uint32_t mask, simde__m256i x) {
  const simde__m256i_private a = simde__m256i_to_private(x);
  for (int i = 0; i < 32; i++)
    if (mask >> i & 1) ((int8_t *)to)[i] = a.i8[i];
}
#undef _mm512_maskz_loadu_epi8
#undef _mm256_mask_storeu_epi8
#define _mm512_maskz_loadu_epi8 load_masked
#define _mm256_mask_storeu_epi8 store_masked
#endif
