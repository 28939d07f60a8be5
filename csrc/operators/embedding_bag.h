/* Sums, means or maxima of a table's rows. The grid is bags by a row's elements. */
#include "../microkernels/nibbles.h"
#include "tasks.h"

/* A large table is in no cache, so the rows of so many ids ahead are fetched meanwhile. */
#define IDS_AHEAD 8

PREPARE qf_prepare_embedding_bag(void *arguments, qf_team team) {
  qf_embedding_bag *p = (qf_embedding_bag *)arguments;
  const double cycles = (double)(p->count + p->bags) * (20 + (double)p->width / 4);
  p->grid = split(p->bags, p->width, wanted_tasks(team, cycles));
  return (qf_work){.tasks = blocks_in(&p->grid),
                   .scratch_bytes = expanded_row_bytes(&p->nibbles, p->grid.column_block)};
}

INLINE void fetch_table_row(const qf_embedding_bag *p, const block *b, uint64_t id) {
  if (id >= (uint64_t)p->entries) return;
  if (has_nibbles(&p->nibbles)) {
    fetch_nibbles(&p->nibbles, (qf_int)id, b->column, b->columns);
  } else {
    const char *row = element(&p->table, (qf_int)id * p->table.pitch + b->column);
    for (qf_int i = 0; i < b->columns * size_of(p->table.type); i += 64) PREFETCH(row + i);
  }
  if (p->scales) PREFETCH((const float *)p->scales + id);
}

INLINE panel load_table_panel(const qf_tensor *table, qf_int index, qf_int n) {
  if (table->type == QF_FLOAT32) return load_floats((const float *)table->data + index, n);
  float spare[PANEL];
  const char *codes = whole((const char *)table->data + index, n, 1, spare);
  panel row;
  EACH_VECTOR (v) row.v[v] = vf_from_int(vi_right(vi_left(vi_load_u8(codes + v * LANES), 24), 24));
  return row;
}

INLINE void join_bag(const qf_embedding_bag *p, const qf_tensor *from, float factor, int is_first,
                     float *y, qf_int n) {
  for (qf_int i = 0; i < n; i += PANEL) {
    panel row = load_table_panel(from, i, n - i);
    EACH_VECTOR (v) row.v[v] = vf_mul(row.v[v], vf_set(factor));
    if (!is_first) {
      const panel held = load_floats(y + i, n - i);
      EACH_VECTOR (v)
        row.v[v] =
            p->operation == QF_AMAX ? vf_larger(held.v[v], row.v[v]) : vf_add(held.v[v], row.v[v]);
    }
    store_floats(y + i, n - i, row);
  }
}

static int qf_run_embedding_bag(const void *arguments, qf_task task) {
  const qf_embedding_bag p = *(const qf_embedding_bag *)arguments;
  const block b = block_of(&p.grid, task.index);
  const int64_t *ids = (const int64_t *)p.ids, *offsets = (const int64_t *)p.offsets;
  for (qf_int bag = b.row; bag < b.row + b.rows; bag++) {
    const int64_t start = offsets[bag];
    const int64_t end = bag + 1 < p.bags || p.last_offset ? offsets[bag + 1] : p.count;
    if (start < 0 || start > end || end > p.count || (bag == 0 && start != 0)) return QF_BAD_INDEX;
    if (bag + 1 == p.bags && end < p.count && !p.ignores_spare_ids) return QF_BAD_INDEX;
    float *y = (float *)p.y + bag * p.width + b.column;
    qf_int members = 0;
    for (qf_int i = (qf_int)start; i < (qf_int)end; i++) {
      if (ids[i] < 0 || ids[i] >= p.entries) return QF_BAD_INDEX;
      if (i + IDS_AHEAD < p.count) fetch_table_row(&p, &b, (uint64_t)ids[i + IDS_AHEAD]);
      if (ids[i] == p.padding_id) continue;
      float factor = p.factors ? ((const float *)p.factors)[i] : 1;
      if (p.scales) factor *= ((const float *)p.scales)[ids[i]];
      qf_tensor row = p.table;
      if (has_nibbles(&p.nibbles))
        row.data = expanded_row(&p.nibbles, (qf_int)ids[i], b.column, b.columns, task.scratch);
      else
        row.data = element(&p.table, (qf_int)ids[i] * p.table.pitch + b.column);
      join_bag(&p, &row, factor, !members, y, b.columns);
      members++;
    }
    if (!members) fill_bytes(y, 0, 4 * b.columns);
    if (p.averages && members > 1)
      for (qf_int i = 0; i < b.columns; i++) y[i] /= (float)members;
  }
  return QF_OK;
}
