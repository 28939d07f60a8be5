/* Attention in float. The scores are already a packed panel for the second product.
 * Scratch: the keys, the values, then a tile's width of queries, scores and results. */
#include "../microkernels/gemm.h"
#include "../microkernels/halves.h"
#include "heads.h"

/* An odd number of cache lines spreads a column over all cache sets. */
INLINE qf_int head_pitch(qf_int size) { return (ceil_div(round_up(size, PANEL), 16) | 1) * 16; }

/* A token that is not live may hold anything, even NaN, so it is not read. Returns whether a
 * `compact` head overflows. */
OUTLINED int load_head(const qf_tensor *tensor, qf_int first, qf_int tokens, qf_int size,
                       const uint8_t *live, qf_int compact, float *to) {
  const qf_tensor t = *tensor;
  vf peak = vf_set(0);
  for (qf_int token = 0; token < tokens; token++, to += head_pitch(size))
    if (live && !live[token])
      fill_bytes(to, 0, 4 * round_up(size, PANEL));
    else
      for (qf_int i = 0; i < size; i += PANEL) {
        const qf_int at = first + token * t.pitch + i;
        store_panel(to + i, compact ? nearest_halves(load_channels(&t, at, size - i), &peak)
                                    : load_reals(&t, at, size - i));
      }
  return has_overflowed(peak);
}

/* Leaves the weights in `scores`, and returns their sums. */
INLINE panel attention_weights(const qf_attention *p, const float *mask, qf_int query, qf_int n,
                               qf_int keys, float *scores) {
  const vf scale = vf_set(p->scale);
  panel peak = panel_of(vf_set(-3.4028235e38f)), total = panel_of(vf_set(0));
  for (qf_int key = 0; key < keys; key++) {
    panel s = load_panel(scores + key * PANEL);
    EACH_VECTOR (v) s.v[v] = vf_mul(s.v[v], scale);
    s = masked(p, mask, s, key, query, n);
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
  return (qf_work){.tasks = split_heads(p, team, 10),
                   .scratch_bytes = 4 * attention_scratch_of(p).end};
}

static int qf_run_attention(const void *arguments, qf_task task) {
  const qf_attention *p = (const qf_attention *)arguments;
  const block b = block_of(&p->grid, task.index);
  const head h = start_head(p, &b);
  const qf_int key_size = p->key_size, value_size = p->value_size;
  const attention_scratch s = attention_scratch_of(p);
  float *const keys = (float *)task.scratch, *const values = keys + s.values;
  float *const queries = keys + s.queries, *const scores = keys + s.scores;
  float *const results = keys + s.results;
  if (!has_rows(&p->grid, task, &b) &&
      (load_head(&p->key, h.first[KEY], h.key_end, key_size, h.live, p->compact, keys) ||
       load_head(&p->value, h.first[VALUE], h.key_end, value_size, h.live, p->compact, values)))
    return QF_OVERFLOW;

  for (qf_int query = b.column; query < h.query_end; query += TILE_PANELS * PANEL) {
    const qf_int n = min(TILE_PANELS * PANEL, h.query_end - query);
    const qf_int seen = p->causal ? min(h.key_end, query + n) : h.key_end;
    panel totals[TILE_PANELS];
    gemm_block m;
    m.panels = ceil_div(n, PANEL);
    for (qf_int j = 0; j < m.panels; j++) {
      /* Each panel overwrites the padding of the one before. */
      load_columns(&p->query, h.first[QUERY] + (query + j * PANEL) * p->query.pitch,
                   min(PANEL, n - j * PANEL), key_size, 0, queries + j * key_size * PANEL);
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
      totals[j] = attention_weights(p, h.mask, query + j * PANEL, min(PANEL, n - j * PANEL), seen,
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
      store_results(p, h.first[RESULT] + (query + j * PANEL) * p->y.pitch,
                    min(PANEL, n - j * PANEL), &totals[j], (float *)m.to[j].sums);
  }
  return QF_OK;
}
