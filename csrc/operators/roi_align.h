/* Pools boxes of channels-last images to bins. A bin's samples lie on a lattice, so their bilinear
 * weights are summed for each axis apart. Scratch: a weight for each line and for each column. */
#include "../microkernels/doubles.h"
#include "tasks.h"

/* The inputs along an axis that count in a bin. */
typedef struct {
  qf_int first, end;
} roi_span;

/* The box's two ends along the axis are `ends[0]` and `ends[2]`. */
INLINE roi_span bin_weights(const qf_roi_align *p, const float *ends, qf_int bin, qf_int bins,
                            qf_int size, float *weights) {
  const float shift = p->aligned ? 0.5f : 0.0f;
  const float start = ends[0] * p->scale - shift;
  const float extent = ends[2] * p->scale - shift - start;
  const float width = (p->aligned || extent > 1 ? extent : 1) / (float)bins;
  const qf_int adaptive = width > 0 ? (qf_int)-d_floor(-d_limit(width, (double)p->max_samples)) : 0;
  const qf_int samples = p->samples ? p->samples : adaptive;
  roi_span span = {.first = size, .end = 0};
  for (qf_int i = 0; i < size; i++) weights[i] = 0;
  for (qf_int i = 0; i < samples; i++) {
    const float place = start + (float)bin * width + ((float)i + 0.5f) * width / (float)samples;
    if (!(place >= -1 && place <= (float)size)) continue;
    const qf_int low = place > 0 ? min((qf_int)place, size - 1) : 0;
    const qf_int high = min(low + 1, size - 1);
    const float beyond = place > 0 && low < high ? place - (float)low : 0;
    weights[low] += (1 - beyond) / (float)samples;
    weights[high] += beyond / (float)samples;
    span.first = min(span.first, low);
    span.end = max(span.end, high + 1);
  }
  return span;
}

PREPARE qf_prepare_roi_align(void *arguments, qf_team team) {
  qf_roi_align *p = (qf_roi_align *)arguments;
  const qf_int bins = p->count * p->out_height * p->out_width;
  const double cycles = (double)bins * (200 + 4 * (double)p->channels);
  p->grid = split(bins, p->channels, wanted_tasks(team, cycles));
  return (qf_work){.tasks = blocks_in(&p->grid), .scratch_bytes = 4 * (p->height + p->width)};
}

static int qf_run_roi_align(const void *arguments, qf_task task) {
  const qf_roi_align p = *(const qf_roi_align *)arguments;
  const block b = block_of(&p.grid, task.index);
  float *const down = (float *)task.scratch;
  float *const across = down + p.height;
  for (qf_int bin = b.row; bin < b.row + b.rows; bin++) {
    const qf_int row = bin / p.out_width;
    const float *const box = (const float *)p.boxes + 5 * (row / p.out_height);
    if (!(box[0] >= 0 && (double)box[0] < (double)p.images)) return QF_BAD_INDEX;
    const roi_span lines =
        bin_weights(&p, box + 2, row % p.out_height, p.out_height, p.height, down);
    const roi_span pixels =
        bin_weights(&p, box + 1, bin % p.out_width, p.out_width, p.width, across);
    float *const y = (float *)p.y + bin * p.channels + b.column;
    for (qf_int c = 0; c < b.columns; c++) y[c] = 0;
    for (qf_int j = lines.first; j < lines.end; j++)
      for (qf_int i = pixels.first; i < pixels.end; i++) {
        const qf_int at = (((qf_int)box[0] * p.height + j) * p.width + i) * p.x.pitch + b.column;
        const float *const x = (const float *)p.x.data + at;
        const float weight = down[j] * across[i];
        for (qf_int c = 0; c < b.columns; c++) y[c] += x[c] * weight;
      }
  }
  return QF_OK;
}
