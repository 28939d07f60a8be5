/* Cuts a step's work into tasks, and finds a task's share of it. Costs are rough counts of cycles.
 */
#ifndef QF_TASKS_H
#define QF_TASKS_H

#include "../microkernels/panel.h"

/* The exported C is prepared beforehand, and a compiler drops an unused function of this kind. */
#define PREPARE static inline qf_work

/* Small tasks let a quick thread take over from one that is slowed. */
#define TASKS_PER_THREAD 32
/* So many of the smallest tasks make one that is worth sharing a step for. */
#define SMALL_TASKS 4
/* An interrupt is seen only between tasks. */
#define LONGEST_TASK_CYCLES 2e7

typedef struct {
  qf_int group, row, rows, column, columns;
} block;

/* One, or a multiple of the threads where the work is enough for that. */
INLINE qf_int wanted_tasks(qf_team team, double cycles) {
  const double limit = team.threads > 1 ? (double)(team.threads * TASKS_PER_THREAD) : 1;
  const double worthwhile = cycles / (double)team.task_cycles,
               needed = cycles / LONGEST_TASK_CYCLES;
  const double count = needed > limit ? needed : worthwhile < limit ? worthwhile : limit;
  const qf_int tasks = (qf_int)(count < 1e6 ? count : 1e6);
  if (tasks < 2) return 1;
  /* Threads that must meet anyway are better given small tasks than none. */
  if (tasks < team.threads) return min((qf_int)(SMALL_TASKS * count), team.threads);
  return tasks / team.threads * team.threads;
}

/* The size of block that cuts `size` into at most `parts`. */
INLINE qf_int block_size(qf_int size, qf_int parts, qf_int multiple) {
  return round_up(ceil_div(max(size, 1), max(parts, 1)), multiple);
}

/* Cuts the rows and, if they are too few, the columns. */
INLINE qf_grid split(qf_int rows, qf_int columns, qf_int tasks) {
  return (qf_grid){.rows = rows,
                   .columns = columns,
                   .row_block = block_size(rows, tasks, 1),
                   .column_block = block_size(columns, ceil_div(tasks, max(rows, 1)), 64)};
}

INLINE qf_int blocks_in(const qf_grid *grid) {
  return ceil_div(grid->rows, grid->row_block) * ceil_div(grid->columns, grid->column_block);
}

/* Lowers the blocks of `groups` grids, by `step` rows at a time, where that clearly shortens the
 * busiest thread's share. Each block costs as much as `overhead` more rows would. */
INLINE void occupy_threads(qf_grid *grid, qf_int groups, qf_int threads, qf_int step,
                           qf_int overhead) {
  qf_int best = PTRDIFF_MAX;
  for (qf_grid trial = *grid; threads > 1 && trial.row_block > 0;
       trial.row_block = round_up(trial.row_block, step) - step) {
    const qf_int turns = ceil_div(groups * blocks_in(&trial), threads);
    const qf_int rows = turns * (trial.row_block + overhead);
    if (rows < best - best / 10) best = rows, *grid = trial;
    if (turns > 4) return;
  }
}

/* Tasks past one grid's blocks belong to the next group. */
INLINE block block_of(const qf_grid *grid, qf_int task) {
  const qf_int down = ceil_div(grid->rows, grid->row_block);
  const qf_int across = ceil_div(grid->columns, grid->column_block);
  const qf_int index = task % (down * across);
  block b;
  b.group = task / (down * across);
  b.row = (grid->columns_first ? index % down : index / across) * grid->row_block;
  b.column = (grid->columns_first ? index / down : index % across) * grid->column_block;
  b.rows = min(grid->row_block, grid->rows - b.row);
  b.columns = min(grid->column_block, grid->columns - b.column);
  return b;
}

/* Whether the thread's previous task had the rows of `b`, so that what it made of them serves. */
INLINE int has_rows(const qf_grid *grid, qf_task task, const block *b) {
  if (task.previous < 0) return 0;
  const block before = block_of(grid, task.previous);
  return before.group == b->group && before.row == b->row;
}

#endif
