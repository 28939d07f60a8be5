/* Depthwise convolution. The grid is one image's output lines by channels, cut further into spans
 * of `span` pixels. For each panel of channels, the inputs are first spread into 32-bit lanes,
 * every `spacing`-th pixel of a line: a float, or a code paired with the next tap's, so that one
 * multiplication serves two taps. 16-bit codes are made signed, by subtracting 32768.
 * Scratch: a block's sums, then its spread inputs. */
#include "../microkernels/epilogue.h"
#include "../microkernels/gemm.h"
#include "tasks.h"

#define DEPTHWISE_PIXELS 4
#define DEPTHWISE_PATCH_BYTES (20 * 1024L)

typedef struct {
  qf_int image, y, lines, x, pixels, channel, width;
} region;

INLINE void spread_pixel16(char *to, const char *first, const char *second) {
  const vi sign = vi_set(0x8000);
  EACH_VECTOR (v) {
    const vi low = vi_and(vi_add(vi_load_u16(first + 2 * v * LANES), sign), vi_set(0xFFFF));
    const vi high = vi_left(vi_add(vi_load_u16(second + 2 * v * LANES), sign), 16);
    vi_store(to + v * VECTOR_BYTES, vi_or(low, high));
  }
}

/* `size` is the bytes of a code, here and below. */
INLINE void spread_pixel(qf_int size, char *to, const char *first, const char *second) {
  if (size == 2) {
    spread_pixel16(to, first, second);
    return;
  }
#ifdef PAIRS_CODES
  vi_pair_codes(to, first, second);
#else
  EACH_VECTOR (v) {
    const vi high = vi_left(vi_load_u8(second + v * LANES), 16);
    vi_store(to + v * VECTOR_BYTES, vi_or(vi_load_u8(first + v * LANES), high));
  }
#endif
}

/* Pixels `j` to `end` of a line, which may lie outside it. Only `width` channels are read. */
INLINE void spread_edge(const qf_depthwise *p, qf_int size, const char *line, const char *padding,
                        qf_int x, qf_int j, qf_int end, qf_int width, char *to) {
  float spare[2][PANEL];
  for (x += j * p->spacing; j < end; j++, x += p->spacing) {
    const char *pair[2];
    UNROLLED (i, 2) {
      const qf_int at = x + i * p->window.dilation_x;
      const int inside = (size_t)at < (size_t)p->window.width;
      pair[i] = inside ? whole(line + at * p->x.pitch * size, width, size, spare[i]) : padding;
    }
    spread_pixel(size, to + j * PANEL_BYTES, pair[0], pair[1]);
  }
}

INLINE void spread_sized(const qf_depthwise *given, qf_int size, const region *area, char *to) {
  const qf_depthwise copy = *given, *p = &copy;
  const qf_window w = p->window;
  const region r = *area;
  const qf_int pitch = p->x.pitch * size, spacing = p->spacing;
  /* From `inner` to `outer`, both pixels of a pair are inside the line. */
  const qf_int inner = min(ceil_div(max(-r.x, 0), spacing), r.pixels);
  const qf_int outer =
      max(inner, min(ceil_div(max(w.width - w.dilation_x - r.x, 0), spacing), r.pixels));
  uint16_t zeros[PANEL];
  const char *const padding = (const char *)zeros;
  fill_zeros(zeros, &p->x, PANEL * size);
  for (qf_int y = r.y; y < r.y + r.lines; y++, to += r.pixels * PANEL_BYTES) {
    if (y < 0 || y >= w.height) {
      for (qf_int j = 0; j < r.pixels; j++)
        spread_pixel(size, to + j * PANEL_BYTES, padding, padding);
      continue;
    }
    const char *line =
        (char *)p->x.data + (r.image * w.height + y) * w.width * pitch + r.channel * size;
    /* A narrow panel may be read whole where the image goes on far enough. The rest is ignored. */
    if (r.width + (w.height - 1 - y) * w.width * p->x.pitch < PANEL) {
      spread_edge(p, size, line, padding, r.x, 0, r.pixels, r.width, to);
      continue;
    }
    spread_edge(p, size, line, padding, r.x, 0, inner, PANEL, to);
    for (qf_int j = inner, at = (r.x + j * spacing) * pitch; j < outer; j++, at += spacing * pitch)
      spread_pixel(size, to + j * PANEL_BYTES, line + at, line + at + w.dilation_x * pitch);
    spread_edge(p, size, line, padding, r.x, outer, r.pixels, PANEL, to);
  }
}

OUTLINED void spread_codes(const qf_depthwise *p, const region *area, char *to) {
  if (p->x.type == QF_UINT16)
    spread_sized(p, 2, area, to);
  else
    spread_sized(p, 1, area, to);
}

OUTLINED void spread_reals(const qf_depthwise *p, const region *r, char *to) {
  const qf_window *w = &p->window;
  for (qf_int y = r->y; y < r->y + r->lines; y++)
    for (qf_int j = 0, x = r->x; j < r->pixels; j++, x += p->spacing, to += PANEL_BYTES) {
      const qf_int index = ((r->image * w->height + y) * w->width + x) * p->x.pitch + r->channel;
      const int outside = y < 0 || y >= w->height || x < 0 || x >= w->width;
      store_panel(to, outside ? panel_of(vf_set(0)) : load_reals(&p->x, index, r->width));
    }
}

/* Distances in the spread inputs, in bytes. */
typedef struct {
  qf_int pixel, line, tap_x, tap_y, taps_x, taps_y;
} spread_layout;

/* The pixels from `x` on, in one line of a patch. */
INLINE void depthwise_tile(int type, int pixels, const spread_layout s, const gemm_block *p,
                           const patch *at, qf_int line, qf_int x) {
  const char *inputs = p->rows + line * s.line + x * s.pixel, *weights = p->weights;
  vi sums[DEPTHWISE_PIXELS][VECTORS];
  UNROLLED (i, DEPTHWISE_PIXELS)
    EACH_VECTOR (v) sums[i][v] = p->to->start[v];
  for (qf_int j = 0; j < s.taps_y; j++)
    for (qf_int k = 0; k < s.taps_x; k++, weights += PANEL_BYTES)
      EACH_VECTOR (v) {
        const vi weight = vi_load(weights + v * VECTOR_BYTES);
        const char *tap = inputs + j * s.tap_y + k * s.tap_x + v * VECTOR_BYTES;
        UNROLLED (i, pixels)
          sums[i][v] = multiply_add(type, sums[i][v], weight, vi_load(tap + i * s.pixel));
      }
  if (type == QF_S16 && is_open(&p->to->requantizer))
    write_tile(&p->to->requantizer, line * at->line_pitch + x, pixels, sums);
  else
    store_tile(at->sums + (line * at->rows + x) * PANEL_BYTES, pixels, sums);
}

INLINE void depthwise_lines(int type, const spread_layout s, const gemm_block *p, const patch *at) {
  for (qf_int line = 0; line < at->lines; line++) {
    qf_int x = 0;
    for (; x + DEPTHWISE_PIXELS <= at->rows; x += DEPTHWISE_PIXELS)
      depthwise_tile(type, DEPTHWISE_PIXELS, s, p, at, line, x);
    UNROLLED (rest, DEPTHWISE_PIXELS)
      if (rest && rest == at->rows - x) depthwise_tile(type, rest, s, p, at, line, x);
  }
}

OUTLINED void depthwise_patch(const qf_epilogue *e, const spread_layout *layout, const char *inputs,
                              const char *weights, const patch *given) {
  spread_layout s = *layout;
  const patch at = *given;
  gemm_block p;
  p.rows = inputs;
  p.weights = weights;
  p.to->requantizer = requantizer_of(e, &at);
  starting_sums(e, at.channels, p.to->start);
  if (e->gemm_type == QF_F32) {
    depthwise_lines(QF_F32, s, &p, &at);
  } else if (LANES > 1 && s.pixel == PANEL_BYTES && s.taps_x == 2 && s.taps_y == 3) {
    /* Constant distances free the registers that addresses would take. */
    s.pixel = PANEL_BYTES;
    s.taps_x = 2;
    s.taps_y = 3;
    depthwise_lines(QF_S16, s, &p, &at);
  } else if (LANES > 1 && s.pixel == PANEL_BYTES) {
    s.pixel = PANEL_BYTES;
    depthwise_lines(QF_S16, s, &p, &at);
  } else {
    depthwise_lines(QF_S16, s, &p, &at);
  }
  if (!is_open(&p.to->requantizer)) finish(e, given);
}

INLINE qf_int taps_per_lane(const qf_depthwise *p) {
  return p->epilogue.gemm_type == QF_F32 ? 1 : 2;
}

/* All but the distances between lines, which depend on a patch's width. */
INLINE spread_layout spread_layout_of(const qf_depthwise *p) {
  const qf_window *w = &p->window;
  return (spread_layout){.pixel = w->stride_x / p->spacing * PANEL_BYTES,
                         .tap_x = taps_per_lane(p) * w->dilation_x / p->spacing * PANEL_BYTES,
                         .taps_x = ceil_div(w->kernel_width, taps_per_lane(p)),
                         .taps_y = w->kernel_height};
}

INLINE qf_int spread_line_bytes(const spread_layout *s, qf_int pixels) {
  return (pixels - 1) * s->pixel + (s->taps_x - 1) * s->tap_x + PANEL_BYTES;
}

INLINE qf_int spread_lines(const qf_window *w, qf_int out_lines) {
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
  p->spacing = common_divisor(w->stride_x, taps_per_lane(p) * w->dilation_x);
  p->span = block_size(w->out_width, ceil_div(w->out_width, LANES > 1 ? 28 : 8), 1);
  const spread_layout s = spread_layout_of(p);
  const qf_int line_bytes = spread_line_bytes(&s, p->span), halo = spread_lines(w, 1);
  const qf_int fitting = (DEPTHWISE_PATCH_BYTES / line_bytes - halo) / w->stride_y + 1;
  const qf_int down = ceil_div(w->out_height, LANES > 1 ? max(fitting, halo) : 2);
  const qf_int band = block_size(w->out_height, down > 1 ? round_up(down, team.threads) : 1, 1);
  const double outputs = (double)(p->images * w->out_height * w->out_width * w->channels);
  const qf_int tasks =
      wanted_tasks(team, outputs * (double)(w->kernel_height * w->kernel_width + 4) / 8);
  const qf_int across = ceil_div(tasks, p->images * ceil_div(w->out_height, band));
  p->grid = (qf_grid){.rows = w->out_height,
                      .columns = w->channels,
                      .row_block = band,
                      .column_block = block_size(w->channels, across, max(PANEL, 64))};
  return (qf_work){.tasks = p->images * blocks_in(&p->grid),
                   .scratch_bytes = depthwise_sums_bytes(p) + spread_lines(w, band) * line_bytes};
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
  r.lines = spread_lines(w, b.rows);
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
      const char *weights = (const char *)p->weights + index * s.taps_y * s.taps_x * PANEL_BYTES;
      (taps_per_lane(p) == 1 ? spread_reals : spread_codes)(p, &r, inputs);
      depthwise_patch(&p->epilogue, &s, inputs, weights, &at);
    }
  }
  return QF_OK;
}
