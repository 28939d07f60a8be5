/* Every kernel, compiled once for each instruction set: QF_ISA names it, QF_VECTORS its header. */
#include QF_VECTORS

#include "../kernels/attention.h"
#include "../kernels/copy.h"
#include "../kernels/depthwise.h"
#include "../kernels/embedding.h"
#include "../kernels/exact.h"
#include "../kernels/gemm.h"
#include "../kernels/map.h"
#include "../kernels/pack.h"
#include "../kernels/pool.h"
#include "../kernels/resize.h"
#include "../kernels/rows.h"
#include "../kernels/scan.h"
#include "../kernels/winograd.h"
#include "isa.h"

#define ENTRY(name) qf_run_##name,
#define TABLE(name)                                                                       \
  const qf_isa qf_isa_##name = {#name,       LANES,        PANEL, TILE_ROWS, TILE_PANELS, \
                                CODE_OFFSET, PAIR_LIMITED, RUNS,  WINOGRAD,  {QF_KERNELS(ENTRY)}}
#define EXPANDED_TABLE(name) TABLE(name)

EXPANDED_TABLE(QF_ISA);
