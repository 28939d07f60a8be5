/* Moves elements of any type. With `b`, an int64 tensor, each is read that much further on.
 * With `table`, `a` holds 8-bit codes, and the table's entries are written instead. */
#include "walk.h"

#define LOOK_UP(type)              \
  for (qf_int i = 0; i < c.n; i++) \
  ((type *)to)[i * c.step[0]] = ((const type *)table)[((const uint8_t *)from)[i * c.step[1]]]

#define TRANSPOSED_COLUMNS 1024

/* Whether words that are neighbours in the source go to neighbouring rows, as when a map's
 * channels become planes. */
INLINE int transposes(const qf_copy *p) {
  const qf_walk *w = &p->walk;
  return LANES > 1 && !p->table && !p->b.data && size_of(p->y.type) == 4 && w->rank > 1 &&
         w->strides[0] == 1 && w->strides[5] == 1 && min(w->shape[0], w->shape[1]) >= LANES;
}

/* In squares of vectors, of which the last in each direction may overlap the one before. */
INLINE void transpose_rows(const qf_copy *p, const cursor *c, qf_int rows) {
  float *const to = (float *)p->y.data + c->at[0];
  const float *const from = (const float *)p->a.data + c->at[1];
  const qf_int n = c->n, to_pitch = p->walk.strides[4], from_pitch = c->step[1];
  for (qf_int down = 0; down < rows; down += LANES)
    for (qf_int across = 0; across < n; across += LANES) {
      const qf_int row = min(down, rows - LANES), column = min(across, n - LANES);
      vf square[LANES];
      UNROLLED (i, LANES) square[i] = vf_load(from + (column + i) * from_pitch + row);
      vf_transpose(square);
      UNROLLED (i, LANES) vf_store(to + (row + i) * to_pitch + column, square[i]);
    }
}

/* Moves the rows that differ only along the second axis in one go. They may be single pixels. */
OUTLINED void copy_lines(const qf_copy *p, cursor *c) {
  const qf_int size = size_of(p->y.type), bytes = c->n * size;
  const qf_int to_pitch = p->walk.strides[4] * size, from_pitch = p->walk.strides[5] * size;
  for (qf_int rows; c->rows; skip_rows(&p->walk, c, rows)) {
    char *const to = element(&p->y, c->at[0]);
    const char *const from = element(&p->a, c->at[1]);
    rows = rows_in_line(&p->walk, c);
    if (c->step[0] == 1 && c->step[1] == 1)
      for (qf_int i = 0; i < rows; i++) copy_bytes(to + i * to_pitch, from + i * from_pitch, bytes);
    else if (transposes(p) && min(rows, c->n) >= LANES)
      transpose_rows(p, c, rows);
    else
      for (qf_int i = 0; i < rows; i++)
        copy_strided(to + i * to_pitch, c->step[0], from + i * from_pitch, c->step[1], c->n, size);
  }
}

PREPARE qf_prepare_copy(void *arguments, qf_team team) {
  qf_copy *p = (qf_copy *)arguments;
  const int whole_rows = !p->table && p->walk.strides[0] == 1 && p->walk.strides[1] == 1;
  const qf_int tasks = prepare_walk(&p->walk, team, whole_rows ? 0.2 : 1);
  if (!tasks || !transposes(p)) return (qf_work){.tasks = tasks};
  qf_grid *const grid = &p->walk.grid;
  const qf_int line = p->walk.shape[1];
  grid->row_block = block_size(grid->rows, tasks, line <= 8 * LANES ? line : 2 * LANES);
  const qf_int across = ceil_div(tasks, ceil_div(grid->rows, grid->row_block));
  grid->column_block = min(block_size(grid->columns, across, 64), TRANSPOSED_COLUMNS);
  return (qf_work){.tasks = blocks_in(grid)};
}

static int qf_run_copy(const void *arguments, qf_task task) {
  const qf_copy *p = (const qf_copy *)arguments;
  const qf_int size = size_of(p->y.type);
  const int64_t *const offsets = (const int64_t *)p->b.data;
  const void *const table = p->table;
  cursor c;
  start_walk(&p->walk, task.index, &c);
  if (LANES > 1 && !table && !offsets) copy_lines(p, &c);
  for (; c.rows; next_row(&p->walk, &c)) {
    char *to = element(&p->y, c.at[0]);
    const char *from = element(&p->a, c.at[1]);
    if (table && size == 1)
      LOOK_UP(uint8_t);
    else if (table && size == 2)
      LOOK_UP(uint16_t);
    else if (table)
      LOOK_UP(uint32_t);
    else if (!offsets || !c.step[2])
      copy_strided(to, c.step[0], from + (offsets ? (qf_int)offsets[c.at[2]] * size : 0), c.step[1],
                   c.n, size);
    else
      for (qf_int i = 0; i < c.n; i++) {
        const qf_int index = i * c.step[1] + (qf_int)offsets[c.at[2] + i * c.step[2]];
        copy_bytes(to + i * c.step[0] * size, from + index * size, size);
      }
  }
  return QF_OK;
}

#undef LOOK_UP
