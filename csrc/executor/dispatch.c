/* Asks the CPU what it can run. This file itself is compiled for the baseline. */
#include "isa.h"

#define OFFER(name, supported)                     \
  do {                                             \
    extern const qf_isa qf_isa_##name;             \
    if (supported) isas[count++] = &qf_isa_##name; \
  } while (0)

int qf_supported_isas(const qf_isa *isas[QF_MAX_ISAS]) {
  int count = 0;
#ifdef __x86_64__
  const int avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  OFFER(avx2, avx2);
#endif
  OFFER(portable, 1);
  return count;
}
