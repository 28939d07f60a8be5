/* The kernels of one instruction set, and what plans must know of them. */
#ifndef QF_ISA_H
#define QF_ISA_H

#include "../kernels/steps.h"

#define QF_KERNEL_NUMBER(name) QF_KERNEL_##name,
enum { QF_KERNELS(QF_KERNEL_NUMBER) QF_KERNEL_COUNT };

typedef struct {
  const char *name;
  int lanes, panel, tile_rows, tile_panels, code_offset, pair_limited, runs, winograd;
  qf_kernel *kernels[QF_KERNEL_COUNT];
} qf_isa;

#define QF_MAX_ISAS 8

/* Lists those that this CPU can run, the fastest first, and returns their number. */
int qf_supported_isas(const qf_isa *isas[QF_MAX_ISAS]);

#endif
