/* Samples channels-last images or volumes at points. `ops/sampling.py` takes the same steps.
 * `sizes` and a point's coordinates start with the fastest axis. */
#include "../microkernels/doubles.h"
#include "../microkernels/weighted_sum.h"
#include "tasks.h"

/* Along one axis, the inputs that a point reads. `outside` is zero, or NaN if the point is. */
typedef struct {
  int count;
  qf_int index[4];
  float weight[4], outside;
} grid_taps;

INLINE float grid_edge(const qf_grid_sample *p) { return p->align_corners ? 0.0f : 0.5f; }

INLINE float padded_position(const qf_grid_sample *p, float position, qf_int size) {
  const float last = (float)(size - 1);
  if (p->padding == QF_ZEROS) return position;
  if (p->padding == QF_REFLECTION) {
    const float twice = 2 * (last + 2 * grid_edge(p));
    const float period = twice > 1 ? twice : 1;
    const float distance = (float)d_abs(position + grid_edge(p));
    const float rest = distance - (float)d_floor(distance / period) * period;
    position = (rest < period - rest ? rest : period - rest) - grid_edge(p);
  }
  return position < 0 ? 0 : position > last ? last : position;
}

INLINE void add_tap(grid_taps *taps, float place, float weight, qf_int size) {
  if (place >= 0 && (double)place < (double)size) {
    taps->index[taps->count] = (qf_int)place;
    taps->weight[taps->count++] = weight;
  } else {
    taps->outside += 0 * weight;
  }
}

INLINE float cubic_weight(float distance) {
  if (distance > 1) return ((-0.75f * distance + 3.75f) * distance - 6) * distance + 3;
  return (1.25f * distance - 2.25f) * distance * distance + 1;
}

INLINE void find_taps(const qf_grid_sample *p, float coordinate, qf_int size, grid_taps *taps) {
  float position = (coordinate + 1) * ((float)(size - 1) / 2 + grid_edge(p)) - grid_edge(p);
  if (p->mode != QF_CUBIC) position = padded_position(p, position, size);
  const float first = (float)d_floor(position);
  taps->count = 0;
  taps->outside = 0;
  if (p->mode == QF_NEAREST) {
    add_tap(taps, (float)d_round(position), 1, size);
  } else if (p->mode == QF_LINEAR) {
    add_tap(taps, first, 1 - (position - first), size);
    add_tap(taps, first + 1, position - first, size);
  } else {
    for (int offset = -1; offset <= 2; offset++) {
      const float place = first + (float)offset;
      const float weight = cubic_weight((float)d_abs(position - place));
      add_tap(taps, padded_position(p, place, size), weight, size);
    }
  }
}

PREPARE qf_prepare_grid_sample(void *arguments, qf_team team) {
  qf_grid_sample *p = (qf_grid_sample *)arguments;
  const qf_int points = p->images * p->points;
  const double cycles = (double)points * (80 + 2 * (double)p->channels);
  p->grid = split(points, p->channels, wanted_tasks(team, cycles));
  return (qf_work){.tasks = blocks_in(&p->grid)};
}

static int qf_run_grid_sample(const void *arguments, qf_task task) {
  const qf_grid_sample p = *(const qf_grid_sample *)arguments;
  const block b = block_of(&p.grid, task.index);
  grid_taps taps[3];
  int64_t offsets[4 * 4 * 4];
  float weights[4 * 4 * 4];
  taps[2].count = 0;
  taps[2].outside = 0;
  add_tap(&taps[2], 0, 1, 1); /* An image is a volume of one plane. */
  for (qf_int point = b.row; point < b.row + b.rows; point++) {
    const float *const coordinates = (const float *)p.coordinates + point * p.rank;
    for (qf_int a = 0; a < p.rank; a++) find_taps(&p, coordinates[a], p.sizes[a], &taps[a]);
    const qf_int first_plane = point / p.points * p.sizes[2];
    weighted_rows rows = {.offsets = offsets, .weights = weights, .count = 0};
    for (int k = 0; k < taps[2].count; k++)
      for (int j = 0; j < taps[1].count; j++) {
        const qf_int line = (first_plane + taps[2].index[k]) * p.sizes[1] + taps[1].index[j];
        for (int i = 0; i < taps[0].count; i++, rows.count++) {
          offsets[rows.count] = (line * p.sizes[0] + taps[0].index[i]) * p.x.pitch;
          weights[rows.count] = taps[2].weight[k] * taps[1].weight[j] * taps[0].weight[i];
        }
      }
    const float outside = taps[0].outside + taps[1].outside + taps[2].outside;
    weighted_sum((float *)p.y + point * p.channels + b.column, (const float *)p.x.data + b.column,
                 rows, outside, b.columns);
  }
  return QF_OK;
}
