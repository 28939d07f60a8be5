/* Rows of a table, float, or 8 or 4 bits with a scale each. The grid is ids by a row's elements. */
#include "../microkernels/nibbles.h"
#include "tasks.h"

PREPARE qf_prepare_embedding(void *arguments, qf_team team) {
  qf_embedding *p = (qf_embedding *)arguments;
  p->grid = split(p->count, p->width, wanted_tasks(team, (double)(p->count * p->width)));
  return (qf_work){.tasks = blocks_in(&p->grid),
                   .scratch_bytes = expanded_row_bytes(&p->nibbles, p->grid.column_block)};
}

/* Part of a row, whose every four elements lie beside those of its panel's other rows. */
INLINE void read_from_panel(const qf_embedding *p, qf_int id, block b, float *restrict to) {
  const int8_t *const row = (const int8_t *)p->table.data +
                            id / PANEL * ceil_div(p->width, 4) * PANEL_BYTES + id % PANEL * 4;
  const float scale = ((const float *)p->scales)[id];
  for (size_t i = 0, at = (size_t)b.column; i < (size_t)b.columns; i++, at++)
    to[i] = (float)row[at / 4 * PANEL_BYTES + at % 4] * scale;
}

static int qf_run_embedding(const void *arguments, qf_task task) {
  const qf_embedding p = *(const qf_embedding *)arguments;
  const block b = block_of(&p.grid, task.index);
  for (qf_int row = b.row; row < b.row + b.rows; row++) {
    const int64_t id = ((const int64_t *)p.ids)[row];
    if (id < 0 || id >= p.entries) return QF_BAD_INDEX;
    float *restrict to = (float *)p.y + row * p.grid.columns + b.column;
    if (p.in_panels) {
      read_from_panel(&p, (qf_int)id, b, to);
      continue;
    }
    const int8_t *restrict from =
        has_nibbles(&p.nibbles)
            ? expanded_row(&p.nibbles, (qf_int)id, b.column, b.columns, task.scratch)
            : (int8_t *)element(&p.table, (qf_int)id * p.table.pitch + b.column);
    if (p.table.type == QF_FLOAT32) {
      copy_bytes(to, from, 4 * b.columns);
      continue;
    }
    const float scale = ((const float *)p.scales)[id];
    for (qf_int i = 0; i < b.columns; i++) to[i] = (float)from[i] * scale;
  }
  return QF_OK;
}
