/* Asks the CPU what it can run. This file itself is compiled for the baseline, and the build
 * defines QF_HAS_<name> for each instruction set that it has compiled. */
#include "isa.h"

/* The built-in also asks whether the operating system saves the registers. */
#define AVX2 (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))

#ifdef QF_HAS_avxvnni
#include <cpuid.h>
/* Not every compiler's built-in knows this one. */
static int has_avx_vnni(void) {
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;
}
#endif

#if defined(QF_HAS_neondot) && defined(__linux__)
#include <sys/auxv.h>
static int has_dot_product(void) { return getauxval(AT_HWCAP) >> 20 & 1; /* HWCAP_ASIMDDP */ }
#elif defined(__APPLE__)
#define has_dot_product() 1 /* Every Mac with an Arm processor has. */
#else
#define has_dot_product() 0
#endif

#define OFFER(name, supported)                     \
  do {                                             \
    extern const qf_isa qf_isa_##name;             \
    if (supported) isas[count++] = &qf_isa_##name; \
  } while (0)

int qf_supported_isas(const qf_isa *isas[QF_MAX_ISAS]) {
  int count = 0;
#ifdef QF_HAS_avx512vnni
  OFFER(avx512vnni, AVX2 && __builtin_cpu_supports("avx512bw") &&
                        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni"));
#endif
#ifdef QF_HAS_avxvnni
  OFFER(avxvnni, AVX2 && has_avx_vnni());
#endif
#ifdef QF_HAS_avx2
  OFFER(avx2, AVX2);
#endif
#ifdef QF_HAS_neondot
  OFFER(neondot, has_dot_product());
#endif
#ifdef QF_HAS_neon
  OFFER(neon, 1);
#endif
  OFFER(portable, 1);
  return count;
}
