/* Convolutions, linear layers and matrix products. The grid is output pixels by one group's
 * output channels. With `gathered_bytes`, a task first copies its pixels' windows into rows of
 * that pitch; without, the input's own rows serve.
 * Scratch: a tile's width of sums for each row of a block, then the gathered rows, and one more. */
#include "epilogue.h"
#include "runs.h"

#define COLD_FLOATS (64 * 1024L)

/* Writes the window with the corner (y, x), where it reaches outside the image too. */
OUTLINED void gather_edge(const qf_gemm *p, const char *image, qf_int y, qf_int x, char *to) {
  const qf_window *w = &p->window;
  const qf_int size = size_of(p->x.type), bytes = w->channels * size;
  for (qf_int i = 0; i < w->kernel_height; i++, y += w->dilation_y)
    for (qf_int j = 0, at = x; j < w->kernel_width; j++, at += w->dilation_x, to += bytes)
      if (y < 0 || y >= w->height || at < 0 || at >= w->width)
        fill_bytes(to, p->x.zero_point, bytes);
      else
        copy_bytes(to, image + (y * w->width + at) * p->x.pitch * size, bytes);
}

INLINE void widen(int16_t *restrict to, const uint8_t *restrict codes, qf_int n, qf_int zero) {
  for (qf_int i = 0; i < n; i++) to[i] = (int16_t)(codes[i] - zero);
}

#define COPY_RUNS \
  for (qf_int i = 0; i < count; i++) copy_bytes(to + i * to_pitch, from + i * from_pitch, bytes)

/* The branches are alike, but in each the compiler knows how to copy: an image's runs are short. */
INLINE void copy_runs(char *to, qf_int to_pitch, const char *from, qf_int from_pitch, qf_int count,
                      qf_int bytes) {
  if (LANES > 1 && bytes >= 8 && bytes < 16)
    COPY_RUNS;
  else if (LANES > 1 && bytes >= 16 && bytes <= 32)
    COPY_RUNS;
  else
    COPY_RUNS;
}

#undef COPY_RUNS

OUTLINED void gather_rows(const qf_gemm *p, const char *input, const block *b, char *rows) {
  const qf_window w = p->window;
  const qf_int size = size_of(p->x.type), pixel = p->x.pitch * size, line = w.width * pixel;
  const qf_int pitch = p->gathered_bytes, zero_point = p->x.zero_point;
  const qf_int used = w.kernel_height * w.kernel_width * w.channels * size;
  const qf_int last_y = w.height - 1 - (w.kernel_height - 1) * w.dilation_y;
  const qf_int last_x = w.width - 1 - (w.kernel_width - 1) * w.dilation_x;
  const int wide = p->epilogue.dot == QF_WIDE,
            joined = w.dilation_x == 1 && p->x.pitch == w.channels;
  const qf_int runs = joined ? 1 : w.kernel_width, run = used / w.kernel_height / runs;
  char *const narrow = rows + b->rows * pitch;
  qf_int out_x = b->row % w.out_width, out_y = b->row / w.out_width % w.out_height;
  qf_int image = b->row / w.out_width / w.out_height * w.height * line;
  for (char *row = rows; row != narrow;) {
    const qf_int y = out_y * w.stride_y - w.top, x = out_x * w.stride_x - w.left;
    char *to = wide ? narrow : row;
    qf_int windows = 1;
    /* Bytes past the window meet zero weights, so they may hold anything. */
    if (y < 0 || y > last_y || x < 0 || x > last_x) {
      gather_edge(p, input + image, y, x, to);
    } else {
      if (!wide)
        windows = least(least((last_x - x) / w.stride_x + 1, w.out_width - out_x),
                        (narrow - row) / pitch);
      qf_int from = image + y * line + x * pixel;
      for (qf_int i = 0; i < w.kernel_height; i++, from += w.dilation_y * line)
        for (qf_int j = 0; j < runs; j++, to += run)
          copy_runs(to, pitch, input + from + j * w.dilation_x * pixel, w.stride_x * pixel, windows,
                    run);
    }
    if (wide) widen((int16_t *)row, (const uint8_t *)narrow, used, zero_point);
    row += windows * pitch;
    if ((out_x += windows) == w.out_width) {
      out_x = 0;
      if (++out_y == w.out_height) out_y = 0, image += w.height * line;
    }
  }
}

/* Has the product fetch a patch of a large float tensor meanwhile. For codes that gains nothing. */
INLINE void add_if_cold(product *m, const qf_gemm *p, const qf_tensor *t, const patch *at) {
  if (LANES == 1 || !t->data || t->type != QF_FLOAT32 || p->grid.rows * t->pitch < COLD_FLOATS)
    return;
  m->cold[m->cold_count++] =
      (cold_rows){(uintptr_t)element(t, at->row * t->pitch + at->column), 4 * t->pitch};
}

static int qf_run_gemm(const void *arguments, qf_task task) {
  const qf_gemm *p = (const qf_gemm *)arguments;
  const qf_epilogue *e = &p->epilogue;
  const block b = block_of(&p->grid, task.index);
  const qf_int panels = pieces(p->grid.columns, PANEL);
  const char *input = element(&p->x, b.group * p->group_inputs);
  product m;
  m.count = b.rows, m.step_bytes = 4, m.depth = p->depth;
  if (p->gathered_bytes) {
    char *rows = task.scratch + p->grid.row_block * TILE_PANELS * PANEL_BYTES;
    if (!has_rows(&p->grid, task, &b)) gather_rows(p, input, &b, rows);
    m.rows = rows, m.pitch_bytes = p->gathered_bytes;
  } else {
    m.pitch_bytes = p->x.pitch * size_of(p->x.type), m.rows = input + b.row * m.pitch_bytes;
  }
  for (qf_int first = b.column; first < b.column + b.columns; first += TILE_PANELS * PANEL) {
    const qf_int index = b.group * panels + first / PANEL;
    patch at[TILE_PANELS];
    m.panels = least(TILE_PANELS, pieces(b.column + b.columns - first, PANEL));
    m.weights = (const char *)p->weights + index * p->depth * PANEL_BYTES;
    for (qf_int j = 0, column = first; j < m.panels; j++, column += PANEL) {
      /* The matrices of a batch lie below each other, and share their scales. */
      at[j] = (patch){task.scratch + j * b.rows * PANEL_BYTES,
                      channels_of(e, p->group_rows ? column / PANEL : index + j),
                      b.group * p->group_rows + b.row,
                      b.rows,
                      1,
                      0,
                      b.group * p->group_columns + column,
                      least(PANEL, p->grid.columns - column)};
      starting_sums(e, at[j].channels, m.to[j].start);
      m.to[j].sums = at[j].sums, m.to[j].outlet = outlet_of(e, &at[j]);
    }
    m.cold_count = 0;
    add_if_cold(&m, p, &e->y, at);
    add_if_cold(&m, p, &e->residual, at);
    if (p->order)
      multiply_runs(&m, (const uint16_t *)p->order + index * (QF_LONGEST_RUN + p->depth));
    else if (e->dot == QF_BYTES)
      multiply_bytes(&m);
    else if (e->dot == QF_WIDE)
      multiply_wide(&m);
    else
      multiply_reals(&m);
    for (qf_int j = 0; j < m.panels; j++)
      if (e->dot != QF_BYTES || !is_open(&m.to[j].outlet)) finish(e, &at[j]);
  }
  return QF_OK;
}
