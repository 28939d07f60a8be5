/* The kernels of one instruction set, and what schedules must know of them. */
#ifndef QF_ISA_H
#define QF_ISA_H

#include "../arguments.h"

#define QF_KERNEL_NUMBER(name) QF_KERNEL_##name,
enum { QF_KERNELS(QF_KERNEL_NUMBER) QF_KERNEL_COUNT };

#define QF_ARGUMENTS_MEMBER(name) qf_##name name;
typedef union {
  QF_KERNELS(QF_ARGUMENTS_MEMBER)
} qf_stage_arguments;

typedef struct {
  const char *name;
  unsigned features;
  int lanes, panel, code_offset;
  const qf_packing *(*packing)(int gemm_type); /* Null for a microkernel that it lacks. */
  void (*extremes)(const float *values, qf_int count, float found[2]);
  qf_prepare *prepare[QF_KERNEL_COUNT];
  qf_kernel *run[QF_KERNEL_COUNT];
} qf_isa;

#define QF_MAX_ISAS 8

/* Lists those that this CPU can run, the default first, and returns their number. */
int qf_supported_isas(const qf_isa *isas[QF_MAX_ISAS]);

#endif
