/* Exact integer Winograd F(4x4, 3x3): 36 products for 16 outputs instead of 144. The grid is tiles
 * of 4x4 outputs by output channels. docs/arithmetic.md derives it. A tile of 16-bit codes is
 * transformed as two, its high bytes and its low.
 * With S16_PAIRED, `column_terms` has a panel for each panel of weights.
 * Scratch: 36 planes of sums for each of TILE_PANELS, 36 of transformed inputs, a tile's outputs,
 * the rows' terms and a padding pixel.
 * Planes are a panel longer than they need be, so that they fall into different cache sets. */
#include "../microkernels/bytes.h"
#include "../microkernels/table.h"
#include "tasks.h"

#if WINOGRAD

#define INVERSE_OF_9 0x38E38E39 /* modulo 2^32 */
#define TILE_SUMS_BYTES (16 * PANEL_BYTES)
#define WINOGRAD_INPUT_BYTES (256 * 1024L)

typedef struct {
  qf_int image, y, x;
} corner;

INLINE corner corner_of(const qf_window *w, qf_int tile) {
  const qf_int across = ceil_div(w->out_width, 4), down = ceil_div(w->out_height, 4);
  const corner c = {tile / across / down, tile / across % down * 4, tile % across * 4};
  return c;
}

INLINE void next_corner(const qf_window *w, corner *c) {
  if ((c->x += 4) < w->out_width) return;
  c->x = 0;
  if ((c->y += 4) >= w->out_height) {
    c->y = 0;
    c->image++;
  }
}

INLINE void transform_inputs(const vi d[6], vi t[6]) {
  const vi a = vs_sub(d[4], vs_left(d[2], 2)), b = vs_sub(d[3], vs_left(d[1], 2));
  const vi c = vs_sub(d[4], d[2]), e = vs_sub(d[3], d[1]), twice = vs_add(e, e);
  t[0] = vs_add(vs_left(vs_sub(d[0], d[2]), 2), c);
  t[1] = vs_add(a, b);
  t[2] = vs_sub(a, b);
  t[3] = vs_add(c, twice);
  t[4] = vs_sub(c, twice);
  t[5] = vs_sub(vs_sub(d[5], d[3]), vs_add(twice, twice));
}

INLINE void transform_sums(const vi m[6], vi t[4]) {
  const vi a = vi_add(m[1], m[2]), b = vi_sub(m[1], m[2]);
  const vi c = vi_add(m[3], m[4]), d = vi_sub(m[3], m[4]), twice = vi_add(d, d);
  t[0] = vi_add(vi_add(m[0], a), c);
  t[1] = vi_add(b, twice);
  t[2] = vi_add(a, vi_left(c, 2));
  t[3] = vi_add(b, vi_left(vi_add(twice, m[5]), 2));
}

/* A vector of 8-bit codes, or of one byte of 16-bit ones, as int16. */
INLINE vi load_bytes(const char *pixel, qf_int channel, qf_int size, int which) {
  if (size == 1) return vs_load_u8(pixel + channel);
  const vi codes = vi_load(pixel + 2 * channel);
  return vi_and(which == HIGH_BYTE ? vi_right(codes, 8) : codes, vi_set(0x00FF00FF));
}

/* Where each of a tile's inputs is. Most tiles lie inside the image, and need no check. */
INLINE void find_pixels(const qf_winograd *p, corner c, const char *padding,
                        const char *pixels[6][6]) {
  const qf_window *w = &p->window;
  const qf_int y = c.y - w->top, x = c.x - w->left, pixel = p->x.pitch * size_of(p->x.type);
  const qf_int line = w->width * pixel, first = (c.image * w->height + y) * line + x * pixel;
  const char *const input = (const char *)p->x.data;
  if (y >= 0 && y + 6 <= w->height && x >= 0 && x + 6 <= w->width) {
    UNROLLED (i, 6)
      UNROLLED (j, 6) pixels[i][j] = input + first + i * line + j * pixel;
    return;
  }
  for (qf_int i = 0; i < 6; i++)
    UNROLLED (j, 6) {
      const int inside = (size_t)(y + i) < (size_t)w->height && (size_t)(x + j) < (size_t)w->width;
      pixels[i][j] = inside ? input + (first + i * line + j * pixel) : padding;
    }
}

INLINE void transform_tile(const char *pixels[6][6], qf_int channels, qf_int size, int which,
                           char *to, qf_int plane) {
  for (qf_int next = 0; next < channels; next += 2 * LANES) {
    const qf_int channel = min(next, channels - 2 * LANES);
    vi halfway[6][6], d[6], t[6];
    for (int j = 0; j < 6; j++) {
      UNROLLED (i, 6) d[i] = load_bytes(pixels[i][j], channel, size, which);
      transform_inputs(d, t);
      UNROLLED (i, 6) halfway[i][j] = t[i];
    }
    char *out = to + 2 * channel;
    for (int i = 0; i < 6; i++) {
      transform_inputs(halfway[i], t);
      UNROLLED (j, 6) vi_store(out, t[j]), out += plane;
    }
  }
}

OUTLINED void winograd_inputs(const qf_winograd *p, corner c, const char *padding, char *to,
                              qf_int plane) {
  const qf_int channels = p->window.channels;
  const char *pixels[6][6];
  find_pixels(p, c, padding, pixels);
  if (p->x.type == QF_UINT16) {
    transform_tile(pixels, channels, 2, HIGH_BYTE, to, plane);
    transform_tile(pixels, channels, 2, LOW_BYTE, to + 2 * channels, plane);
  } else {
    transform_tile(pixels, channels, 1, LOW_BYTE, to, plane);
  }
}

/* The transforms leave 576 times the sum, modulo 2^32. Returns whether it wrote the outputs
 * themselves, and not the patch's sums. */
OUTLINED int winograd_outputs(const qf_epilogue *e, const char *sums, qf_int plane,
                              const vi start[VECTORS], const patch *given) {
  const patch at = *given;
  const requantizer o = requantizer_of(e, &at);
  const int direct = is_open(&o) && at.rows == 4;
  vi halfway[4][VECTORS][6], m[6], t[4], line[4][VECTORS];
  for (int j = 0; j < 6; j++)
    EACH_VECTOR (v) {
      UNROLLED (i, 6) m[i] = vi_load(sums + (6 * i + j) * plane + v * VECTOR_BYTES);
      transform_sums(m, t);
      UNROLLED (i, 4) halfway[i][v][j] = t[i];
    }
  for (qf_int i = 0; i < at.lines; i++) {
    EACH_VECTOR (v) {
      transform_sums(halfway[i][v], t);
      UNROLLED (j, 4)
        line[j][v] = vi_add(vi_right(vi_mul(t[j], vi_set(INVERSE_OF_9)), 6), start[v]);
    }
    if (direct)
      write_tile(&o, i * at.line_pitch, 4, line);
    else /* The next line overwrites the pixels past the image. */
      store_tile(at.sums + i * at.rows * PANEL_BYTES, 4, line);
  }
  return direct;
}

/* One panel of a block, from its planes of sums to the output. */
INLINE void finish_tiles(const qf_winograd *p, const block *b, qf_int column, const char *sums,
                         qf_int plane, char *outputs) {
  const qf_window *w = &p->window;
  const char *channels = channels_of(&p->epilogue, column / PANEL);
  vi start[VECTORS];
  starting_sums(&p->epilogue, channels, start);
  corner c = corner_of(w, b->row);
  for (qf_int tile = 0; tile < b->rows; tile++, next_corner(w, &c)) {
    const patch at = {outputs,
                      channels,
                      (c.image * w->out_height + c.y) * w->out_width + c.x,
                      min(4, w->out_width - c.x),
                      min(4, w->out_height - c.y),
                      w->out_width,
                      column,
                      min(PANEL, p->grid.columns - column)};
    const char *from = sums + tile * sums_per_output(&p->x) * PANEL_BYTES;
    if (winograd_outputs(&p->epilogue, from, plane, start, &at)) continue;
    if (p->epilogue.joined) {
      patch low = at;
      low.sums += TILE_SUMS_BYTES;
      winograd_outputs(&p->epilogue, from + PANEL_BYTES, plane, start, &low);
      join_sums(&at, TILE_SUMS_BYTES, p->x.zero_point);
    }
    finish(&p->epilogue, &at);
  }
}

/* In bytes: the size of each plane, and where each part of the scratch starts. */
typedef struct {
  qf_int sum_plane, input_plane, inputs, outputs, row_terms, padding, end;
} winograd_scratch;

INLINE winograd_scratch winograd_scratch_of(const qf_winograd *p, qf_int block_rows) {
  const qf_window *w = &p->window;
  const qf_int parts = sums_per_output(&p->x);
  const qf_int tiles = parts * block_rows;
  winograd_scratch s;
  s.sum_plane = (tiles | 1) * PANEL_BYTES;
  s.input_plane = round_up(tiles * 2 * w->channels, 2 * PANEL_BYTES) + PANEL_BYTES;
  s.inputs = TILE_PANELS * 36 * s.sum_plane;
  s.outputs = s.inputs + 36 * s.input_plane;
  s.row_terms = s.outputs + parts * TILE_SUMS_BYTES;
  s.padding = s.row_terms + 36 * 4 * tiles;
  s.end = s.padding + parts * w->channels;
  return s;
}

PREPARE qf_prepare_winograd(void *arguments, qf_team team) {
  qf_winograd *p = (qf_winograd *)arguments;
  const qf_window *w = &p->window;
  const qf_int tiles = p->images * ceil_div(w->out_height, 4) * ceil_div(w->out_width, 4);
  const qf_int fitting = WINOGRAD_INPUT_BYTES / (72 * w->channels);
  const qf_int parts = sums_per_output(&p->x);
  const qf_int down = ceil_div(parts * tiles, min(max(fitting, 4 * MR), 5 * MR));
  const qf_int rows =
      min(block_size(tiles, down > 1 ? round_up(down, team.threads) : 1, MR), tiles);
  const double cycles = 1.44 * (double)(parts * tiles * p->out_channels) * (double)w->channels;
  const qf_int across = ceil_div(wanted_tasks(team, cycles), ceil_div(tiles, rows));
  p->epilogue.joined = p->x.type == QF_UINT16;
  p->grid = (qf_grid){.rows = tiles,
                      .columns = p->out_channels,
                      .row_block = rows,
                      .column_block = block_size(p->out_channels, across, TILE_PANELS * PANEL)};
  return (qf_work){.tasks = blocks_in(&p->grid), .scratch_bytes = winograd_scratch_of(p, rows).end};
}

static int qf_run_winograd(const void *arguments, qf_task task) {
  const qf_winograd *p = (const qf_winograd *)arguments;
  const qf_window *w = &p->window;
  const block b = block_of(&p->grid, task.index);
  const qf_int parts = sums_per_output(&p->x);
  const winograd_scratch s = winograd_scratch_of(p, b.rows);
  const qf_int sum_plane = s.sum_plane, input_plane = s.input_plane;
  char *const inputs = task.scratch + s.inputs, *const outputs = task.scratch + s.outputs;
  char *const padding = task.scratch + s.padding;
  const int fresh = !has_rows(&p->grid, task, &b);
  if (fresh) {
    corner c = corner_of(w, b.row);
    fill_zeros(padding, &p->x, parts * w->channels);
    for (qf_int tile = 0; tile < b.rows; tile++, next_corner(w, &c))
      winograd_inputs(p, c, padding, inputs + parts * tile * 2 * w->channels, input_plane);
  }

  gemm_block m;
  m.count = parts * b.rows;
  m.pitch_bytes = 2 * w->channels;
  m.step_bytes = 4;
  m.k = w->channels / 2;
  UNROLLED (j, TILE_PANELS)
    EACH_VECTOR (v) m.to[j].start[v] = vi_set(0);
  m.weights = (const char *)p->weights + b.column / PANEL * 36 * m.k * PANEL_BYTES;
  for (qf_int column = b.column; column < b.column + b.columns; column += TILE_PANELS * PANEL) {
    m.panels = min(TILE_PANELS, ceil_div(b.column + b.columns - column, PANEL));
    for (int i = 0; i < 36; i++, m.weights += TILE_PANELS * m.k * PANEL_BYTES) {
      m.rows = inputs + i * input_plane;
      UNROLLED (j, TILE_PANELS) m.to[j].sums = task.scratch + (36 * j + i) * sum_plane;
      if (microkernels[QF_S16_PAIRED].run && p->column_terms) {
        int32_t *const row_terms = (int32_t *)(task.scratch + s.row_terms) + i * m.count;
        const char *terms =
            (const char *)p->column_terms + (36 * column + i * TILE_PANELS * PANEL) * 4;
        if (fresh && column == b.column) find_row_terms(&m, row_terms);
        m.row_terms = row_terms;
        UNROLLED (j, TILE_PANELS)
          EACH_VECTOR (v) m.to[j].start[v] = vi_load(terms + j * PANEL_BYTES + v * VECTOR_BYTES);
      }
      microkernels[p->epilogue.gemm_type].run(&m);
    }
    for (qf_int j = 0; j < m.panels; j++)
      finish_tiles(p, &b, column + j * PANEL, task.scratch + 36 * j * sum_plane, sum_plane,
                   outputs);
  }
  return QF_OK;
}

#else
#define qf_prepare_winograd 0
#define qf_run_winograd 0
#endif
