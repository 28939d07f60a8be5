/* Convolutions, linear layers and matrix products. The grid is output pixels by one group's
 * output channels. With `im2col_bytes`, a task first copies its pixels' windows into rows of
 * that pitch; without, the input's own rows serve. Of 16-bit codes, the rows of a block's high
 * bytes come first, and then those of its low bytes. With `whole_codes` they are made signed
 * instead, and multiplied as int16. With `live`, a byte for each row, only the
 * rows where it is set need be computed. An `overlay` leaves the others as they are.
 * Scratch: a tile's width of sums for each row, the im2col rows, windows to be converted, then
 * the norms and proofs of spans, or Arm's interleaved rows. 4-bit weights are expanded into
 * panels that follow the sums. */
#include "../microkernels/bytes.h"
#include "../microkernels/gemm_nibbles.h"
#include "../microkernels/gemm_sparse.h"
#include "../microkernels/table.h"
#include "gemv.h"
#include "tasks.h"

#define STAGED_BYTES 2048
#define COLD_FLOATS (64 * 1024L)
/* The part of each cache that an operand may fill. */
#define FIRST_LEVEL_BYTES (16 * 1024L)
#define SECOND_LEVEL_BYTES (256 * 1024L)

/* How many rows of the product each output takes. */
INLINE qf_int gemm_parts(const qf_gemm *p) { return p->whole_codes ? 1 : sums_per_output(&p->x); }

/* Writes the window with the corner (y, x), where it reaches outside the image too. */
OUTLINED void im2col_edge(const qf_gemm *p, const char *image, qf_int y, qf_int x, char *to) {
  const qf_window w = p->window;
  const qf_int size = size_of(p->x.type), bytes = w.channels * size, pixel = p->x.pitch * size;
  /* The taps from `first` to `end` of each line are inside. */
  const qf_int first = x < 0 ? min(ceil_div(-x, w.dilation_x), w.kernel_width) : 0;
  const qf_int end = min(ceil_div(max(w.width - x, 0), w.dilation_x), w.kernel_width);
  const qf_int together = w.dilation_x * pixel == bytes ? end - first : 1;
  fill_zeros(to, &p->x, w.kernel_height * w.kernel_width * bytes);
  for (qf_int i = 0; i < w.kernel_height; i++, y += w.dilation_y, to += w.kernel_width * bytes)
    for (qf_int j = first; j < end && y >= 0 && y < w.height; j += together)
      copy_bytes(to + j * bytes, image + (y * w.width + x + j * w.dilation_x) * pixel,
                 together * bytes);
}

/* Subtracts 32768 from each code. It writes whole panels. */
INLINE void make_signed(char *to, const char *codes, qf_int n) {
  float spare[PANEL];
  for (qf_int i = 0; i < n; i += PANEL) {
    const char *from = whole(codes + 2 * i, n - i, 2, spare);
    vi halves[VECTORS / 2];
    UNROLLED (v, VECTORS / 2) halves[v] = vi_load(from + v * VECTOR_BYTES);
    UNROLLED (v, VECTORS / 2)
      vi_store(to + 2 * i + v * VECTOR_BYTES, vi_xor(halves[v], vi_set(SIGNS_OF_HALVES)));
  }
}

INLINE void widen(int16_t *restrict to, const uint8_t *restrict codes, qf_int n, qf_int zero) {
  for (qf_int i = 0; i < n; i++) to[i] = (int16_t)(codes[i] - zero);
}

INLINE int converts_windows(const qf_gemm *p) {
  return p->epilogue.gemm_type == QF_S16 || p->x.type == QF_UINT16;
}

/* How many windows are gathered as they are, and then converted in one go. */
INLINE qf_int staged_windows(const qf_gemm *p) {
  if (!converts_windows(p)) return 0;
  return LANES > 1 ? ceil_div(STAGED_BYTES, p->im2col_bytes) : 1;
}

/* The codes that fill an im2col row, with its padding. */
INLINE qf_int codes_in_row(const qf_gemm *p) {
  return p->epilogue.gemm_type == QF_S16 ? p->im2col_bytes / 2 : p->im2col_bytes;
}

/* Writes `n` codes into a block's rows, in the form that the microkernel multiplies. */
OUTLINED void convert(const qf_gemm *p, const block *b, char *to, const char *codes, qf_int n) {
  const int widened = p->epilogue.gemm_type == QF_S16;
  if (LANES > 1 && p->whole_codes)
    make_signed(to, codes, n);
  else if (p->x.type == QF_UINT16)
    split_bytes(to, to + b->rows * p->im2col_bytes, (const uint16_t *)codes, n, widened);
  else
    widen((int16_t *)to, (const uint8_t *)codes, n, p->x.zero_point);
}

/* The im2col of a layer whose windows are the input's rows. */
OUTLINED void convert_rows(const qf_gemm *p, const char *input, const block *b, char *rows) {
  const qf_int n = p->window.channels;
  const qf_int pitch = p->x.pitch * size_of(p->x.type);
  const qf_int together = p->x.pitch == n && codes_in_row(p) == n ? b->rows : 1;
  for (qf_int i = 0; i < b->rows; i += together)
    convert(p, b, rows + i * p->im2col_bytes, input + (b->row + i) * pitch, together * n);
}

#define COPY_RUNS(copy, n) \
  for (qf_int i = 0; i < count; i++) copy(to + i * to_pitch, from + i * from_pitch, n)

/* An image's runs are short. One move may go past their end, by up to the `room` that later runs
 * will fill. The other branches are alike, but in each the compiler knows how to copy. */
INLINE void copy_runs(char *to, qf_int to_pitch, const char *from, qf_int from_pitch, qf_int count,
                      qf_int bytes, qf_int room) {
#if LANES > 1
  if (bytes <= 16 && bytes + room >= 16)
    COPY_RUNS(memcpy, 16);
  else if (bytes <= 32 && bytes + room >= 32)
    COPY_RUNS(memcpy, 32);
  else if (bytes >= 8 && bytes < 16)
    COPY_RUNS(copy_bytes, bytes);
  else if (bytes >= 16 && bytes <= 32)
    COPY_RUNS(copy_bytes, bytes);
  else
#endif
    COPY_RUNS(copy_bytes, ((void)room, bytes));
}

#undef COPY_RUNS

OUTLINED void im2col(const qf_gemm *p, const char *input, const block *b, char *rows) {
  const qf_window w = p->window;
  const qf_int size = size_of(p->x.type), pixel = p->x.pitch * size, line = w.width * pixel;
  const qf_int pitch = p->im2col_bytes;
  const qf_int staged = staged_windows(p);
  const qf_int to_pitch = staged ? codes_in_row(p) * size : pitch;
  const qf_int used = w.kernel_height * w.kernel_width * w.channels * size;
  const qf_int last_y = w.height - 1 - (w.kernel_height - 1) * w.dilation_y;
  const qf_int last_x = w.width - 1 - (w.kernel_width - 1) * w.dilation_x;
  const int joined = w.dilation_x == 1 && p->x.pitch == w.channels;
  const qf_int runs = joined ? 1 : w.kernel_width, run = used / w.kernel_height / runs;
  char *const end = rows + b->rows * pitch;
  char *const stage = rows + gemm_parts(p) * b->rows * pitch;
  qf_int out_x = b->row % w.out_width, out_y = b->row / w.out_width % w.out_height;
  qf_int image = b->row / w.out_width / w.out_height * w.height * line;
  for (char *row = rows; row != end;) {
    const qf_int y = out_y * w.stride_y - w.top, x = out_x * w.stride_x - w.left;
    char *to = staged ? stage : row;
    qf_int windows = 1;
    /* Bytes past the window meet zero weights, so they may hold anything. */
    if (y < 0 || y > last_y || x < 0 || x > last_x) {
      im2col_edge(p, input + image, y, x, to);
    } else {
      windows = min(min((last_x - x) / w.stride_x + 1, w.out_width - out_x), (end - row) / pitch);
      if (staged) windows = min(windows, staged);
      qf_int from = image + y * line + x * pixel;
      for (qf_int i = 0; i < w.kernel_height; i++, from += w.dilation_y * line)
        for (qf_int j = 0; j < runs; j++, to += run)
          copy_runs(to, to_pitch, input + from + j * w.dilation_x * pixel, w.stride_x * pixel,
                    windows, run, used - (i * runs + j + 1) * run);
    }
    if (staged) convert(p, b, row, stage, windows * codes_in_row(p));
    row += windows * pitch;
    if ((out_x += windows) == w.out_width) {
      out_x = 0;
      if (++out_y == w.out_height) {
        out_y = 0;
        image += w.height * line;
      }
    }
  }
}

/* Has the microkernel fetch a patch of a large float tensor meanwhile. For codes that gains
 * nothing. */
INLINE void add_if_cold(gemm_block *m, const qf_gemm *p, const qf_tensor *t, const patch *at) {
  if (LANES == 1 || p->epilogue.joined || !t->data || t->type != QF_FLOAT32 ||
      p->grid.rows * t->pitch < COLD_FLOATS)
    return;
  m->cold[m->cold_count++] =
      (cold_rows){(uintptr_t)element(t, at->row * t->pitch + at->column), 4 * t->pitch};
}

INLINE int multiplies_bytes(const qf_epilogue *e) {
  return microkernels[e->gemm_type].packing.kr == 4;
}

INLINE int takes_spans(const qf_epilogue *e) {
  return INT16_SUMS && (e->gemm_type == QF_U8S8_SPANS || e->gemm_type == QF_U8S8_SHALLOW);
}

/* Four panels of codes are a cache line. Where their weights are few enough to stay near, a tile
 * writes them one after the other, so that no line of the output is fetched more than once. */
INLINE qf_int panels_at_once(const qf_gemm *p) {
  const qf_epilogue *e = &p->epilogue;
  return takes_spans(e) && e->bounded && p->k <= 128 ? SPAN_PANELS : TILE_PANELS;
}

INLINE qf_int gemm_expanded_bytes(const qf_gemm *p) {
  if (!has_nibbles(&p->nibbles)) return 0;
  return panels_at_once(p) * p->k * PANEL_BYTES + EXPANSION_SLACK + place_bytes(p->k);
}

INLINE qf_int gemm_sums_bytes(const qf_gemm *p) {
  return gemm_parts(p) * p->grid.row_block * panels_at_once(p) * PANEL_BYTES +
         gemm_expanded_bytes(p);
}

INLINE qf_int gemm_im2col_bytes(const qf_gemm *p) {
  const qf_int rows = gemm_parts(p) * (p->grid.row_block + staged_windows(p));
  return round_up(rows * p->im2col_bytes, PANEL_BYTES) + p->whole_codes * PANEL_BYTES;
}

/* A thread that goes through the columns meets all rows again and again, so it measures them all
 * at its first task. */
INLINE qf_int measured_rows(const qf_gemm *p) {
  return p->grid.columns_first ? p->rows : p->grid.row_block;
}

INLINE qf_int gemm_spans_bytes(const qf_gemm *p) {
  if (!takes_spans(&p->epilogue)) return 0;
  const qf_int rows = p->grid.row_block, sparse = p->skips_zeros ? sparse_bytes(rows) : 0;
  return norm_bytes(measured_rows(p), p->k) + max(proof_bytes(rows, p->k), sparse);
}

/* Returns whether the rows are sparse. Those need no norms. */
INLINE int measure_block(const qf_gemm *p, qf_task task, const block *b, gemm_block *m) {
  char *const norms = task.scratch + gemm_sums_bytes(p) + gemm_im2col_bytes(p);
  const qf_int all = p->grid.columns_first, before = all ? b->row : 0;
  m->peaks = (const char *)p->peaks;
  const int sparse = p->skips_zeros && is_sparse(m);
  if (all ? task.previous < 0 || p->groups > 1 : !sparse && !has_rows(&p->grid, task, b))
    measure_rows(m->rows - before * m->pitch_bytes, all ? p->rows : b->rows, m->pitch_bytes, p->k,
                 p->x.zero_point, norms);
  m->norms = norms + norm_bytes(before, p->k);
  m->scratch = norms + norm_bytes(measured_rows(p), p->k);
  return sparse;
}

INLINE qf_int gemm_interleaved_bytes(const qf_gemm *p) {
  if (!reads_interleaved(p->epilogue.gemm_type)) return 0;
  return interleaved_bytes(gemm_parts(p) * p->grid.row_block, p->k);
}

INLINE void interleave_block(const qf_gemm *p, qf_task task, const block *b, gemm_block *m) {
  char *const rows = task.scratch + gemm_sums_bytes(p) + gemm_im2col_bytes(p);
  if (!has_rows(&p->grid, task, b)) interleave_rows(m->rows, m->count, m->pitch_bytes, p->k, rows);
  m->rows = rows;
}

/* Small weights stay in cache while blocks of rows pass; large ones pass the rows once. */
INLINE qf_grid gemm_grid(const qf_gemm *p, qf_team team) {
  const qf_packing packing = microkernels[p->epilogue.gemm_type].packing;
  const qf_int rows = p->rows, columns = p->columns, row_bytes = 4 * p->k, mr = packing.mr;
  const qf_int parts = gemm_parts(p);
  qf_grid grid = {.rows = rows, .columns = columns};
  if (LANES == 1) { /* A microcontroller has no cache to block for, and little memory. */
    grid.row_block = min(rows, 2 * mr / parts);
    grid.column_block = round_up(columns, PANEL);
    return grid;
  }
  /* Each block of rows expands 4-bit weights anew, so larger blocks pay. */
  const qf_int thirds = has_nibbles(&p->nibbles) ? 4 : 3;
  const qf_int fitting = columns * row_bytes <= SECOND_LEVEL_BYTES && !has_nibbles(&p->nibbles)
                             ? min(max(60, FIRST_LEVEL_BYTES / (row_bytes + columns)),
                                   FIRST_LEVEL_BYTES / (parts * row_bytes))
                             : min(200, SECOND_LEVEL_BYTES / (parts * row_bytes)) * thirds / 3;
  const double outputs = (double)p->groups * (double)(parts * rows * columns);
  const double cycles = gemm_cycles(p->epilogue.gemm_type, outputs * (double)(p->k * packing.kr));
  const qf_int wanted = wanted_tasks(team, cycles + outputs / 2);
  const qf_int tasks = ceil_div(wanted, p->groups);
  qf_int down = ceil_div(rows, max(fitting, 4 * mr / parts));
  if (rows >= columns && down * p->groups > 1) down = round_up(down, team.threads);
  grid.row_block = min(block_size(rows, down, mr), rows);
  down = ceil_div(rows, grid.row_block);
  const qf_int width = panels_at_once(p) * PANEL;
  const int plenty = down * ceil_div(columns, width) >= 4 * team.threads;
  grid.column_block = block_size(columns, ceil_div(tasks, down), plenty ? width : packing.nr);
  occupy_threads(&grid, p->groups, min(wanted, team.threads), mr, mr);
  /* Threads share out the larger operand. An im2col serves neighbouring tasks, if it can, and so
   * does a block of rows where all of them would not stay in cache. */
  grid.columns_first = !p->im2col_bytes && !reads_interleaved(p->epilogue.gemm_type) &&
                       columns > rows && rows * row_bytes <= SECOND_LEVEL_BYTES;
  return grid;
}

/* With `skips_zeros`, sparse rows go to gemm_sparse.h, in wide blocks. Where those are too few to
 * share out, the step does without. */
INLINE void widen_blocks(qf_gemm *p, qf_team team) {
  qf_grid wide = p->grid;
  wide.column_block = round_up(wide.column_block, QF_SPARSE_PANELS * PANEL);
  const qf_int tasks = blocks_in(&wide);
  if (takes_spans(&p->epilogue) && (tasks % team.threads == 0 || tasks >= 4 * team.threads))
    p->grid = wide;
  else
    p->skips_zeros = 0;
}

/* With `direct`, the input's rows are the windows, and serve if they need no widening or padding.
 */
PREPARE qf_prepare_gemm(void *arguments, qf_team team) {
  qf_gemm *p = (qf_gemm *)arguments;
  const qf_int terms = p->window.kernel_height * p->window.kernel_width * p->window.channels;
  /* For a few rows, reading the weights takes longer than multiplying in any way. */
  if (takes_spans(&p->epilogue) && p->rows < 4) p->epilogue.gemm_type = QF_U8S8;
  p->k = ceil_div(terms, microkernels[p->epilogue.gemm_type].packing.kr);
  const int direct = p->direct && 4 * p->k == terms * size_of(p->x.type) && !converts_windows(p);
  p->epilogue.joined = gemm_parts(p) > 1;
  /* Rows a large power of two apart would share cache sets. */
  p->im2col_bytes = direct ? 0 : 4 * p->k + 64 * (p->k % 128 == 0);
  if (is_gemv(p)) return prepare_gemv(p, team);
  if (p->epilogue.gemm_type == QF_U8S8 && p->rows >= 4 && microkernels[QF_U8S8_LANES].run) {
    const int matrix = microkernels[QF_U8S8_MATRIX].run && has_nibbles(&p->nibbles);
    p->epilogue.gemm_type = matrix && terms % 8 == 0 ? QF_U8S8_MATRIX : QF_U8S8_LANES;
  }
  p->grid = gemm_grid(p, team);
  if (INT16_SUMS && p->skips_zeros) widen_blocks(p, team);
  return (qf_work){.tasks = p->groups * blocks_in(&p->grid),
                   .scratch_bytes = gemm_sums_bytes(p) + gemm_im2col_bytes(p) +
                                    gemm_spans_bytes(p) + gemm_interleaved_bytes(p)};
}

/* The microkernel for half a panel, where a type has one. */
INLINE void (*half_microkernel(qf_int type))(const gemm_block *) {
  if (VECTORS != 2) return 0;
  if (microkernels[type].run == gemm_u8s8) return gemm_u8s8_half;
  return microkernels[type].run == gemm_s16 ? gemm_s16_half : 0;
}

/* The block's panels from `index` on, as the microkernel reads them. */
INLINE const char *panels_from(const qf_gemm *p, qf_task task, qf_int index, const gemm_block *m) {
  if (!has_nibbles(&p->nibbles)) return (const char *)p->weights + index * p->k * PANEL_BYTES;
  char *const expanded = task.scratch + gemm_sums_bytes(p) - gemm_expanded_bytes(p);
  const int matrix = p->epilogue.gemm_type == QF_U8S8_MATRIX;
  if (INT16_SUMS && m->order)
    expand_in_order(&p->nibbles, index * PANEL, m->order, expanded);
  else
    (matrix ? expand_matrix_panels : expand_panels)(&p->nibbles, index * PANEL, m->panels,
                                                    expanded);
  return expanded;
}

OUTLINED void multiply_block(const qf_gemm *p, qf_task task, const block b) {
  const qf_epilogue *e = &p->epilogue;
  const qf_int panels = ceil_div(p->grid.columns, PANEL);
  const char *input = element(&p->x, b.group * p->group_inputs);
  gemm_block m;
  m.count = gemm_parts(p) * b.rows;
  m.step_bytes = 4;
  m.k = p->k;
  if (p->im2col_bytes) {
    char *rows = task.scratch + gemm_sums_bytes(p);
    if (!has_rows(&p->grid, task, &b))
      (p->direct && converts_windows(p) ? convert_rows : im2col)(p, input, &b, rows);
    m.rows = rows;
    m.pitch_bytes = p->im2col_bytes;
  } else {
    m.pitch_bytes = p->x.pitch * size_of(p->x.type);
    m.rows = input + b.row * m.pitch_bytes;
  }
  const int sparse = takes_spans(e) && measure_block(p, task, &b, &m);
  const qf_int most = sparse ? QF_SPARSE_PANELS : panels_at_once(p);
  void (*const run)(const gemm_block *) =
      sparse ? gemm_u8s8_sparse : microkernels[e->gemm_type].run;
  if (reads_interleaved(e->gemm_type)) interleave_block(p, task, &b, &m);
  for (qf_int first = b.column; first < b.column + b.columns; first += m.panels * PANEL) {
    const qf_int index = b.group * panels + first / PANEL;
    patch at[MAX_PANELS];
    const qf_int left = b.column + b.columns - first;
    void (*const half)(const gemm_block *) = half_microkernel(e->gemm_type);
    m.panels = min(most, max(ceil_div(half ? left - PANEL / 2 : left, PANEL), 1));
    m.order = p->order ? (const uint16_t *)p->order + index * (QF_INT16_STEPS + p->k) : 0;
    m.weights = panels_from(p, task, index, &m);
    for (qf_int j = 0, column = first; j < m.panels; j++, column += PANEL) {
      /* The matrices of a batch lie below each other, and all columns share one scale. */
      at[j] = (patch){task.scratch + j * m.count * PANEL_BYTES,
                      channels_of(e, p->group_rows ? 0 : index + j),
                      b.group * p->group_rows + b.row,
                      b.rows,
                      1,
                      0,
                      b.group * p->group_columns + column,
                      min(PANEL, p->grid.columns - column)};
      starting_sums(e, at[j].channels, m.to[j].start);
      m.to[j].sums = at[j].sums, m.to[j].requantizer = requantizer_of(e, &at[j]);
    }
    m.tokens =
        INT16_SUMS && (p->order || e->gemm_type == QF_U8S8_SPANS) && holds_tokens(e, at) ? at : 0;
    m.cold_count = 0;
    add_if_cold(&m, p, &e->y, at);
    add_if_cold(&m, p, &e->residual, at);
    m.limits = p->limits ? (const char *)p->limits + index * norm_bytes(1, p->k) : 0;
    (half && left <= PANEL / 2 ? half : run)(&m);
    for (qf_int j = 0; j < m.panels && !m.tokens; j++) {
      if (e->joined) join_sums(&at[j], b.rows * PANEL_BYTES, p->x.zero_point);
      if (!multiplies_bytes(e) || !is_open(&m.to[j].requantizer)) finish(e, &at[j]);
    }
  }
}

/* Multiplies each run of live rows. Padding becomes zeros, so that later steps meet no litter. */
OUTLINED void multiply_live_rows(const qf_gemm *p, qf_task task, const block *b) {
  const uint8_t *live = (const uint8_t *)p->live;
  const qf_tensor *y = &p->epilogue.y;
  const qf_int end = b->row + b->rows;
  for (block run = *b; run.row < end; run.row += run.rows) {
    for (run.rows = 1; run.row + run.rows < end && live[run.row + run.rows] == live[run.row];)
      run.rows++;
    if (run.rows < b->rows) task.previous = -1; /* The scratch holds other rows. */
    if (live[run.row])
      multiply_block(p, task, run);
    else if (!p->overlay)
      for (qf_int row = run.row; row < run.row + run.rows; row++)
        fill_zeros(element(y, row * y->pitch + b->column), y, b->columns * size_of(y->type));
  }
}

static int qf_run_gemm(const void *arguments, qf_task task) {
  const qf_gemm *p = (const qf_gemm *)arguments;
  if (is_gemv(p)) return run_gemv(p, task);
  const block b = block_of(&p->grid, task.index);
  if (p->live)
    multiply_live_rows(p, task, &b);
  else
    multiply_block(p, task, b);
  return QF_OK;
}
