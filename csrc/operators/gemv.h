/* `gemm` for so few rows that its time is that of reading the weights. A core reads memory fastest
 * as one stream that is fetched a little ahead, so each thread takes its panels one after the
 * other. The grid's columns are panels. Scratch: a panel of sums for each row. */
#ifndef QF_GEMV_H
#define QF_GEMV_H

#include "../microkernels/epilogue.h"
#include "../microkernels/gemm_nibbles.h"
#include "../microkernels/table.h"
#include "tasks.h"

/* What a core has on its way from memory at any time. */
#define STREAM_AHEAD_BYTES 2048
/* Fewer weights than this tend to be in the core's own cache. */
#define STREAMED_BYTES (128 * 1024)
#define STREAM_TASK_BYTES (16 * 1024)

INLINE void fetch_ahead(const char *from, qf_int bytes) {
  for (qf_int i = 0; i < bytes; i += 64) PREFETCH((uintptr_t)from + STREAM_AHEAD_BYTES + i);
}

/* The bytes of one packed panel of weights. */
INLINE qf_int packed_panel_bytes(const qf_gemm *p) {
  if (has_nibbles(&p->nibbles)) return PANEL * blocks_in_row(&p->nibbles) * BLOCK_BYTES;
  return p->k * PANEL_BYTES;
}

INLINE int is_gemv(const qf_gemm *p) {
  const qf_int type = p->epilogue.gemm_type;
  const int plain = type == QF_U8S8 || type == QF_U8S8_INT16 || type == QF_F32;
  /* `gemm` would have to expand 4-bit weights, however few they are. */
  const int pays = has_nibbles(&p->nibbles)
                       ? NIBBLE_MR > 0
                       : p->columns * packed_panel_bytes(p) >= STREAMED_BYTES * PANEL;
  return LANES > 1 && plain && p->rows <= MR && p->groups == 1 && !p->group_rows && !p->live &&
         !p->im2col_bytes && pays;
}

INLINE qf_work prepare_gemv(qf_gemm *p, qf_team team) {
  const qf_int panels = ceil_div(p->columns, PANEL), bytes = panels * packed_panel_bytes(p);
  const qf_int tasks = min(bytes / STREAM_TASK_BYTES, team.threads * TASKS_PER_THREAD);
  p->grid = (qf_grid){
      .rows = 1, .columns = panels, .row_block = 1, .column_block = block_size(panels, tasks, 1)};
  return (qf_work){.tasks = blocks_in(&p->grid),
                   .scratch_bytes = p->rows * PANEL_BYTES,
                   .stream = p->weights,
                   .stream_bytes = bytes};
}

/* With an `order`, the panel's steps belong to those steps of K. */
INLINE void stream_panel(const qf_gemm *p, int type, int rows, const char *weights,
                         const uint16_t *order, const vi start[VECTORS], char *to) {
  const char *const x = (const char *)p->x.data;
  const qf_int k = p->k, pitch = p->x.pitch * (type == QF_F32 ? 4 : 1);
  vi sums[MR][VECTORS];
  UNROLLED (r, rows)
    EACH_VECTOR (v) sums[r][v] = start[v];
  for (qf_int step = 0; step < k; step++, weights += PANEL_BYTES) {
    const char *const a = x + 4 * (order ? order[step] : step);
    vi b[VECTORS];
    fetch_ahead(weights, PANEL_BYTES);
    EACH_VECTOR (v) b[v] = vi_load(weights + v * VECTOR_BYTES);
    UNROLLED (r, rows) {
      const vi word = type == QF_U8S8 ? vi_splat_codes(a + r * pitch) : vi_splat(a + r * pitch);
      EACH_VECTOR (v) sums[r][v] = multiply_add(type, sums[r][v], word, b[v]);
    }
  }
  UNROLLED (r, rows)
    EACH_VECTOR (v) vi_store(to + r * PANEL_BYTES + v * VECTOR_BYTES, sums[r][v]);
}

/* Leaves each row's sums with the panel `index` at `to`. */
OUTLINED void panel_sums(const qf_gemm *p, qf_int index, const vi start[VECTORS], char *to) {
  const char *const weights = (const char *)p->weights + index * packed_panel_bytes(p);
  UNROLLED (r, MR) {
    if (r + 1 != p->rows) continue;
    if (p->epilogue.gemm_type == QF_F32) {
      stream_panel(p, QF_F32, r + 1, weights, 0, start, to);
    } else if (INT16_SUMS && p->order) {
      const uint16_t *const order = (const uint16_t *)p->order + index * (QF_INT16_STEPS + p->k);
      for (qf_int i = 0; i < QF_INT16_STEPS + p->k; i += 32)
        PREFETCH((uintptr_t)order + 2 * (QF_INT16_STEPS + p->k + i));
      stream_panel(p, QF_U8S8, r + 1, weights, order + QF_INT16_STEPS, start, to);
    } else {
      stream_panel(p, QF_U8S8, r + 1, weights, 0, start, to);
    }
  }
}

OUTLINED int run_gemv(const qf_gemm *p, qf_task task) {
  const qf_epilogue *e = &p->epilogue;
  const qf_int first = task.index * p->grid.column_block;
  if (has_nibbles(&p->nibbles) && task.previous < 0) fetch_codebooks(&p->nibbles);
  for (qf_int index = first; index < min(first + p->grid.column_block, p->grid.columns); index++) {
    const patch at = {.sums = task.scratch,
                      .channels = channels_of(e, index),
                      .rows = p->rows,
                      .lines = 1,
                      .column = index * PANEL,
                      .width = min(PANEL, p->columns - index * PANEL)};
    for (qf_int i = 0; i < 2 * CHANNEL_PANELS * PANEL_BYTES; i += 64)
      PREFETCH((uintptr_t)at.channels + i);
    vi start[VECTORS];
    EACH_VECTOR (v) start[v] = vi_set(0);
    if (e->code_bias) starting_sums(e, at.channels, start);
    if (has_nibbles(&p->nibbles))
      multiply_nibbles(&p->nibbles, at.column, &p->x, p->rows, start, at.sums);
    else
      panel_sums(p, index, start, at.sums);
    finish(e, &at);
  }
  return QF_OK;
}

#endif
