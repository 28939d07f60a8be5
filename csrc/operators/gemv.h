/* `gemm` for so few rows that its time is that of reading the weights. A core reads memory fastest
 * as several long streams at once. So the panels are laid out in a grid, whose rows are the
 * streams, and a task goes along some of its columns. Scratch: a panel of sums for each row and
 * stream. */
#ifndef QF_GEMV_H
#define QF_GEMV_H

#include "../microkernels/epilogue.h"
#include "../microkernels/gemm_nibbles.h"
#include "../microkernels/table.h"
#include "tasks.h"

/* For one row. */
#define STREAMS 3
/* What a core has on its way from memory at any time. */
#define STREAM_AHEAD_BYTES 1536
/* Fewer weights than this tend to be in the core's own cache. */
#define STREAMED_BYTES (64 * 1024)
#define STREAM_TASK_BYTES (16 * 1024)
/* An overlay's live rows are taken one by one. One token has a row for each of its experts. */
#define OVERLAY_ROWS 10

/* The bytes of one packed panel of weights. */
INLINE qf_int packed_panel_bytes(const qf_gemm *p) {
  if (has_nibbles(&p->nibbles)) return PANEL * blocks_in_row(&p->nibbles) * BLOCK_BYTES;
  return p->k * PANEL_BYTES;
}

INLINE int is_gemv(const qf_gemm *p) {
  const qf_int type = p->epilogue.gemm_type;
  const int plain =
      type == QF_U8S8 || type == QF_U8S8_INT16 || type == QF_U8S8_MATRIX || type == QF_F32;
  /* `gemm` would have to expand 4-bit weights, however few they are. */
  const int pays = has_nibbles(&p->nibbles)
                       ? NIBBLE_MR > 0
                       : p->columns * packed_panel_bytes(p) >= STREAMED_BYTES * PANEL;
  return LANES > 1 && plain && p->rows <= (p->overlay ? OVERLAY_ROWS : MR) && p->groups == 1 &&
         !p->group_rows && !p->im2col_bytes && pays;
}

INLINE qf_int rows_at_once(const qf_gemm *p) { return p->overlay ? 1 : p->rows; }

/* More rows leave registers for fewer streams. */
INLINE int streams_for(qf_int rows) { return rows == 1 ? STREAMS : rows <= 3 ? 2 : 1; }

INLINE qf_int stream_count(const qf_gemm *p) {
  if (has_nibbles(&p->nibbles)) return rows_at_once(p) == 1 ? NIBBLE_STREAMS : 1;
  return p->epilogue.gemm_type == QF_U8S8_MATRIX ? 1 : streams_for(rows_at_once(p));
}

INLINE qf_work prepare_gemv(qf_gemm *p, qf_team team) {
  const qf_int panels = ceil_div(p->columns, PANEL), bytes = packed_panel_bytes(p);
  const qf_int streams = stream_count(p), length = ceil_div(panels, streams);
  const qf_int tasks = min(panels * bytes / STREAM_TASK_BYTES, team.threads * TASKS_PER_THREAD);
  p->grid = (qf_grid){.rows = streams,
                      .columns = length,
                      .row_block = streams,
                      .column_block = block_size(length, tasks, 1)};
  return (qf_work){.tasks = blocks_in(&p->grid),
                   .scratch_bytes = streams * rows_at_once(p) * PANEL_BYTES,
                   .streams = {p->weights, p->overlay ? 0 : streams, length * bytes}};
}

INLINE void first_sums(const qf_epilogue *e, qf_int index, vi start[VECTORS]) {
  EACH_VECTOR (v) start[v] = vi_set(0);
  if (e->code_bias) starting_sums(e, channels_of(e, index), start);
}

/* A stream that has ended repeats the last panel. */
INLINE qf_int panel_in_stream(const qf_gemm *p, qf_int stream, qf_int column) {
  return min(stream * p->grid.columns + column, (p->columns - 1) / PANEL);
}

/* If they are `ordered`, a panel's steps belong to the steps of K that its order gives. */
INLINE void stream_panels(const qf_gemm *p, int type, int ordered, int streams, int rows,
                          const char *x, qf_int column, char *to) {
  const char *weights[STREAMS];
  const uint16_t *orders[STREAMS];
  const qf_int k = p->k, pitch = p->x.pitch * (type == QF_F32 ? 4 : 1);
  vi sums[STREAMS][MR][VECTORS];
  UNROLLED (s, streams) {
    const qf_int index = panel_in_stream(p, s, column);
    weights[s] = (const char *)p->weights + index * k * PANEL_BYTES;
    orders[s] = ordered ? (const uint16_t *)p->order + index * (QF_INT16_STEPS + k) : 0;
    if (ordered) fetch_bytes((uintptr_t)(orders[s] + QF_INT16_STEPS + k), 2 * k + 64);
    UNROLLED (r, rows) first_sums(&p->epilogue, index, sums[s][r]);
  }
  for (qf_int step = 0; step < k; step++)
    UNROLLED (s, streams) {
      const char *const a = x + 4 * (ordered ? orders[s][QF_INT16_STEPS + step] : step);
      const char *const from = weights[s] + step * PANEL_BYTES;
      vi b[VECTORS];
      fetch_bytes((uintptr_t)from + STREAM_AHEAD_BYTES / streams, PANEL_BYTES);
      EACH_VECTOR (v) b[v] = vi_load(from + v * VECTOR_BYTES);
      UNROLLED (r, rows) {
        const vi word = type == QF_U8S8 ? vi_splat_codes(a + r * pitch) : vi_splat(a + r * pitch);
        EACH_VECTOR (v) sums[s][r][v] = multiply_add(type, sums[s][r][v], word, b[v]);
      }
    }
  UNROLLED (s, streams) store_tile(to + s * rows * PANEL_BYTES, rows, sums[s]);
}

#ifdef MATRIX_PRODUCTS
INLINE void stream_matrix_panel(const qf_gemm *p, int rows, const char *x, qf_int index, char *to) {
  const char *weights = (const char *)p->weights + index * p->k * PANEL_BYTES;
  vi sums[INTERLEAVED_MR][VECTORS];
  UNROLLED (r, INTERLEAVED_MR) first_sums(&p->epilogue, index, sums[r]);
  exchange_halves(rows, sums);
  for (qf_int left = p->k / 2; left; left--, x += 8, weights += 2 * PANEL_BYTES) {
    fetch_bytes((uintptr_t)weights + STREAM_AHEAD_BYTES, 2 * PANEL_BYTES);
    add_plain_rows(x, p->x.pitch, rows, 2, weights, sums);
  }
  exchange_halves(rows, sums);
  if (p->k % 2) add_plain_rows(x, p->x.pitch, rows, 1, weights, sums);
  store_tile(to, rows, sums);
}
#else
#define stream_matrix_panel(p, rows, x, index, to) (void)0
#endif

/* Leaves the sums with the panels in one column of the grid at `to`. */
OUTLINED void column_sums(const qf_gemm *p, qf_int row, qf_int column, char *to) {
  qf_tensor x = p->x;
  x.data = element(&x, row * x.pitch);
  if (has_nibbles(&p->nibbles)) {
    nibble_panel panels[NIBBLE_STREAMS];
    UNROLLED (s, NIBBLE_STREAMS) {
      const qf_int index = panel_in_stream(p, s, column);
      panels[s].column = index * PANEL;
      first_sums(&p->epilogue, index, panels[s].start);
    }
    multiply_nibbles(&p->nibbles, panels, &x, rows_at_once(p), to);
    return;
  }
  UNROLLED (r, MR) {
    if (r + 1 != rows_at_once(p)) continue;
    const int streams = streams_for(r + 1);
    if (p->epilogue.gemm_type == QF_F32)
      stream_panels(p, QF_F32, 0, streams, r + 1, (const char *)x.data, column, to);
    else if (microkernels[QF_U8S8_MATRIX].run && p->epilogue.gemm_type == QF_U8S8_MATRIX)
      stream_matrix_panel(p, r + 1, (const char *)x.data, column, to);
    else if (INT16_SUMS && p->order)
      stream_panels(p, QF_U8S8, 1, streams, r + 1, (const char *)x.data, column, to);
    else
      stream_panels(p, QF_U8S8, 0, streams, r + 1, (const char *)x.data, column, to);
  }
}

/* The streams would run dry while the epilogue waited for these. */
INLINE void fetch_for_epilogue(const qf_epilogue *e, qf_int index) {
  fetch_bytes((uintptr_t)channels_of(e, index), 2 * CHANNEL_PANELS * PANEL_BYTES);
  fetch_elements(&e->y, index * PANEL, 2 * PANEL);
  if (e->residual.data) fetch_elements(&e->residual, index * PANEL, PANEL);
}

INLINE void stream_rows(const qf_gemm *p, qf_task task, qf_int row) {
  const qf_epilogue *e = &p->epilogue;
  const qf_int first = task.index * p->grid.column_block, length = p->grid.columns;
  const qf_int panels = ceil_div(p->columns, PANEL), rows = rows_at_once(p);
  if (has_nibbles(&p->nibbles) && task.previous < 0) fetch_codebooks(&p->nibbles);
  for (qf_int column = first; column < min(first + p->grid.column_block, length); column++) {
    for (qf_int index = column; index < panels; index += length) fetch_for_epilogue(e, index);
    column_sums(p, row, column, task.scratch);
    char *sums = task.scratch;
    for (qf_int index = column; index < panels; index += length, sums += rows * PANEL_BYTES) {
      const patch at = {.sums = sums,
                        .channels = channels_of(e, index),
                        .row = row,
                        .rows = rows,
                        .lines = 1,
                        .column = index * PANEL,
                        .width = min(PANEL, p->columns - index * PANEL)};
      finish(e, &at);
    }
  }
}

OUTLINED int run_gemv(const qf_gemm *p, qf_task task) {
  for (qf_int row = 0; row < p->rows; row += rows_at_once(p))
    if (!p->overlay || ((const uint8_t *)p->live)[row]) stream_rows(p, task, row);
  return QF_OK;
}

#endif
