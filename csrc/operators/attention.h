/* Attention in float. The grid is one head's queries. A panel's columns are queries and its rows
 * keys, so that softmax needs no sum across lanes, and the scores are already a packed panel for
 * the second product. The mask's pitch is from key to key; `mask_step`, 0 or 1, from query to
 * query. `live_queries` and `live_keys`, if given, have a byte for each token of each sequence, and
 * only the tokens where it is set count.
 * Scratch: the keys, the values, then a tile's width of queries, scores and results. */
#include "../microkernels/functions.h"
#include "../microkernels/gemm.h"
#include "tasks.h"

enum { QUERY, KEY, VALUE, MASK, RESULT };

/* An odd number of cache lines spreads a column over all cache sets. */
INLINE qf_int head_pitch(qf_int size) { return (ceil_div(round_up(size, PANEL), 16) | 1) * 16; }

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

/* A token that is not live may hold anything, even NaN, so it is not read. */
OUTLINED void load_head(const qf_tensor *tensor, qf_int first, qf_int tokens, qf_int size,
                        const uint8_t *live, float *to) {
  const qf_tensor t = *tensor;
  for (qf_int token = 0; token < tokens; token++, to += head_pitch(size))
    if (live && !live[token])
      fill_bytes(to, 0, 4 * round_up(size, PANEL));
    else
      for (qf_int i = 0; i < size; i += PANEL)
        store_panel(to + i, load_reals(&t, first + token * t.pitch + i, size - i));
}

INLINE const uint8_t *live_in(const void *live, qf_int sequence, qf_int tokens) {
  return live ? (const uint8_t *)live + sequence * tokens : 0;
}

/* The end of the last live token before `end`. */
INLINE qf_int live_end(const uint8_t *live, qf_int end) {
  while (live && end > 0 && !live[end - 1]) end--;
  return end;
}

/* Leaves the weights in `scores`, and returns their sums. */
INLINE panel attention_weights(const qf_attention *p, const float *mask, qf_int query, qf_int n,
                               qf_int keys, float *scores) {
  const vf scale = vf_set(p->scale);
  const qf_int mask_pitch = p->mask.pitch, mask_step = p->mask_step;
  panel peak = panel_of(vf_set(-3.4028235e38f)), total = panel_of(vf_set(0));
  for (qf_int key = 0; key < keys; key++) {
    panel s = load_panel(scores + key * PANEL);
    EACH_VECTOR (v) s.v[v] = vf_mul(s.v[v], scale);
    if (mask) {
      const float *row = mask + key * mask_pitch;
      const panel m = mask_step ? load_floats(row + query, n) : panel_of(vf_set(*row));
      EACH_VECTOR (v) s.v[v] = vf_add(s.v[v], m.v[v]);
    }
    if (p->causal && key > query) {
      float lanes[PANEL];
      for (int j = 0; j < PANEL; j++) lanes[j] = (float)j;
      const panel lane = load_panel(lanes);
      EACH_VECTOR (v)
        s.v[v] =
            vf_select(vf_less(lane.v[v], vf_set((float)(key - query))), MINUS_INFINITE, s.v[v]);
    }
    EACH_VECTOR (v) peak.v[v] = vf_max(s.v[v], peak.v[v]);
    store_panel(scores + key * PANEL, s);
  }
  for (qf_int key = 0; key < keys; key++) {
    panel s = load_panel(scores + key * PANEL);
    EACH_VECTOR (v) {
      /* Weights below e^-64 count for nothing, but their subnormal products are slow on Intel. */
      const vf x = vf_sub(s.v[v], peak.v[v]);
      s.v[v] = vf_exp(vf_select(vf_less(x, vf_set(-64)), MINUS_INFINITE, x));
      total.v[v] = vf_add(total.v[v], s.v[v]);
    }
    store_panel(scores + key * PANEL, s);
  }
  return total;
}

/* `n` queries, from the element `first` on, as a packed panel. */
INLINE void load_queries(const qf_attention *p, qf_int first, qf_int n, float *to) {
  for (qf_int i = 0; i < p->key_size; i += PANEL) {
    for (qf_int j = 0; j < PANEL; j++) {
      const qf_int index = first + min(j, n - 1) * p->query.pitch + i;
      store_panel(to + (i + j) * PANEL, load_reals(&p->query, index, p->key_size - i));
    }
    transpose_square(to + i * PANEL);
  }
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

/* Where each part of the scratch after the keys starts, in floats. */
typedef struct {
  qf_int values, queries, scores, results, end;
} attention_scratch;

INLINE attention_scratch attention_scratch_of(const qf_attention *p) {
  const qf_int width = TILE_PANELS * PANEL;
  attention_scratch s;
  s.values = p->keys * head_pitch(p->key_size);
  s.queries = s.values + p->keys * head_pitch(p->value_size);
  s.scores = s.queries + round_up(p->key_size, PANEL) * width;
  s.results = s.scores + p->keys * width;
  s.end = s.results + round_up(p->value_size, PANEL) * width;
  return s;
}

PREPARE qf_prepare_attention(void *arguments, qf_team team) {
  qf_attention *p = (qf_attention *)arguments;
  const qf_int heads = p->batch * p->heads;
  const double scores = (double)(heads * p->queries) * (double)p->keys;
  const qf_int tasks = wanted_tasks(team, scores * (double)(p->key_size + p->value_size) / 10);
  p->grid = (qf_grid){.rows = 1,
                      .columns = p->queries,
                      .row_block = 1,
                      .column_block =
                          block_size(p->queries, ceil_div(tasks, heads), TILE_PANELS * PANEL)};
  return (qf_work){.tasks = heads * blocks_in(&p->grid),
                   .scratch_bytes = 4 * attention_scratch_of(p).end};
}

static int qf_run_attention(const void *arguments, qf_task task) {
  const qf_attention *p = (const qf_attention *)arguments;
  const block b = block_of(&p->grid, task.index);
  const qf_int key_size = p->key_size, value_size = p->value_size;
  qf_int first[5];
  for (int i = 0; i < 5; i++)
    first[i] = b.group / p->heads * p->batch_strides[i] + b.group % p->heads * p->head_strides[i];
  const attention_scratch s = attention_scratch_of(p);
  float *const keys = (float *)task.scratch, *const values = keys + s.values;
  float *const queries = keys + s.queries, *const scores = keys + s.scores;
  float *const results = keys + s.results;
  const float *mask = p->mask.data ? (const float *)p->mask.data + first[MASK] : 0;
  const uint8_t *live = live_in(p->live_keys, b.group / p->heads, p->keys);
  const qf_int key_end = live_end(live, p->keys);
  const qf_int query_end =
      live_end(live_in(p->live_queries, b.group / p->heads, p->queries), b.column + b.columns);
  if (!has_rows(&p->grid, task, &b)) {
    load_head(&p->key, first[KEY], key_end, key_size, live, keys);
    load_head(&p->value, first[VALUE], key_end, value_size, live, values);
  }
  for (qf_int query = max(query_end, b.column); query < b.column + b.columns; query++)
    fill_zeros(element(&p->y, first[RESULT] + query * p->y.pitch), &p->y,
               value_size * size_of(p->y.type));

  for (qf_int query = b.column; query < query_end; query += TILE_PANELS * PANEL) {
    const qf_int n = min(TILE_PANELS * PANEL, query_end - query);
    const qf_int seen = p->causal ? min(key_end, query + n) : key_end;
    panel totals[TILE_PANELS];
    gemm_block m;
    m.panels = ceil_div(n, PANEL);
    for (qf_int j = 0; j < m.panels; j++) {
      /* Each panel overwrites the padding of the one before. */
      load_queries(p, first[QUERY] + (query + j * PANEL) * p->query.pitch,
                   min(PANEL, n - j * PANEL), queries + j * key_size * PANEL);
      EACH_VECTOR (v) m.to[j].start[v] = vi_set(0);
      m.to[j].sums = (char *)(scores + j * seen * PANEL);
    }
    m.rows = (char *)keys;
    m.count = seen;
    m.pitch_bytes = 4 * head_pitch(key_size);
    m.step_bytes = 4;
    m.k = key_size;
    m.weights = (char *)queries;
    gemm_f32(&m);
    for (qf_int j = 0; j < m.panels; j++) {
      totals[j] = attention_weights(p, mask, query + j * PANEL, min(PANEL, n - j * PANEL), seen,
                                    (float *)m.to[j].sums);
      m.to[j].sums = (char *)(results + j * round_up(value_size, PANEL) * PANEL);
    }
    m.rows = (char *)values;
    m.count = value_size;
    m.pitch_bytes = 4;
    m.step_bytes = 4 * head_pitch(value_size);
    m.k = seen;
    m.weights = (char *)scores;
    gemm_f32(&m);
    for (qf_int j = 0; j < m.panels; j++)
      store_results(p, first[RESULT] + (query + j * PANEL) * p->y.pitch, min(PANEL, n - j * PANEL),
                    &totals[j], (float *)m.to[j].sums);
  }
  return QF_OK;
}
