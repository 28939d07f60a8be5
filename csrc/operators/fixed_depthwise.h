/* depthwise.h for exported C, with a bounded epilogue and no dilation along a line. `s` is as in
 * fixed_gemm.h. It takes one channel at a time, whose weights and terms stay in registers.
 * Scratch: that channel's inputs for `row_block` output lines, padded, as int16 lines of `span`. */
#include "../microkernels/pairs.h"

/* The most pairs of taps in a kernel. */
#define FIXED_DEPTHWISE_PAIRS 32

#define WIDENED_A_TURN 8

SPECIALIZED void widen_pixels(const qf_depthwise *s, const uint8_t *codes, qf_int n, int16_t *to) {
  UNROLL(8)
  for (qf_int x = 0; x < n; x++) to[x] = (int16_t)(codes[x * s->x.pitch] - s->x.zero_point);
}

SPECIALIZED void widen_lines(const qf_depthwise *s, const uint8_t *codes, qf_int lines,
                             int16_t *to) {
  const qf_int width = s->window.width, pitch = s->x.pitch;
  for (qf_int y = 0; y < lines; y++, to += s->span - width) {
    const uint8_t *from = codes + y * width * pitch;
    for (qf_int turn = 0; turn < width / WIDENED_A_TURN; turn++) {
      widen_pixels(s, from, WIDENED_A_TURN, to);
      from += WIDENED_A_TURN * pitch;
      to += WIDENED_A_TURN;
    }
    widen_pixels(s, from, width % WIDENED_A_TURN, to);
    to += width % WIDENED_A_TURN;
  }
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

SPECIALIZED int qf_run_fixed_depthwise(const qf_depthwise *s, const qf_depthwise *p,
                                       char *scratch) {
  const qf_window *w = &s->window;
  int16_t *const inputs = (int16_t *)scratch;
  for (qf_int image = 0; image < s->images; image++)
    for (qf_int line = 0; line < w->out_height; line += s->grid.row_block) {
      const qf_int lines = min(s->grid.row_block, w->out_height - line);
      const qf_int top = line * w->stride_y - w->top;
      const qf_int read = (lines - 1) * w->stride_y + (w->kernel_height - 1) * w->dilation_y + 1;
      const qf_int first = max(top, 0), inside = min(top + read, w->height) - first;
      const qf_int start = (image * w->height + first) * w->width * s->x.pitch;
      for (qf_int i = 0; i < read * s->span; i += 2) store_word(inputs + i, 0);
      for (qf_int channel = 0; channel < w->channels; channel++) {
        if (inside > 0)
          widen_lines(s, (const uint8_t *)p->x.data + start + channel, inside,
                      inputs + (first - top) * s->span + w->left);
        convolve_lines(s, p, inputs, (size_t)channel, (image * w->out_height + line) * w->out_width,
                       lines);
      }
    }
  return QF_OK;
}
