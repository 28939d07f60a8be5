/* Non-maximum suppression within each group of `length` boxes, which come best first.
 * Scratch: the kept boxes' four coordinates and their areas, each as a list of its own. */
#include "tasks.h"

/* Boxes are compared this many at a time, in a loop without an exit, which becomes vectors. */
#define NMS_BATCH 64

INLINE float shared_extent(float low, float high, float other_low, float other_high) {
  const float extent =
      (high < other_high ? high : other_high) - (low > other_low ? low : other_low);
  return extent > 0 ? extent : 0;
}

INLINE int is_suppressed(const qf_nms *p, const float box[5], const float *kept, qf_int count) {
  const qf_int n = p->length;
  int found = 0;
  for (qf_int first = 0; first < count && !found; first += NMS_BATCH) {
    const qf_int end = min(first + NMS_BATCH, count);
    for (qf_int i = first; i < end; i++) {
      const float shared = shared_extent(box[0], box[2], kept[i], kept[2 * n + i]) *
                           shared_extent(box[1], box[3], kept[n + i], kept[3 * n + i]);
      found |= shared / (kept[4 * n + i] + box[4] - shared) > p->threshold;
    }
  }
  return found;
}

PREPARE qf_prepare_nms(void *arguments, qf_team team) {
  qf_nms *p = (qf_nms *)arguments;
  const double cycles = (double)(p->groups * p->length) * (10 + 0.1 * (double)p->length);
  p->grid = split(p->groups, 1, wanted_tasks(team, cycles));
  return (qf_work){.tasks = blocks_in(&p->grid), .scratch_bytes = 5 * 4 * p->length};
}

static int qf_run_nms(const void *arguments, qf_task task) {
  const qf_nms p = *(const qf_nms *)arguments;
  const block b = block_of(&p.grid, task.index);
  float *const kept = (float *)task.scratch;
  for (qf_int group = b.row; group < b.row + b.rows; group++) {
    qf_int count = 0;
    for (qf_int at = group * p.length; at < (group + 1) * p.length; at++) {
      const float *const c = (const float *)p.boxes + 4 * at;
      const float box[5] = {c[0], c[1], c[2], c[3], (c[2] - c[0]) * (c[3] - c[1])};
      const int keeps = ((const uint8_t *)p.candidates)[at] && !is_suppressed(&p, box, kept, count);
      ((uint8_t *)p.y)[at] = (uint8_t)keeps;
      for (int k = 0; k < 5; k++) kept[k * p.length + count] = box[k];
      count += keeps;
    }
  }
  return QF_OK;
}
