/* The first `picks` indices of a stable sort along the middle axis of a dense [outer, length,
 * inner] tensor. Candidates gather in a list, which is sorted and cut to `picks` whenever it is
 * full; its last entry then turns most of the rest away. Scratch: two such lists. */
#include "../microkernels/numbers.h"
#include "tasks.h"

typedef struct {
  uint64_t key;
  int64_t index;
} sort_entry;

/* An unsigned number that is ordered as the element is. Both zeros have one key. */
INLINE uint64_t sort_key(const qf_tensor *x, qf_int at) {
  const uint64_t middle = (uint64_t)1 << 63;
  if (x->type != QF_FLOAT32) return (uint64_t)integer_at(x, at) ^ middle;
  const union {
    float real;
    uint32_t bits;
  } word = {.real = real_at(x, at)};
  const uint32_t magnitude = word.bits & 0x7FFFFFFF;
  if (magnitude > 0x7F800000) return UINT64_MAX;
  return word.bits >> 31 ? middle - magnitude : middle + magnitude;
}

/* Merges ever longer runs, back and forth. The result is in `lists[0]`. */
INLINE void merge_sort(sort_entry *lists[2], qf_int n) {
  for (qf_int run = 1; run < n; run *= 2) {
    sort_entry *const from = lists[0];
    sort_entry *to = lists[1];
    lists[0] = to;
    lists[1] = from;
    for (qf_int start = 0; start < n; start += 2 * run) {
      const sort_entry *const middle = from + min(start + run, n);
      const sort_entry *const end = from + min(start + 2 * run, n);
      const sort_entry *left = from + start;
      const sort_entry *right = middle;
      while (left < middle && right < end) {
        const int overtakes = right->key < left->key;
        *to++ = *(overtakes ? right : left);
        right += overtakes;
        left += !overtakes;
      }
      while (left < middle) *to++ = *left++;
      while (right < end) *to++ = *right++;
    }
  }
}

INLINE qf_int sort_capacity(const qf_argsort *p) { return min(p->length, 2 * p->picks + 8); }

PREPARE qf_prepare_argsort(void *arguments, qf_team team) {
  qf_argsort *p = (qf_argsort *)arguments;
  const qf_int lines = p->outer * p->inner;
  const double cycles = (double)lines * (4.0 * (double)p->length + 100.0 * (double)p->picks);
  p->grid = split(lines, 1, wanted_tasks(team, cycles));
  return (qf_work){.tasks = blocks_in(&p->grid),
                   .scratch_bytes = 2 * sort_capacity(p) * (qf_int)sizeof(sort_entry)};
}

static int qf_run_argsort(const void *arguments, qf_task task) {
  const qf_argsort p = *(const qf_argsort *)arguments;
  const block b = block_of(&p.grid, task.index);
  const qf_int capacity = sort_capacity(&p);
  const uint64_t flip = p.descending ? UINT64_MAX : 0;
  sort_entry *lists[2] = {(sort_entry *)task.scratch, (sort_entry *)task.scratch + capacity};
  for (qf_int line = b.row; line < b.row + b.rows; line++) {
    const qf_int outer = line / p.inner;
    const qf_int inner = line % p.inner;
    uint64_t worst = UINT64_MAX;
    qf_int held = 0;
    for (qf_int i = 0; i < p.length; i++) {
      const uint64_t key = sort_key(&p.x, (outer * p.length + i) * p.inner + inner) ^ flip;
      if (key >= worst && held >= p.picks) continue;
      if (held == capacity) {
        merge_sort(lists, held);
        held = p.picks;
        worst = lists[0][held - 1].key;
      }
      lists[0][held++] = (sort_entry){.key = key, .index = i};
    }
    merge_sort(lists, held);
    for (qf_int i = 0; i < p.picks; i++)
      ((int64_t *)p.y)[(outer * p.picks + i) * p.inner + inner] = lists[0][i].index;
  }
  return QF_OK;
}
