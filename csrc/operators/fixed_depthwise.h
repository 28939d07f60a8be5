/* depthwise.h for exported C, with a bounded epilogue and no dilation along a line. `s` is as in
 * fixed_gemm.h. It takes one channel at a time, whose weights and terms stay in registers, or on
 * Helium a panel. Each input is read once, so the output may take its place: see export/c/fixed.py.
 * Scratch: that channel's inputs for `row_block` output lines, padded, as int16 lines of `span`.
 * Helium fills the same bytes with fewer lines of a panel's codes. */
#include "../microkernels/helium.h"

/* The most pairs of taps in a kernel. */
#define FIXED_DEPTHWISE_PAIRS 32

#define STAGED_A_TURN 8

SPECIALIZED qf_int lines_read(const qf_window *w, qf_int lines) {
  return (lines - 1) * w->stride_y + (w->kernel_height - 1) * w->dilation_y + 1;
}

SPECIALIZED qf_int staged_bytes(int wide) { return wide ? PANEL : 2; }

/* How many output lines the scratch has the inputs for. */
SPECIALIZED qf_int band_lines(const qf_depthwise *s, int wide) {
  const qf_window *w = &s->window;
  const qf_int fitting = lines_read(w, s->grid.row_block) * 2 / staged_bytes(wide);
  return min((fitting + w->stride_y - lines_read(w, 1)) / w->stride_y, w->out_height);
}

SPECIALIZED void pad_lines(const qf_depthwise *s, int wide, qf_int lines, char *to) {
  const vi zeros = wide ? (vi)s->x.zero_point * 0x01010101 : 0;
  for (qf_int i = 0; i < lines * s->span * staged_bytes(wide); i += 4) store_word(to + i, zeros);
}

SPECIALIZED void stage_pixels(const qf_depthwise *s, int wide, const uint8_t *codes, qf_int n,
                              char *to) {
  UNROLL(8)
  for (qf_int x = 0; x < n; x++)
    if (wide)
      store_word(to + x * PANEL, load_word(codes + x * s->x.pitch));
    else
      ((int16_t *)to)[x] = (int16_t)(codes[x * s->x.pitch] - s->x.zero_point);
}

SPECIALIZED void stage_line(const qf_depthwise *s, int wide, const uint8_t *codes, char *to) {
  for (qf_int turn = 0; turn < s->window.width / STAGED_A_TURN; turn++) {
    stage_pixels(s, wide, codes, STAGED_A_TURN, to);
    codes += STAGED_A_TURN * s->x.pitch;
    to += STAGED_A_TURN * staged_bytes(wide);
  }
  stage_pixels(s, wide, codes, s->window.width % STAGED_A_TURN, to);
}

/* One channel of `lines` output lines, the first of which starts at the output's `row`. */
SPECIALIZED void convolve_lines(const qf_depthwise *s, const qf_depthwise *p, const int16_t *inputs,
                                size_t channel, qf_int row, qf_int lines) {
  const qf_window *w = &s->window;
  const qf_epilogue *e = &s->epilogue;
  const qf_int across = ceil_div(w->kernel_width, 2), count = w->kernel_height * across;
  const qf_int panel_index = (qf_int)(channel / PANEL), column = (qf_int)(channel % PANEL);
  const vi *const packed = (const vi *)p->weights + panel_index * count * PANEL + column;
  const channel_terms terms = terms_at((const vi *)channels_of(&p->epilogue, panel_index) + column);
  const uint8_t *const residual = (const uint8_t *)p->epilogue.residual.data;
  uint8_t *y = (uint8_t *)p->epilogue.y.data + row * e->y.pitch + channel;
  qf_int added = row * e->residual.pitch + (qf_int)channel;
  vi weights[FIXED_DEPTHWISE_PAIRS];
  UNROLL(8)
  for (qf_int i = 0; i < count; i++) weights[i] = packed[i * PANEL];
  for (qf_int line = 0; line < lines; line++) {
    const int16_t *taps = inputs + line * w->stride_y * s->span;
    UNROLL(3)
    for (qf_int x = 0; x < w->out_width; x++) {
      vi sum = 0;
      UNROLL(5)
      for (qf_int i = 0; i < w->kernel_height; i++) {
        UNROLL(3)
        for (qf_int j = 0; j < across; j++) {
          const vi pair = load_word(taps + i * w->dilation_y * s->span + 2 * j);
          sum = vi_dot16(sum, pair, weights[i * across + j]);
        }
        LOAD_AFTER(taps, sum);
      }
      *y = requantized(e, terms, sum, residual, added);
      taps += w->stride_x;
      y += e->y.pitch;
      added += e->residual.pitch;
    }
  }
}

#if HELIUM
SPECIALIZED int suits_helium(const qf_depthwise *s) {
  const qf_window *w = &s->window;
  return w->kernel_height * round_up(w->kernel_width, 2) <= HELIUM_TAPS && band_lines(s, 1) > 0;
}

/* What the tiles of a panel share, and where the next one reads and writes. */
typedef struct {
  float32x4_t start;
  const float *taps;
  const vi *channels;
  const uint8_t *inputs, *residual;
  uint8_t *y;
  qf_int added;
} panel_cursor;

SPECIALIZED void convolve_pixels(const qf_depthwise *s, panel_cursor *c, int pixels) {
  const qf_window *w = &s->window;
  const qf_epilogue *e = &s->epilogue;
  float32x4_t sums[HELIUM_PIXELS];
  UNROLLED (i, pixels) sums[i] = c->start;
  UNROLL(3)
  for (qf_int i = 0; i < w->kernel_height; i++) {
    HOLD_LOADS();
    add_line_of_taps(w, c->inputs + i * w->dilation_y * s->span * PANEL,
                     c->taps + i * round_up(w->kernel_width, 2) * PANEL, pixels, sums);
  }
  HOLD_LOADS();
  write_codes(e, c->channels, pixels, sums, c->residual, c->added, c->y, PANEL);
  c->inputs += pixels * w->stride_x * PANEL;
  c->y += pixels * e->y.pitch;
  c->added += pixels * e->residual.pitch;
}

/* convolve_lines for the panel that starts at `channel`. */
SPECIALIZED void convolve_panel(const qf_depthwise *s, const qf_depthwise *p, const uint8_t *inputs,
                                qf_int channel, qf_int row, qf_int lines) {
  const qf_window *w = &s->window;
  const qf_int count = w->kernel_height * ceil_div(w->kernel_width, 2);
  float taps[HELIUM_TAPS * PANEL];
  panel_cursor c;
  c.taps = taps;
  c.channels = (const vi *)channels_of(&p->epilogue, (qf_int)((size_t)channel / PANEL));
  c.start = float_taps((const vi *)p->weights + channel * count, count, c.channels,
                       (int32_t)s->x.zero_point, taps);
  c.residual = (const uint8_t *)p->epilogue.residual.data;
  c.y = (uint8_t *)p->epilogue.y.data + row * s->epilogue.y.pitch + channel;
  c.added = row * s->epilogue.residual.pitch + channel;
  for (qf_int line = 0; line < lines; line++) {
    c.inputs = inputs + line * w->stride_y * s->span * PANEL;
    UNROLL(1)
    for (qf_int i = 0; i < w->out_width / HELIUM_PIXELS; i++) convolve_pixels(s, &c, HELIUM_PIXELS);
    if (w->out_width % HELIUM_PIXELS) convolve_pixels(s, &c, (int)w->out_width % HELIUM_PIXELS);
  }
}
#else
#define suits_helium(s) 0
#define convolve_panel(s, p, inputs, channel, row, lines) (void)0
#endif

/* Stages the inputs of one channel, or with `wide` of a panel, for the band that starts at the
 * output's `line`. Lines that the band before also read move up, and are not read again. */
SPECIALIZED void stage_band(const qf_depthwise *s, int wide, const uint8_t *codes, qf_int line,
                            qf_int lines, char *to) {
  const qf_window *w = &s->window;
  const qf_int band = band_lines(s, wide), line_bytes = s->span * staged_bytes(wide);
  const qf_int shared = max(lines_read(w, 1) - w->stride_y, 0);
  qf_int y = line * w->stride_y - w->top;
  const qf_int end = y + lines_read(w, lines);
  if (band < w->out_height && line) {
    copy_codes((uint8_t *)to, (uint8_t *)to + band * w->stride_y * line_bytes, shared * line_bytes);
    to += shared * line_bytes;
    y += shared;
  }
  for (; y < end; y++, to += line_bytes)
    if ((size_t)y < (size_t)w->height)
      stage_line(s, wide, codes + y * w->width * s->x.pitch, to + w->left * staged_bytes(wide));
    else if (band < w->out_height)
      pad_lines(s, wide, 1, to);
}

/* The channels from `first` to `end`, one at a time or by panels. */
SPECIALIZED void convolve_channels(const qf_depthwise *s, const qf_depthwise *p, int wide,
                                   qf_int first, qf_int end, char *scratch) {
  const qf_window *w = &s->window;
  const qf_int band = band_lines(s, wide);
  if (first == end) return;
  pad_lines(s, wide, lines_read(w, band), scratch);
  for (qf_int image = 0; image < s->images; image++)
    for (qf_int channel = first; channel < end; channel += wide ? PANEL : 1) {
      const qf_int start = image * w->height * w->width * s->x.pitch + channel;
      for (qf_int line = 0; line < w->out_height; line += band) {
        const qf_int lines = min(band, w->out_height - line);
        const qf_int row = (image * w->out_height + line) * w->out_width;
        stage_band(s, wide, (const uint8_t *)p->x.data + start, line, lines, scratch);
        if (wide)
          convolve_panel(s, p, (const uint8_t *)scratch, channel, row, lines);
        else
          convolve_lines(s, p, (const int16_t *)scratch, (size_t)channel, row, lines);
      }
    }
}

SPECIALIZED int qf_run_fixed_depthwise(const qf_depthwise *s, const qf_depthwise *p,
                                       char *scratch) {
  const qf_int channels = s->window.channels, wide = suits_helium(s) ? channels / PANEL * PANEL : 0;
  convolve_channels(s, p, 1, 0, wide, scratch);
  convolve_channels(s, p, 0, wide, channels, scratch);
  return QF_OK;
}
