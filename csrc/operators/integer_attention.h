/* Attention whose two products are exact sums of integers; ops/integer_attention.py defines it.
 * A tile of queries meets the keys a block at a time, and softmax keeps a running peak and total.
 * The codes are the same whether they are held as bytes or as int16. */
#include "../microkernels/attention_codes.h"
#include "../microkernels/rows.h"
#include "../microkernels/table.h"
#include "heads.h"

#define KEY_BLOCK 128 /* The keys whose weights share a scale. */

/* Where each part of the scratch starts, in bytes. The first five hold the head. */
typedef struct {
  qf_int keys;         /* A row of codes for each key. */
  qf_int key_scales;   /* A float for each key. */
  qf_int value_scales; /* The same, and after the last block the head's taint. */
  qf_int values;       /* For each block, a row of codes for each channel. */
  qf_int value_sums;   /* For each of those rows, what BYTE_OFFSET takes from its sums. */
  qf_int queries;      /* A tile's packed panels. */
  qf_int weights;      /* The same, of one block. */
  qf_int sums;         /* Of either product, or tokens that are being quantized. */
  qf_int results, end;
} codes_scratch;

/* One panel of queries on its way through the blocks. */
typedef struct {
  panel scale, peak, total;
  panel decay, step; /* The block multiplies earlier results by one, and its sums by the other. */
  vi start[VECTORS];
  qf_int query, n;
} query_panel;

/* Without an instruction for four bytes, their products could saturate. */
INLINE int terms_of(const qf_integer_attention *p) { return p->bits == 8 && !PAIR_LIMITED ? 4 : 2; }

INLINE qf_int key_pitch(const qf_integer_attention *p) {
  return round_up(p->base.key_size, PANEL) * 4 / terms_of(p);
}

INLINE qf_int sums_rows(const qf_attention *p) {
  return round_up(max(min(p->keys, KEY_BLOCK), max(p->key_size, p->value_size)), STRANDS);
}

INLINE codes_scratch codes_scratch_of(const qf_integer_attention *p) {
  const qf_int keys = round_up(p->base.keys, KEY_BLOCK), channels = p->base.value_size;
  const qf_int terms = terms_of(p), line = TILE_PANELS * PANEL_BYTES;
  codes_scratch s;
  s.keys = 0;
  s.key_scales = round_up(p->base.keys * key_pitch(p), PANEL_BYTES);
  s.value_scales = s.key_scales + 4 * keys;
  s.values = s.value_scales + 4 * keys + PANEL_BYTES;
  s.value_sums = s.values + keys * channels * 4 / terms;
  s.queries = s.value_sums + round_up(4 * keys / KEY_BLOCK * channels, PANEL_BYTES);
  s.weights = s.queries + ceil_div(p->base.key_size, terms) * line;
  s.sums = s.weights + ceil_div(min(p->base.keys, KEY_BLOCK), terms) * line;
  s.results = s.sums + sums_rows(&p->base) * line;
  s.end = s.results + round_up(channels, PANEL) * line;
  return s;
}

OUTLINED void quantize_keys(const qf_integer_attention *p, const head *h, char *scratch) {
  const codes_scratch s = codes_scratch_of(p);
  const qf_tensor t = p->base.key;
  const qf_int size = p->base.key_size, pitch = key_pitch(p), limit = p->key_limit;
  const int terms = terms_of(p);
  float *const square = (float *)(scratch + s.sums);
  for (qf_int key = 0; key < h->key_end; key += PANEL) {
    const qf_int n = min(PANEL, h->key_end - key), first = h->first[KEY] + key * t.pitch;
    /* Each key folds into a panel, and transposing those makes it a column. */
    for (qf_int j = 0; j < PANEL; j++) {
      panel peak = panel_of(vf_set(0));
      if (j < n && (!h->live || h->live[key + j]))
        for (qf_int i = 0; i < size; i += PANEL) {
          const panel x = load_channels(&t, first + j * t.pitch + i, size - i);
          EACH_VECTOR (v) peak.v[v] = vf_add(vf_max(vf_abs(x.v[v]), peak.v[v]), vf_taint(x.v[v]));
        }
      store_panel(square + j * PANEL, peak);
    }
    transpose_square(square);
    panel scales;
    store_panel(square, column_factors(square, PANEL, limit, &scales));
    store_panel(scratch + s.key_scales + 4 * key, scales);
    for (qf_int j = 0; j < n; j++)
      for (qf_int i = 0; i < size; i += PANEL) {
        const int live = !h->live || h->live[key + j];
        store_row_codes(scratch + s.keys + (key + j) * pitch + i * 4 / terms, terms,
                        live ? load_channels(&t, first + j * t.pitch + i, size - i)
                             : panel_of(vf_set(0)),
                        panel_of(vf_set(square[j])));
      }
  }
}

OUTLINED void quantize_values(const qf_integer_attention *p, const head *h, char *scratch) {
  const codes_scratch s = codes_scratch_of(p);
  const qf_tensor *t = &p->base.value;
  const qf_int size = p->base.value_size;
  const int terms = terms_of(p), width = 4 / terms;
  float *const columns = (float *)(scratch + s.sums);
  panel taint = panel_of(vf_set(0));
  for (qf_int key = 0; key < h->key_end; key += PANEL) {
    load_columns(t, h->first[VALUE] + key * t->pitch, min(PANEL, h->key_end - key), size,
                 h->live ? h->live + key : 0, columns);
    panel scales;
    const panel factors = column_factors(columns, size, p->value_limit, &scales);
    const panel key_scales = load_panel(scratch + s.key_scales + 4 * key);
    store_panel(scratch + s.value_scales + 4 * key, scales);
    EACH_VECTOR (v) taint.v[v] = vf_add(taint.v[v], vf_taint(vf_add(scales.v[v], key_scales.v[v])));
    char *to = scratch + s.values + (key / KEY_BLOCK * size * KEY_BLOCK + key % KEY_BLOCK) * width;
    for (qf_int i = 0; i < size; i++, to += KEY_BLOCK * width)
      store_row_codes(to, terms, load_panel(columns + i * PANEL), factors);
  }
  store_panel(columns, taint);
  ((float *)(scratch + s.values))[-1] = fold_row(QF_SUM, columns, PANEL, 0);
  if (terms != 4) return;
  const uint8_t *row = (const uint8_t *)scratch + s.values;
  int32_t *sums = (int32_t *)(scratch + s.value_sums);
  for (qf_int key = 0; key < h->key_end; key += KEY_BLOCK) {
    const qf_int n = round_up(min(KEY_BLOCK, h->key_end - key), PANEL);
    for (qf_int i = 0; i < size; i++, row += KEY_BLOCK) {
      uint16_t sum = 0;
      for (qf_int j = 0; j < n; j++) sum = (uint16_t)(sum + row[j]);
      *sums++ = (int32_t)(BYTE_OFFSET * (sum - BYTE_OFFSET * n));
    }
  }
}

OUTLINED void quantize_queries(const qf_integer_attention *p, const head *h, query_panel *q,
                               float *columns, char *to) {
  const qf_attention *a = &p->base;
  load_columns(&a->query, h->first[QUERY] + q->query * a->query.pitch, q->n, a->key_size, 0,
               columns);
  const panel factors = column_factors(columns, a->key_size, p->key_limit, &q->scale);
  EACH_VECTOR (v) q->scale.v[v] = vf_mul(q->scale.v[v], vf_set(a->scale));
  if (terms_of(p) == 4)
    pack_codes(columns, ceil_div(a->key_size, 4), 4, factors, 0, to, q->start);
  else
    pack_codes(columns, ceil_div(a->key_size, 2), 2, factors, 0, to, q->start);
  q->peak = panel_of(vf_set(-3.4028235e38f));
  q->total = panel_of(vf_set(0));
}

/* Turns a block's sums into scores, and returns the peak so far. */
INLINE panel score_block(const qf_attention *given, const float *mask, int hides,
                         const query_panel *q, qf_int key, qf_int n, const float *key_scales,
                         float *scores) {
  const panel scale = q->scale;
  panel peak = q->peak;
  for (qf_int i = 0; i < n; i++) {
    panel s = load_panel(scores + i * PANEL);
    EACH_VECTOR (v)
      s.v[v] = vf_mul(vf_mul(vf_from_int(vf_bits(s.v[v])), vf_set(key_scales[i])), scale.v[v]);
    if (hides) s = masked(given, mask, s, key + i, q->query, q->n);
    EACH_VECTOR (v) peak.v[v] = vf_max(s.v[v], peak.v[v]);
    store_panel(scores + i * PANEL, s);
  }
  return peak;
}

/* From the sums of `n` keys to the packed codes of their weights, which take in the values' scales.
 */
OUTLINED void weigh_block(const qf_integer_attention *p, const head *h, query_panel *q, qf_int key,
                          qf_int n, const float *key_scales, const float *value_scales,
                          float *scores, char *to, vi start[VECTORS]) {
  const panel peak = h->mask || p->base.causal
                         ? score_block(&p->base, h->mask, 1, q, key, n, key_scales, scores)
                         : score_block(&p->base, 0, 0, q, key, n, key_scales, scores);
  panel total, largest = panel_of(vf_set(0)), factors;
  EACH_VECTOR (v) {
    q->decay.v[v] = vf_rough_exp(vf_sub(q->peak.v[v], peak.v[v]));
    total.v[v] = vf_mul(q->total.v[v], q->decay.v[v]);
  }
  for (qf_int i = 0; i < n; i++) {
    panel s = load_panel(scores + i * PANEL);
    EACH_VECTOR (v) {
      const vf weight = vf_rough_exp(vf_sub(s.v[v], peak.v[v]));
      total.v[v] = vf_add(total.v[v], weight);
      s.v[v] = vf_mul(weight, vf_set(value_scales[i]));
      largest.v[v] = vf_max(largest.v[v], s.v[v]);
    }
    store_panel(scores + i * PANEL, s);
  }
  for (qf_int i = n; i % 4; i++) store_panel(scores + i * PANEL, panel_of(vf_set(0)));
  q->peak = peak;
  q->total = total;
  EACH_VECTOR (v) factors.v[v] = code_factor(largest.v[v], p->weight_limit, &q->step.v[v]);
  if (terms_of(p) == 4)
    pack_codes(scores, ceil_div(n, 4), 4, factors, BYTE_OFFSET, to, start);
  else
    pack_codes(scores, ceil_div(n, 2), 2, factors, 0, to, start);
}

/* `missing`, if given, is still to be added to each row of sums. */
OUTLINED void add_block(const query_panel *q, const float *sums, const int32_t *missing,
                        qf_int size, float *results) {
  const panel decay = q->decay, step = q->step;
  for (qf_int i = 0; i < size; i++) {
    const panel sum = load_panel(sums + i * PANEL);
    panel r = load_panel(results + i * PANEL);
    EACH_VECTOR (v) {
      const vi whole = vi_add(vf_bits(sum.v[v]), vi_set(missing ? missing[i] : 0));
      r.v[v] = vf_add(vf_mul(r.v[v], decay.v[v]), vf_mul(vf_from_int(whole), step.v[v]));
    }
    store_panel(results + i * PANEL, r);
  }
}

INLINE void multiply_codes(gemm_block *m, int terms, const char *rows, qf_int count, qf_int pitch,
                           const char *weights, qf_int length) {
  m->rows = rows;
  m->count = count;
  m->pitch_bytes = pitch;
  m->weights = weights;
  m->k = ceil_div(length, terms);
  if (terms == 4)
    microkernels[QF_U8S8].run(m);
  else
    microkernels[QF_S16].run(m);
}

/* `n` queries, at most a tile's width, from `query` on. */
OUTLINED void attend_codes(const qf_integer_attention *p, const head *h, qf_int query, qf_int n,
                           char *scratch) {
  const qf_attention *a = &p->base;
  const codes_scratch s = codes_scratch_of(p);
  const int terms = terms_of(p);
  const qf_int size = a->value_size, value_pitch = KEY_BLOCK * 4 / terms;
  const qf_int seen = a->causal ? min(h->key_end, query + n) : h->key_end;
  query_panel panels[TILE_PANELS];
  float *results[TILE_PANELS];
  gemm_block m;
  m.panels = ceil_div(n, PANEL);
  m.step_bytes = 4;
  m.cold_count = 0;
  for (qf_int j = 0; j < m.panels; j++) {
    panels[j].query = query + j * PANEL;
    panels[j].n = min(PANEL, n - j * PANEL);
    quantize_queries(p, h, &panels[j], (float *)(scratch + s.sums),
                     scratch + s.queries + j * ceil_div(a->key_size, terms) * PANEL_BYTES);
    m.to[j].sums = scratch + s.sums + j * sums_rows(a) * PANEL_BYTES;
    m.to[j].requantizer.codes = 0;
    results[j] = (float *)(scratch + s.results) + j * round_up(size, PANEL) * PANEL;
    fill_bytes(results[j], 0, size * PANEL_BYTES);
  }
  for (qf_int key = 0; key < seen; key += KEY_BLOCK) {
    const qf_int keys = min(KEY_BLOCK, h->key_end - key), row = key / KEY_BLOCK * size;
    for (qf_int j = 0; j < m.panels; j++)
      EACH_VECTOR (v) m.to[j].start[v] = panels[j].start[v];
    multiply_codes(&m, terms, scratch + s.keys + key * key_pitch(p), keys, key_pitch(p),
                   scratch + s.queries, a->key_size);
    for (qf_int j = 0; j < m.panels; j++)
      weigh_block(p, h, &panels[j], key, keys, (float *)(scratch + s.key_scales) + key,
                  (float *)(scratch + s.value_scales) + key, (float *)m.to[j].sums,
                  scratch + s.weights + j * ceil_div(keys, terms) * PANEL_BYTES, m.to[j].start);
    multiply_codes(&m, terms, scratch + s.values + row * value_pitch, size, value_pitch,
                   scratch + s.weights, keys);
    const int32_t *missing = terms == 4 ? (int32_t *)(scratch + s.value_sums) + row : 0;
    for (qf_int j = 0; j < m.panels; j++)
      add_block(&panels[j], (float *)m.to[j].sums, missing, size, results[j]);
  }
  const vf taint = vf_set(((float *)(scratch + s.values))[-1]);
  for (qf_int j = 0; j < m.panels; j++) {
    query_panel *q = &panels[j];
    EACH_VECTOR (v) q->total.v[v] = vf_add(q->total.v[v], taint);
    store_results(a, h->first[RESULT] + q->query * a->y.pitch, q->n, &q->total, results[j]);
  }
}

PREPARE qf_prepare_integer_attention(void *arguments, qf_team team) {
  qf_integer_attention *p = (qf_integer_attention *)arguments;
  p->key_limit = 0;
  for (qf_int bit = (qf_int)1 << (p->bits - 2); bit; bit /= 2)
    if ((p->key_limit + bit) * (p->key_limit + bit) <= INT32_MAX / max(p->base.key_size, 1))
      p->key_limit += bit;
  p->value_limit = p->bits == 8 ? 127 : 2047;
  p->weight_limit = p->bits == 8 ? 255 : 8191;
  return (qf_work){.tasks = split_heads(&p->base, team, 8 * terms_of(p)),
                   .scratch_bytes = codes_scratch_of(p).end};
}

static int qf_run_integer_attention(const void *arguments, qf_task task) {
  const qf_integer_attention *p = (const qf_integer_attention *)arguments;
  const block b = block_of(&p->base.grid, task.index);
  const head h = start_head(&p->base, &b);
  if (!has_rows(&p->base.grid, task, &b)) {
    quantize_keys(p, &h, task.scratch);
    quantize_values(p, &h, task.scratch);
  }
  for (qf_int query = b.column; query < h.query_end; query += TILE_PANELS * PANEL)
    attend_codes(p, &h, query, min(TILE_PANELS * PANEL, h.query_end - query), task.scratch);
  return QF_OK;
}

#undef KEY_BLOCK
