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
EACH_LANE(from_float16, m256i, m512, f32, _cvtsh_ss(a.u16[i]))
EACH_LANE(to_float16, m512, m256i, u16, _cvtss_sh(a.f32[i], 0))
EACH_LANE(shift_right, m512i, m512i, i32, a.i32[i] >> n)
#undef _mm512_cvtepi32_ps
#undef _mm512_cvtps_epi32
#undef _mm512_cvtepu8_epi16
#undef _mm512_cvtepu8_epi32
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi32_epi16
#undef _mm512_srai_epi32
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#define _mm512_cvtepi32_ps(a) to_floats(a, 0)
#define _mm512_cvtps_epi32(a) to_integers(a, 0)
#define _mm512_cvtepu8_epi16(a) to_halves(a, 0)
#define _mm512_cvtepu8_epi32(a) to_words(a, 0)
#define _mm512_cvtepu16_epi32(a) halves_to_words(a, 0)
#define _mm512_cvtepi32_epi16(a) words_to_halves(a, 0)
#define _mm512_srai_epi32 shift_right
#define _mm512_cvtph_ps(a) from_float16(a, 0)
#define _mm512_cvtps_ph to_float16

/* Elements of `size` bytes whose bit is clear are not touched. */
static inline void move_masked(void *to, const void *from, uint64_t mask, int size, int bytes) {
  for (int i = 0; i < bytes; i++)
    if (mask >> i / size & 1) ((char *)to)[i] = ((const char *)from)[i];
}
#define LOAD_MASKED(type, size, mask, from)                \
  ({                                                       \
    simde__##type loaded = {0};                            \
    move_masked(&loaded, from, mask, size, sizeof loaded); \
    loaded;                                                \
  })
#define STORE_MASKED(size, to, mask, x)                  \
  ({                                                     \
    const __auto_type stored = x;                        \
    move_masked(to, &stored, mask, size, sizeof stored); \
  })
#undef _mm_maskz_loadu_epi8
#undef _mm256_maskz_loadu_epi16
#undef _mm512_maskz_loadu_epi8
#undef _mm512_maskz_loadu_epi32
#undef _mm256_mask_storeu_epi8
#undef _mm512_mask_storeu_epi16
#undef _mm512_mask_storeu_epi32
#define _mm_maskz_loadu_epi8(...) LOAD_MASKED(m128i, 1, __VA_ARGS__)
#define _mm256_maskz_loadu_epi16(...) LOAD_MASKED(m256i, 2, __VA_ARGS__)
#define _mm512_maskz_loadu_epi8(...) LOAD_MASKED(m512i, 1, __VA_ARGS__)
#define _mm512_maskz_loadu_epi32(...) LOAD_MASKED(m512i, 4, __VA_ARGS__)
#define _mm256_mask_storeu_epi8(...) STORE_MASKED(1, __VA_ARGS__)
#define _mm512_mask_storeu_epi16(...) STORE_MASKED(2, __VA_ARGS__)
#define _mm512_mask_storeu_epi32(...) STORE_MASKED(4, __VA_ARGS__)
#endif
