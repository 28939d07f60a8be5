/* Writes tokens' keys and values into a cache, from the position `start` on. A cache is a list of
 * blocks of QF_CACHE_BLOCK tokens. In a block, each head has its keys as [size, token] and then
 * its values as [token, value_pitch], which are the layouts that attention multiplies by.
 * A task writes one head of one block. Scratch: two heads of floats. */
#ifndef QF_CACHE_H
#define QF_CACHE_H

#include "../microkernels/halves.h"
#include "../microkernels/rotary.h"
#include "tasks.h"

INLINE qf_int cached_bytes(const qf_blocks *c, qf_int items) {
  return items * (c->compact ? 2 : 4);
}

INLINE char *cached_keys(const qf_blocks *c, qf_int sequence, qf_int head, qf_int index) {
  return (char *)c->data + 4 * (sequence * c->batch_stride + index * c->block_stride) +
         cached_bytes(c, head * QF_CACHE_BLOCK * (c->key_size + c->value_pitch));
}

INLINE char *cached_values(const qf_blocks *c, qf_int sequence, qf_int head, qf_int index) {
  return cached_keys(c, sequence, head, index) + cached_bytes(c, QF_CACHE_BLOCK * c->key_size);
}

INLINE void store_cached(const qf_blocks *c, char *to, qf_int index, panel x, vf *peak) {
  if (c->compact)
    store_halves(to + 2 * index, x, peak);
  else
    store_panel(to + 4 * index, x);
}

/* One token's key is a column of its block. */
INLINE void store_key(const qf_blocks *c, char *keys, qf_int place, const float *key, vf *peak) {
  for (qf_int i = 0; i < c->key_size; i += PANEL) {
    const qf_int first = i * QF_CACHE_BLOCK + place, n = min(PANEL, c->key_size - i);
    uint16_t halves[PANEL];
    if (c->compact) {
      store_halves(halves, load_panel(key + i), peak);
      for (qf_int j = 0; j < n; j++) ((uint16_t *)keys)[first + j * QF_CACHE_BLOCK] = halves[j];
    } else {
      for (qf_int j = 0; j < n; j++) ((float *)keys)[first + j * QF_CACHE_BLOCK] = key[i + j];
    }
  }
}

INLINE qf_int written_blocks(const qf_cache *p) {
  return ceil_div(p->start + p->tokens, QF_CACHE_BLOCK) - p->start / QF_CACHE_BLOCK;
}

PREPARE qf_prepare_cache(void *arguments, qf_team team) {
  const qf_cache *p = (const qf_cache *)arguments;
  (void)team;
  return (qf_work){.tasks = p->batch * p->blocks.heads * written_blocks(p),
                   .scratch_bytes = 2 * 4 * round_up(p->blocks.key_size, PANEL)};
}

static int qf_run_cache(const void *arguments, qf_task task) {
  const qf_cache *p = (const qf_cache *)arguments;
  const qf_blocks c = p->blocks;
  const qf_int count = written_blocks(p), index = p->start / QF_CACHE_BLOCK + task.index % count;
  const qf_int head = task.index / count % c.heads, sequence = task.index / count / c.heads;
  char *const keys = cached_keys(&c, sequence, head, index);
  char *const values = cached_values(&c, sequence, head, index);
  float *const key = (float *)task.scratch;
  const qf_int before = p->start - index * QF_CACHE_BLOCK;
  vf peak = vf_set(0);
  /* Attention multiplies by the keys of the whole block, and litter could be slow. */
  if (before <= 0) fill_bytes(keys, 0, values - keys);
  for (qf_int place = max(before, 0); place < min(before + p->tokens, QF_CACHE_BLOCK); place++) {
    const qf_int token = place - before;
    const qf_int key_at = sequence * p->key_strides[0] + head * p->key_strides[1];
    const qf_int value_at = sequence * p->value_strides[0] + head * p->value_strides[1];
    fetch_elements(&p->key, key_at + (token + 2) * p->key.pitch, c.key_size);
    fetch_elements(&p->value, value_at + (token + 2) * p->value.pitch, c.value_size);
    load_turned(&p->key, key_at + token * p->key.pitch, c.key_size, &p->rotary, sequence, token,
                key);
    store_key(&c, keys, place, key, &peak);
    for (qf_int i = 0; i < c.value_size; i += PANEL)
      store_cached(
          &c, values, place * c.value_pitch + i,
          load_channels(&p->value, value_at + token * p->value.pitch + i, c.value_size - i), &peak);
  }
  return has_overflowed(peak) ? QF_OVERFLOW : QF_OK;
}

#endif
