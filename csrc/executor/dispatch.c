/* Chooses among the instruction sets that the build compiled, which it lists in isas.inc. */
#include "../platform/cpu.h"
#include "isa.h"

int qf_supported_isas(const qf_isa *isas[QF_MAX_ISAS]) {
  const unsigned features = qf_cpu_features();
  int count = 0;
#define OFFER(name)                  \
  extern const qf_isa qf_isa_##name; \
  if (!(qf_isa_##name.features & ~features)) isas[count++] = &qf_isa_##name;
#include "isas.inc"
  return count;
}
