/* Every kernel, compiled once for each instruction set: QF_ISA names it, QF_VECTORS its header. */
#include QF_VECTORS

#include "../microkernels/extremes.h"
#include "../operators/argsort.h"
#include "../operators/attention.h"
#include "../operators/cached_attention.h"
#include "../operators/chain.h"
#include "../operators/copy.h"
#include "../operators/depthwise.h"
#include "../operators/dft.h"
#include "../operators/elementary.h"
#include "../operators/embedding.h"
#include "../operators/embedding_bag.h"
#include "../operators/gemm.h"
#include "../operators/grid_sample.h"
#include "../operators/integer.h"
#include "../operators/integer_attention.h"
#include "../operators/live.h"
#include "../operators/map.h"
#include "../operators/nms.h"
#include "../operators/nonzero.h"
#include "../operators/pack.h"
#include "../operators/pool.h"
#include "../operators/positions.h"
#include "../operators/recurrent.h"
#include "../operators/resample.h"
#include "../operators/resize.h"
#include "../operators/roi_align.h"
#include "../operators/rows.h"
#include "../operators/scan.h"
#include "../operators/scatter.h"
#include "../operators/search.h"
#include "../operators/winograd.h"
#include "../platform/cpu.h"
#include "isa.h"

static const qf_packing *packing(int type) {
  return microkernels[type].run ? &microkernels[type].packing : 0;
}

#define PREPARER(name) qf_prepare_##name,
#define RUNNER(name) qf_run_##name,
#define TABLE(isa)                                                \
  const qf_isa qf_isa_##isa = {.name = #isa,                      \
                               .features = FEATURES,              \
                               .lanes = LANES,                    \
                               .panel = PANEL,                    \
                               .code_offset = CODE_OFFSET,        \
                               .packing = packing,                \
                               .extremes = extremes,              \
                               .prepare = {QF_KERNELS(PREPARER)}, \
                               .run = {QF_KERNELS(RUNNER)}}
#define EXPANDED_TABLE(isa) TABLE(isa)

EXPANDED_TABLE(QF_ISA);
