/* What float and integer attention share. The grid is one head's queries. A panel's columns are
 * queries and its rows keys, so that softmax needs no sum across lanes. The mask's pitch is from
 * key to key; `mask_step`, 0 or 1, from query to query. `live_queries` and `live_keys`, if given,
 * have a byte for each token of each sequence, and only the tokens where it is set count. */
#ifndef QF_HEADS_H
#define QF_HEADS_H

#include "../microkernels/functions.h"
#include "tasks.h"

enum { QUERY, KEY, VALUE, MASK, RESULT };

/* Where a task's head starts in each tensor, and where its live keys and queries end. */
typedef struct {
  qf_int first[5], key_end, query_end;
  const float *mask;
  const uint8_t *live;
} head;

INLINE const uint8_t *live_in(const void *live, qf_int sequence, qf_int tokens) {
  return live ? (const uint8_t *)live + sequence * tokens : 0;
}

/* The end of the last live token before `end`. */
INLINE qf_int live_end(const uint8_t *live, qf_int end) {
  while (live && end > 0 && !live[end - 1]) end--;
  return end;
}

/* Sets the grid, and returns the number of tasks. `rate` is in multiply-adds a cycle. */
INLINE qf_int split_heads(qf_attention *p, qf_team team, double rate) {
  const qf_int heads = p->batch * p->heads;
  const double scores = (double)(heads * p->queries) * (double)p->keys;
  const qf_int tasks = wanted_tasks(team, scores * (double)(p->key_size + p->value_size) / rate);
  p->grid = (qf_grid){.rows = 1,
                      .columns = p->queries,
                      .row_block = 1,
                      .column_block =
                          block_size(p->queries, ceil_div(tasks, heads), TILE_PANELS * PANEL)};
  return heads * blocks_in(&p->grid);
}

/* Also writes zeros for the block's queries after the last live one. */
INLINE head start_head(const qf_attention *p, const block *b) {
  const qf_int sequence = b->group / p->heads, end = b->column + b->columns;
  head h;
  for (int i = 0; i < 5; i++)
    h.first[i] = sequence * p->batch_strides[i] + b->group % p->heads * p->head_strides[i];
  h.mask = p->mask.data ? (const float *)p->mask.data + h.first[MASK] : 0;
  h.live = live_in(p->live_keys, sequence, p->keys);
  h.key_end = live_end(h.live, p->keys);
  h.query_end = live_end(live_in(p->live_queries, sequence, p->queries), end);
  for (qf_int query = max(h.query_end, b->column); query < end; query++)
    fill_zeros(element(&p->y, h.first[RESULT] + query * p->y.pitch), &p->y,
               p->value_size * size_of(p->y.type));
  return h;
}

/* Transposes as many panels as a panel has columns, in place. */
OUTLINED void transpose_square(float *square) {
  for (int i = 0; i < VECTORS; i++)
    for (int j = 0; j <= i; j++) {
      float *below = square + (i * PANEL + j) * LANES, *above = square + (j * PANEL + i) * LANES;
      vf a[LANES], b[LANES];
      UNROLLED (r, LANES) {
        a[r] = vf_load(below + r * PANEL);
        b[r] = vf_load(above + r * PANEL);
      }
      vf_transpose(a);
      UNROLLED (r, LANES) vf_store(above + r * PANEL, a[r]);
      if (i == j) continue;
      vf_transpose(b);
      UNROLLED (r, LANES) vf_store(below + r * PANEL, b[r]);
    }
}

/* `n` tokens, from the element `first` on, as a packed panel. Other columns, and those of tokens
 * that are not live, are zeros. */
OUTLINED void load_columns(const qf_tensor *tensor, qf_int first, qf_int n, qf_int size,
                           const uint8_t *live, float *to) {
  const qf_tensor t = *tensor;
  for (qf_int i = 0; i < size; i += PANEL) {
    for (qf_int j = 0; j < PANEL; j++)
      if (j < n && (!live || live[j]))
        store_panel(to + (i + j) * PANEL, load_channels(&t, first + j * t.pitch + i, size - i));
      else
        store_panel(to + (i + j) * PANEL, panel_of(vf_set(0)));
    transpose_square(to + i * PANEL);
  }
}

/* A key's scores for `n` queries, under the mask and the causal rule. */
INLINE panel masked(const qf_attention *p, const float *mask, panel s, qf_int key, qf_int query,
                    qf_int n) {
  if (mask) {
    const float *row = mask + key * p->mask.pitch;
    const panel m = p->mask_step ? load_floats(row + query, n) : panel_of(vf_set(*row));
    EACH_VECTOR (v) s.v[v] = vf_add(s.v[v], m.v[v]);
  }
  if (p->causal && key > query) {
    float lanes[PANEL];
    for (int j = 0; j < PANEL; j++) lanes[j] = (float)j;
    const panel lane = load_panel(lanes);
    EACH_VECTOR (v)
      s.v[v] = vf_select(vf_less(lane.v[v], vf_set((float)(key - query))), MINUS_INFINITE, s.v[v]);
  }
  return s;
}

INLINE void store_results(const qf_attention *p, qf_int first, qf_int n, const panel *total,
                          float *results) {
  const qf_int size = p->value_size;
  panel share;
  EACH_VECTOR (v) share.v[v] = vf_div(vf_set(1), at_least(total->v[v], 1));
  for (qf_int i = 0; i < size; i++) {
    panel r = load_panel(results + i * PANEL);
    EACH_VECTOR (v) r.v[v] = vf_mul(r.v[v], share.v[v]);
    store_panel(results + i * PANEL, r);
  }
  for (qf_int i = 0; i < size; i += PANEL) {
    transpose_square(results + i * PANEL);
    for (qf_int j = 0; j < n; j++)
      store_reals(&p->y, first + j * p->y.pitch + i, size - i,
                  load_panel(results + (i + j) * PANEL));
  }
}

#endif
