/* gemm.h for exported C, on 8-bit codes and constant weights. `s` is a constant copy of the
 * arguments without their pointers, which the compiler folds into the loops. There is one task.
 * Scratch: PAIRS_MR widened windows if that is the grid's `row_block`, then one window's codes if
 * there are `im2col_bytes`. Helium takes the windows as signed bytes, in the first half. */
#include "../microkernels/helium.h"

/* The codes that an output row reads: in the input, or gathered in `stage`. */
SPECIALIZED const uint8_t *window_codes(const qf_gemm *s, const uint8_t *input, size_t row,
                                        uint8_t *stage) {
  const qf_window *w = &s->window;
  if (!s->im2col_bytes) return input + row * (size_t)s->x.pitch;
  const size_t width = (size_t)w->out_width, height = (size_t)w->out_height;
  const qf_int left = (qf_int)(row % width) * w->stride_x - w->left;
  const qf_int image = (qf_int)(row / width / height);
  const int one_run = w->dilation_x == 1 && s->x.pitch == w->channels && left >= 0 &&
                      left + w->kernel_width <= w->width;
  qf_int y = (qf_int)(row / width % height) * w->stride_y - w->top;
  uint8_t *to = stage;
  for (qf_int i = 0; i < w->kernel_height; i++, y += w->dilation_y) {
    const int inside = (size_t)y < (size_t)w->height;
    const qf_int line = (image * w->height + y) * w->width;
    if (inside && one_run) {
      copy_codes(to, input + (line + left) * s->x.pitch, w->kernel_width * w->channels);
      to += w->kernel_width * w->channels;
      continue;
    }
    for (qf_int j = 0, x = left; j < w->kernel_width; j++, x += w->dilation_x, to += w->channels)
      if (inside && (size_t)x < (size_t)w->width)
        copy_codes(to, input + (line + x) * s->x.pitch, w->channels);
      else
        fill_bytes(to, s->x.zero_point, w->channels);
  }
  return stage;
}

/* A constant if all panels are whole. */
SPECIALIZED qf_int panel_width(const qf_gemm *s, qf_int column) {
  return s->columns % PANEL ? min(PANEL, s->columns - column) : PANEL;
}

/* The sums of `rows` rows of the panel that starts at a group's `column`. */
SPECIALIZED void finish_panel(const qf_gemm *s, const qf_gemm *p, vi *sums, const vi *channels,
                              qf_int row, qf_int rows, qf_int group, qf_int column) {
  const qf_int width = panel_width(s, column);
  const patch at = {.sums = (char *)sums,
                    .channels = (const char *)channels,
                    .row = row,
                    .rows = rows,
                    .lines = 1,
                    .line_pitch = 0,
                    .column = group * s->group_columns + column,
                    .width = width};
  const qf_epilogue *e = &p->epilogue;
  if (s->epilogue.y.type != QF_FLOAT32 || s->epilogue.activation.function != QF_IDENTITY ||
      e->residual.data) {
    finish(e, &at);
    return;
  }
  /* The steps of epilogue.h for a model's last layer, and for those with a scale for each row. */
  for (qf_int r = 0; r < rows; r++) {
    float *const y = (float *)e->y.data + (row + r) * s->epilogue.y.pitch + at.column;
    const vi zero_point = e->row_scales ? ((const vi *)e->row_zero_points)[row + r] : 0;
    const float row_scale = e->row_scales ? ((const float *)e->row_scales)[row + r] : 1;
    UNROLLED (c, width) {
      const channel_terms terms = terms_at(channels + c);
      const vi sum = sums[r * PANEL + c] - zero_point * channels[WEIGHT_SUMS * PANEL + c];
      y[c] = clamped(&s->epilogue, vf_from_int(sum) * terms.scale * row_scale + terms.bias) *
             terms.gain;
    }
  }
}

/* All of a group's columns, for `rows` rows from `row` on. Their `windows` are PAIRS_MR staged
 * rows, or one row of codes. */
SPECIALIZED void multiply_windows(const qf_gemm *s, const qf_gemm *p, const void *windows,
                                  qf_int group, qf_int row, int rows) {
  const qf_epilogue *e = &s->epilogue;
  const qf_int first_panel = group * ceil_div(s->columns, PANEL), first = group * s->group_columns;
  const vi *weights = (const vi *)p->weights + first_panel * s->k * PANEL;
  const vi *channels = (const vi *)channels_of(&p->epilogue, first_panel);
  const uint8_t *const residual = (const uint8_t *)p->epilogue.residual.data;
  uint8_t *y = (uint8_t *)p->epilogue.y.data + row * e->y.pitch + first;
  qf_int added = row * e->residual.pitch + first;
  for (qf_int column = 0; column < s->columns; column += PANEL) {
    const qf_int width = e->bounded ? panel_width(s, column) : PANEL;
    vi sums[PAIRS_MR * PANEL];
#if HELIUM
    int32x4_t tile[PAIRS_MR];
    float32x4_t reals[PAIRS_MR];
    if (rows == 1)
      tile[0] = multiply_one_row((const uint8_t *)windows, weights, s->k);
    else
      multiply_signed_rows((const int8_t *)windows, weights, s->k, tile);
    UNROLLED (r, rows) {
      const int32x4_t weight_sums = (int32x4_t)panel_term(channels, WEIGHT_SUMS);
      tile[r] = vmlaq_n_s32(tile[r], weight_sums, 128 - (int32_t)s->x.zero_point);
      reals[r] = vcvtq_f32_s32(tile[r]);
      if (!e->bounded) vstrwq_u32(sums + r * PANEL, (uint32x4_t)tile[r]);
    }
    if (e->bounded)
      write_codes(e, channels, rows, reals, residual, added + column, y + column, width);
#else
    if (rows == 1)
      multiply_row((const uint8_t *)windows, (int32_t)s->x.zero_point, weights, s->k, sums);
    UNROLL(1)
    for (qf_int c = 0; c < width; c++, y += e->bounded, added++) {
      vi tile[PAIRS_MR];
      if (rows == 1)
        tile[0] = sums[c];
      else
        multiply_tile((const pairs *)windows, weights + c, s->k, tile);
      const channel_terms terms = terms_at(channels + c);
      UNROLLED (r, rows)
        if (e->bounded)
          y[r * e->y.pitch] =
              requantized(e, terms, tile[r], residual, added + r * e->residual.pitch);
        else
          sums[r * PANEL + c] = tile[r];
    }
#endif
    if (!e->bounded) finish_panel(s, p, sums, channels, row, rows, group, column);
    weights += s->k * PANEL;
    channels += CHANNEL_PANELS * PANEL;
  }
}

SPECIALIZED void stage_window(const qf_gemm *s, const uint8_t *codes, qf_int r, pairs *tile) {
#if HELIUM
  copy_vectors((uint8_t *)tile + r * 4 * s->k, codes, 4 * s->k, 128);
#else
  UNROLL(4)
  for (qf_int i = 0; i < s->k; i++)
    tile[i * PAIRS_MR + r] = widen_codes(load_word(codes + 4 * i), (int32_t)s->x.zero_point);
#endif
}

SPECIALIZED int qf_run_fixed_gemm(const qf_gemm *s, const qf_gemm *p, char *scratch) {
  const int tiled = s->grid.row_block == PAIRS_MR;
  const qf_int tiled_rows = tiled ? s->rows / PAIRS_MR * PAIRS_MR : 0;
  pairs *const tile = (pairs *)scratch;
  uint8_t *const stage = (uint8_t *)(tile + tiled * PAIRS_MR * s->k);
  for (qf_int group = 0; group < s->groups; group++) {
    const uint8_t *const input = (const uint8_t *)p->x.data + group * s->group_inputs;
    for (qf_int row = 0; row < tiled_rows; row += PAIRS_MR) {
      UNROLL(1)
      for (qf_int r = 0; r < PAIRS_MR; r++)
        stage_window(s, window_codes(s, input, (size_t)(row + r), stage), r, tile);
      multiply_windows(s, p, tile, group, row, PAIRS_MR);
    }
    UNROLL(1)
    for (qf_int row = tiled_rows; row < s->rows; row++)
      multiply_windows(s, p, window_codes(s, input, (size_t)row, stage), group, row, 1);
  }
  return QF_OK;
}
