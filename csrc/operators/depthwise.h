/* Depthwise convolution. The grid is one image's output lines by channels, cut further into spans
 * of `span` pixels. For each panel of channels, the inputs are first spread into lanes, so that the
 * sums need no shuffles. With two `phases`, neighbouring outputs read the same lanes, and the odd
 * ones have weights of their own, moved by one tap.
 * Scratch: a block's sums, then its spread inputs. */
#include "../microkernels/epilogue.h"
#include "../microkernels/gemm.h"
#include "../microkernels/spread.h"
#include "tasks.h"

#define DEPTHWISE_PIXELS 4
#define DEPTHWISE_PATCH_BYTES (16 * 1024L)

/* Distances in the spread inputs, in bytes. `pixel` leads past as many outputs as there are phases.
 */
typedef struct {
  qf_int pixel, line, tap_x, tap_y, taps_x, taps_y, phases, odd_width;
} spread_layout;

/* For AVX2, GCC would load a vector again for each use, and the loads would set the pace. */
INLINE vi load_once(const char *from) {
  vi a = vi_load(from);
#if INT16_SUMS
  __asm__("" : "+x"(a));
#endif
  return a;
}

/* Neighbouring pixels of one line. The first is the patch's `row`. */
INLINE void depthwise_tile(int type, int pixels, const spread_layout s, const char *inputs,
                           const char *weights, const target *to, qf_int row, char *sums_to) {
  vi sums[DEPTHWISE_PIXELS][VECTORS];
  UNROLLED (i, DEPTHWISE_PIXELS)
    EACH_VECTOR (v) sums[i][v] = to->start[v];
  for (qf_int j = 0; j < s.taps_y; j++)
    for (qf_int k = 0; k < s.taps_x; k++, weights += s.phases * PANEL_BYTES) {
#ifdef PARTS_PAIRS
      if (type == QF_S16) {
        add_tap_pair(pixels, (int)s.phases, inputs + j * s.tap_y + k * s.tap_x, s.pixel, weights,
                     k == 0, (s.phases == 2 || s.odd_width) && k == s.taps_x - 1, sums);
        continue;
      }
#endif
      EACH_VECTOR (v) {
        const char *tap = inputs + j * s.tap_y + k * s.tap_x + v * VECTOR_BYTES;
        vi weight[2], lanes = to->start[v];
        UNROLLED (i, pixels) {
          if (i < s.phases) weight[i] = load_once(weights + i * PANEL_BYTES + v * VECTOR_BYTES);
          if (i % s.phases == 0) lanes = load_once(tap + i / s.phases * s.pixel);
          sums[i][v] = multiply_add(type, sums[i][v], lanes, weight[i % s.phases]);
        }
      }
    }
  if (type != QF_F32 && is_open(&to->requantizer))
    write_tile(&to->requantizer, row, pixels, sums);
  else
    store_tile(sums_to, pixels, sums);
}

INLINE void depthwise_lines(int type, const spread_layout s, const char *inputs,
                            const char *weights, const target *to, const patch *at) {
  for (qf_int line = 0; line < at->lines; line++) {
    const char *from = inputs + line * s.line;
    char *sums = at->sums + line * at->rows * PANEL_BYTES;
    qf_int row = line * at->line_pitch, left = at->rows;
    for (; left >= DEPTHWISE_PIXELS; left -= DEPTHWISE_PIXELS) {
      depthwise_tile(type, DEPTHWISE_PIXELS, s, from, weights, to, row, sums);
      from += DEPTHWISE_PIXELS / s.phases * s.pixel;
      sums += DEPTHWISE_PIXELS * PANEL_BYTES;
      row += DEPTHWISE_PIXELS;
    }
    UNROLLED (rest, DEPTHWISE_PIXELS)
      if (rest && rest == left) depthwise_tile(type, rest, s, from, weights, to, row, sums);
  }
}

/* Constant distances free the registers that addresses would take, so a 3x3 window gets them. */
INLINE void depthwise_phases(int type, qf_int phases, spread_layout s, const char *inputs,
                             const char *weights, const target *to, const patch *at) {
  const qf_int across = type == QF_U8S8 ? 1 : 2;
  const int dense = s.pixel == PANEL_BYTES && (across == 1 || s.tap_x == PANEL_BYTES);
  s.phases = phases;
  if (LANES > 1 && dense && s.taps_x == across && s.taps_y == 3) {
    s.pixel = s.tap_x = PANEL_BYTES;
    s.taps_x = across;
    s.taps_y = 3;
    depthwise_lines(type, s, inputs, weights, to, at);
  } else {
    if (phases == 2) s.pixel = PANEL_BYTES;
    depthwise_lines(type, s, inputs, weights, to, at);
  }
}

INLINE void depthwise_patch(int type, const qf_epilogue *e, const spread_layout *layout,
                            const char *inputs, const char *weights, const patch *given) {
  spread_layout s = *layout;
  const patch at = *given;
  target to;
  to.requantizer = requantizer_of(e, &at);
  starting_sums(e, at.channels, to.start);
  if (type == QF_F32) {
    s.phases = 1;
    depthwise_lines(type, s, inputs, weights, &to, &at);
  } else if (LANES > 1 && s.phases == 2) {
    depthwise_phases(type, 2, s, inputs, weights, &to, &at);
  } else {
    depthwise_phases(type, 1, s, inputs, weights, &to, &at);
  }
  if (!is_open(&to.requantizer)) finish(e, given);
}

/* Spreads a region, and computes its patch. */
OUTLINED void depthwise_region(const qf_depthwise *p, const spread_layout *s, const region *r,
                               char *inputs, const patch *at) {
  const qf_epilogue *e = &p->epilogue;
  const qf_int taps = s->taps_y * s->taps_x * s->phases;
  const char *weights = (const char *)p->weights + r->channel / PANEL * taps * PANEL_BYTES;
  (e->gemm_type == QF_F32 ? spread_reals : spread_codes)(p, r, inputs);
  if (e->gemm_type == QF_F32)
    depthwise_patch(QF_F32, e, s, inputs, weights, at);
  else if (e->gemm_type == DEPTHWISE_CODES)
    depthwise_patch(DEPTHWISE_CODES, e, s, inputs, weights, at);
  else if (DEPTHWISE_CODES != QF_S16)
    depthwise_patch(QF_S16, e, s, inputs, weights, at);
}

INLINE qf_int taps_per_lane(const qf_depthwise *p) {
  return p->epilogue.gemm_type == QF_F32 ? 1 : p->epilogue.gemm_type == QF_S16 ? 2 : 4;
}

/* All but the distances between lines, which depend on a patch's width. */
INLINE spread_layout spread_layout_of(const qf_depthwise *p) {
  const qf_window *w = &p->window;
  return (spread_layout){.pixel = p->phases * w->stride_x / p->spacing * PANEL_BYTES,
                         .tap_x = taps_per_lane(p) * w->dilation_x / p->spacing * PANEL_BYTES,
                         .taps_x = ceil_div(w->kernel_width, taps_per_lane(p)),
                         .taps_y = w->kernel_height,
                         .phases = p->phases,
                         .odd_width = w->kernel_width % 2};
}

INLINE qf_int spread_line_bytes(const spread_layout *s, qf_int pixels) {
  return (pixels - 1) / s->phases * s->pixel + (s->taps_x - 1) * s->tap_x + PANEL_BYTES;
}

INLINE qf_int lines_under(const qf_window *w, qf_int out_lines) {
  return (out_lines - 1) * w->stride_y + (w->kernel_height - 1) * w->dilation_y + 1;
}

INLINE qf_int depthwise_sums_bytes(const qf_depthwise *p) {
  return p->grid.row_block * p->span * PANEL_BYTES;
}

INLINE qf_int common_divisor(qf_int a, qf_int b) {
  while (b) {
    const qf_int rest = a % b;
    a = b;
    b = rest;
  }
  return a;
}

/* The spread inputs of a patch should stay in the first cache, with few lines read twice. */
PREPARE qf_prepare_depthwise(void *arguments, qf_team team) {
  qf_depthwise *p = (qf_depthwise *)arguments;
  const qf_window *w = &p->window;
  p->spacing = common_divisor(p->phases * w->stride_x, taps_per_lane(p) * w->dilation_x);
  p->span = block_size(w->out_width, ceil_div(w->out_width, LANES > 1 ? 28 : 8), LANES > 1 ? 4 : 1);
  const spread_layout s = spread_layout_of(p);
  const qf_int line_bytes = spread_line_bytes(&s, p->span), halo = lines_under(w, 1);
  const qf_int fitting = (DEPTHWISE_PATCH_BYTES / line_bytes - halo) / w->stride_y + 1;
  const qf_int down = ceil_div(w->out_height, LANES > 1 ? max(fitting, halo) : 2);
  const qf_int band = block_size(w->out_height, down, 1);
  const double outputs = (double)(p->images * w->out_height * w->out_width * w->channels);
  const qf_int tasks =
      wanted_tasks(team, outputs * (double)(w->kernel_height * w->kernel_width + 4) / 8);
  const qf_int across = ceil_div(tasks, p->images * ceil_div(w->out_height, band));
  p->grid = (qf_grid){.rows = w->out_height,
                      .columns = w->channels,
                      .row_block = band,
                      .column_block = block_size(w->channels, across, max(PANEL, 64))};
  occupy_threads(&p->grid, p->images, min(tasks, team.threads), 1, halo / 2);
  return (qf_work){.tasks = p->images * blocks_in(&p->grid),
                   .scratch_bytes =
                       depthwise_sums_bytes(p) + lines_under(w, p->grid.row_block) * line_bytes};
}

static int qf_run_depthwise(const void *arguments, qf_task task) {
  const qf_depthwise *p = (const qf_depthwise *)arguments;
  const qf_window *w = &p->window;
  const block b = block_of(&p->grid, task.index);
  char *const inputs = task.scratch + depthwise_sums_bytes(p);
  spread_layout s = spread_layout_of(p);
  region r;
  r.image = b.group;
  r.y = b.row * w->stride_y - w->top;
  r.lines = lines_under(w, b.rows);
  for (qf_int x = 0; x < w->out_width; x += p->span) {
    const qf_int pixels = min(p->span, w->out_width - x);
    const qf_int line_bytes = spread_line_bytes(&s, pixels);
    s.line = w->stride_y * line_bytes;
    s.tap_y = w->dilation_y * line_bytes;
    r.x = x * w->stride_x - w->left;
    r.pixels = line_bytes / PANEL_BYTES;
    for (r.channel = b.column; r.channel < b.column + b.columns; r.channel += PANEL) {
      const qf_int index = r.channel / PANEL;
      r.width = min(PANEL, w->channels - r.channel);
      const patch at = {task.scratch,
                        channels_of(&p->epilogue, index),
                        (b.group * w->out_height + b.row) * w->out_width + x,
                        pixels,
                        b.rows,
                        w->out_width,
                        r.channel,
                        r.width};
      depthwise_region(p, &s, &r, inputs, &at);
    }
  }
  return QF_OK;
}
