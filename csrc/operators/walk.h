/* Steps through a task's rows of up to four strided tensors: the output, then a, b and c. */
#ifndef QF_WALK_H
#define QF_WALK_H

#include "tasks.h"

typedef struct {
  qf_int rows, n, at[4], step[4], position[QF_RANK];
} cursor;

/* Drops the axes of one element, and joins those that every tensor steps through evenly. */
INLINE void merge_axes(qf_walk *walk) {
  qf_int rank = 0;
  for (qf_int axis = 0; axis < walk->rank; axis++) {
    if (walk->shape[axis] == 1) continue;
    int even = rank > 0;
    for (int t = 0; t < 4 && even; t++)
      even =
          walk->strides[4 * axis + t] == walk->strides[4 * (rank - 1) + t] * walk->shape[rank - 1];
    if (even) {
      walk->shape[rank - 1] *= walk->shape[axis];
      continue;
    }
    walk->shape[rank] = walk->shape[axis];
    for (int t = 0; t < 4; t++) walk->strides[4 * rank + t] = walk->strides[4 * axis + t];
    rank++;
  }
  if (!rank) walk->shape[rank++] = 1;
  walk->rank = rank;
}

INLINE void swap(qf_int *a, qf_int *b) {
  const qf_int first = *a;
  *a = *b;
  *b = first;
}

/* Fills the grid of a walk that takes `cycles` an element, and returns its tasks. */
INLINE qf_int prepare_walk(qf_walk *walk, qf_team team, double cycles) {
  const qf_int short_row = 8;
  merge_axes(walk);
  qf_int elements = 1, *const shape = walk->shape;
  for (qf_int axis = 0; axis < walk->rank; axis++) elements *= shape[axis];
  if (!elements) return 0;
  const qf_int tasks = wanted_tasks(team, (double)elements * cycles);
  if (walk->rank > 1 && shape[0] < short_row && short_row < shape[1]) {
    /* As with an image's three colours: run along the pixels, in blocks that stay in cache. */
    swap(shape, shape + 1);
    for (int t = 0; t < 4; t++) swap(walk->strides + t, walk->strides + 4 + t);
    const qf_int rows = elements / shape[0], across = ceil_div(tasks * shape[1], rows);
    walk->grid = (qf_grid){.rows = rows,
                           .columns = shape[0],
                           .row_block = block_size(rows, ceil_div(tasks, across), shape[1]),
                           .column_block = min(block_size(shape[0], across, 64), 4096)};
  } else {
    walk->grid = split(elements / shape[0], shape[0], tasks);
  }
  return blocks_in(&walk->grid);
}

INLINE void start_walk(const qf_walk *walk, qf_int task, cursor *c) {
  const block b = block_of(&walk->grid, task);
  qf_int row = b.row;
  c->rows = b.rows;
  c->n = b.columns;
  c->position[1] = 0;
  UNROLLED (t, 4) {
    c->step[t] = walk->strides[t];
    c->at[t] = b.column * c->step[t];
  }
  for (qf_int axis = 1; axis < walk->rank; row /= walk->shape[axis++]) {
    c->position[axis] = row % walk->shape[axis];
    UNROLLED (t, 4) c->at[t] += c->position[axis] * walk->strides[4 * axis + t];
  }
}

INLINE void next_row(const qf_walk *walk, cursor *c) {
  c->rows--;
  for (qf_int axis = 1; axis < walk->rank; axis++) {
    UNROLLED (t, 4) c->at[t] += walk->strides[4 * axis + t];
    if (++c->position[axis] < walk->shape[axis]) return;
    c->position[axis] = 0;
    UNROLLED (t, 4) c->at[t] -= walk->shape[axis] * walk->strides[4 * axis + t];
  }
}

/* How many rows from here on differ only along the second axis. */
INLINE qf_int rows_in_line(const qf_walk *walk, const cursor *c) {
  return walk->rank > 1 ? min(c->rows, walk->shape[1] - c->position[1]) : c->rows;
}

INLINE void skip_rows(const qf_walk *walk, cursor *c, qf_int rows) {
  c->rows -= rows - 1;
  c->position[1] += rows - 1;
  UNROLLED (t, 4) c->at[t] += (rows - 1) * walk->strides[4 + t];
  next_row(walk, c);
}

/* Four a turn, or the loop itself takes longer than the moves. */
#define MOVE(type)                                                   \
  do {                                                               \
    type *d = (type *)to;                                            \
    const type *s = (const type *)from;                              \
    qf_int i = 0;                                                    \
    for (; LANES > 1 && i + 4 <= n; i += 4)                          \
      UNROLLED (k, 4) d[(i + k) * to_step] = s[(i + k) * from_step]; \
    for (; i < n; i++) d[i * to_step] = s[i * from_step];            \
  } while (0)

INLINE void copy_strided(void *to, qf_int to_step, const void *from, qf_int from_step, qf_int n,
                         qf_int size) {
  if (to_step == 1 && from_step == 1)
    copy_bytes(to, from, n * size);
  else if (size == 1)
    MOVE(uint8_t);
  else if (size == 2)
    MOVE(uint16_t);
  else if (size == 4)
    MOVE(uint32_t);
  else
    MOVE(uint64_t);
}

#undef MOVE

#endif
