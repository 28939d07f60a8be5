/* Attention that reads its keys and values where cache.h left them. It adds in the order of
 * attention.h, and so gives its bits. The grid's rows are the queries of the heads that share one
 * head of keys, token by token. With `causal`, the queries are those of the last keys.
 * Scratch: a tile's queries, a spare one, and its scores and results. */
#include "../microkernels/cache_products.h"
#include "../microkernels/functions.h"
#include "cache.h"

typedef struct {
  qf_int first, end;
} key_range;

INLINE int hides_all(const float *mask, qf_int n) {
  int shown = 0;
  for (qf_int i = 0; i < n; i++) shown |= !(mask[i] <= QF_HIDDEN);
  return !shown;
}

/* Whole panels of keys, or up to `end`, outside which the weights are exactly zero. */
INLINE key_range visible_keys(const float *mask, qf_int end) {
  const key_range all = {0, end};
  if (!mask || !end) return all;
  key_range seen = all;
  qf_int last = (end - 1) / PANEL * PANEL;
  if (last && hides_all(mask + last, end - last)) {
    for (seen.end = last; seen.end > 64 && hides_all(mask + seen.end - 64, 64);) seen.end -= 64;
    while (seen.end > PANEL && hides_all(mask + seen.end - PANEL, PANEL)) seen.end -= PANEL;
  }
  while (seen.first + 64 < seen.end && hides_all(mask + seen.first, 64)) seen.first += 64;
  while (seen.first + PANEL < seen.end && hides_all(mask + seen.first, PANEL)) seen.first += PANEL;
  for (last = seen.end - 1; last >= seen.first; last--)
    if (mask[last] >= QF_VISIBLE) return seen;
  return all;
}

/* Turns the scores of `own` into weights, and those of the rest of `tile` into zeros. */
INLINE void weigh_keys(float *scores, const float *mask, vf scale, key_range own, key_range tile) {
  vf peaks = vf_set(-3.4028235e38f);
  float lanes[PANEL];
  for (int j = 0; j < PANEL; j++) lanes[j] = (float)j;
  const panel lane = load_panel(lanes);
  for (qf_int key = own.first; key < own.end; key += PANEL) {
    const qf_int n = own.end - key;
    panel s = load_panel(scores + key);
    EACH_VECTOR (v) s.v[v] = vf_mul(s.v[v], scale);
    if (mask) {
      const panel m = load_floats(mask + key, n);
      EACH_VECTOR (v) s.v[v] = vf_add(s.v[v], m.v[v]);
    }
    if (n < PANEL)
      EACH_VECTOR (v)
        s.v[v] = vf_select(vf_less(lane.v[v], vf_set((float)n)), s.v[v], MINUS_INFINITE);
    EACH_VECTOR (v) peaks = vf_max(s.v[v], peaks);
    store_panel(scores + key, s);
  }
  vf_store(lanes, peaks);
  float peak = lanes[0];
  for (int j = 1; j < LANES; j++) peak = lanes[j] > peak ? lanes[j] : peak;
  for (qf_int key = tile.first; key < tile.end; key += PANEL) {
    panel s = panel_of(vf_set(0));
    if (key >= own.first && key < own.end)
      EACH_VECTOR (v) {
        const vf x = vf_sub(vf_load(scores + key + v * LANES), vf_set(peak));
        s.v[v] = vf_exp(vf_select(vf_less(x, vf_set(-64)), MINUS_INFINITE, x));
      }
    store_panel(scores + key, s);
  }
}

INLINE qf_int query_pitch(const qf_cached_attention *p) {
  return round_up(p->blocks.key_size, PANEL);
}

/* The extra line keeps the rows in different cache sets. */
INLINE qf_int score_pitch(const qf_cached_attention *p) {
  return round_up(p->keys, QF_CACHE_BLOCK) + 16;
}

PREPARE qf_prepare_cached_attention(void *arguments, qf_team team) {
  qf_cached_attention *p = (qf_cached_attention *)arguments;
  const qf_blocks *c = &p->blocks;
  const qf_int heads = p->batch * c->heads, rows = p->queries * p->group;
  const double terms = (double)p->keys * (double)(c->key_size + c->value_size);
  const qf_int tasks = wanted_tasks(team, (double)(heads * (rows + MR)) * terms / 10);
  /* A tile is cut up only for threads that would have no head. */
  const qf_int tiles = max(ceil_div(rows, MR), team.threads / max(heads, 1));
  const qf_int parts = min(ceil_div(tasks, max(heads, 1)), tiles);
  p->grid = (qf_grid){.rows = rows,
                      .columns = 1,
                      .row_block = block_size(rows, parts, rows >= parts * MR ? MR : 1),
                      .column_block = 1};
  const qf_int floats = (MR + 1) * query_pitch(p) + MR * (score_pitch(p) + c->value_pitch);
  return (qf_work){.tasks = heads * blocks_in(&p->grid), .scratch_bytes = 4 * floats};
}

/* Up to MR rows of the grid, from `row` on. */
OUTLINED void attend_tile(const qf_cached_attention *p, qf_int sequence, qf_int head, qf_int row,
                          qf_int rows, float *queries) {
  const qf_blocks c = p->blocks;
  const qf_int pitch = score_pitch(p);
  float *const scores = queries + (MR + 1) * query_pitch(p), *const results = scores + MR * pitch;
  const float *masks[MR];
  qf_int outputs[MR];
  key_range own[MR], tile = {p->keys, 0};
  for (qf_int r = 0; r < rows; r++) {
    const qf_int token = (row + r) / p->group, h = head * p->group + (row + r) % p->group;
    const qf_int at = sequence * p->query_strides[0] + h * p->query_strides[1];
    load_turned(&p->query, at + token * p->query.pitch, c.key_size, &p->rotary, sequence, token,
                queries + r * query_pitch(p));
    outputs[r] = sequence * p->y_strides[0] + h * p->y_strides[1] + token * p->y.pitch;
    fetch_elements(&p->y, outputs[r], c.value_size);
    fetch_elements(&p->query, at + (token + ceil_div(MR, p->group)) * p->query.pitch, c.key_size);
    masks[r] = (const float *)p->mask;
    if (p->mask)
      masks[r] +=
          sequence * p->mask_strides[0] + h * p->mask_strides[1] + token * p->mask_strides[2];
    const int alike = r && (row + r) % p->group && masks[r] == masks[r - 1];
    const qf_int end = p->causal ? p->keys - p->queries + token + 1 : p->keys;
    own[r] = alike ? own[r - 1] : visible_keys(masks[r], end);
    tile = (key_range){min(tile.first, own[r].first), max(tile.end, own[r].end)};
  }

  void (*const multiply)(const product *, qf_int, qf_int) =
      c.compact ? rows_by_halves : rows_by_floats;
  const qf_int first = tile.first / QF_CACHE_BLOCK, end = ceil_div(tile.end, QF_CACHE_BLOCK);
  for (qf_int i = first; i < end; i++) {
    const product m = {.a = queries,
                       .a_pitch = query_pitch(p),
                       .b = cached_keys(&c, sequence, head, i),
                       .b_pitch = QF_CACHE_BLOCK,
                       .c = scores + i * QF_CACHE_BLOCK,
                       .c_pitch = pitch,
                       .k = c.key_size,
                       .ahead_pitch = cached_bytes(&c, QF_CACHE_BLOCK / AHEAD_STREAMS * c.key_size),
                       .ahead =
                           (uintptr_t)(i + 1 < end ? cached_keys(&c, sequence, head, i + 1)
                                                   : cached_values(&c, sequence, head, first))};
    multiply(&m, rows, min(QF_CACHE_BLOCK, tile.end - i * QF_CACHE_BLOCK));
  }

  for (qf_int r = 0; r < rows; r++)
    weigh_keys(scores + r * pitch, masks[r], vf_set(p->scale), own[r], tile);
  float totals[MR] = {0};
  for (qf_int key = tile.first; key < tile.end; key++)
    UNROLLED (r, MR) totals[r] += scores[min(r, rows - 1) * pitch + key];

  const uintptr_t next_head = (uintptr_t)cached_keys(&c, sequence, head + 1, first);
  fill_bytes(results, 0, 4 * rows * c.value_pitch);
  for (qf_int i = first; i < end; i++) {
    const qf_int from = max(tile.first, i * QF_CACHE_BLOCK);
    const product m = {
        .a = scores + from,
        .a_pitch = pitch,
        .b = cached_values(&c, sequence, head, i) +
             cached_bytes(&c, from % QF_CACHE_BLOCK * c.value_pitch),
        .b_pitch = c.value_pitch,
        .c = results,
        .c_pitch = c.value_pitch,
        .k = min(tile.end, (i + 1) * QF_CACHE_BLOCK) - from,
        .adds = 1,
        .ahead_pitch = cached_bytes(&c, QF_CACHE_BLOCK / AHEAD_STREAMS * c.value_pitch),
        .ahead = i + 1 < end ? (uintptr_t)cached_values(&c, sequence, head, i + 1) : next_head};
    multiply(&m, rows, c.value_size);
  }

  for (qf_int r = 0; r < rows; r++) {
    const vf share = vf_div(vf_set(1), at_least(vf_set(totals[r]), 1));
    for (qf_int i = 0; i < c.value_size; i += PANEL) {
      panel y = load_panel(results + r * c.value_pitch + i);
      EACH_VECTOR (v) y.v[v] = vf_mul(y.v[v], share);
      store_reals(&p->y, outputs[r] + i, c.value_size - i, y);
    }
  }
}

static int qf_run_cached_attention(const void *arguments, qf_task task) {
  const qf_cached_attention *p = (const qf_cached_attention *)arguments;
  const block b = block_of(&p->grid, task.index);
  for (qf_int row = b.row; row < b.row + b.rows; row += MR)
    attend_tile(p, b.group / p->blocks.heads, b.group % p->blocks.heads, row,
                min(MR, b.row + b.rows - row), (float *)task.scratch);
  return QF_OK;
}
