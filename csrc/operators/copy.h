/* Moves elements of any type. With `b`, an int64 tensor, each is read that much further on.
 * With `table`, `a` holds 8-bit codes, and the table's entries are written instead. */
#include "walk.h"

#define LOOK_UP(type)              \
  for (qf_int i = 0; i < c.n; i++) \
  ((type *)to)[i * c.step[0]] = ((const type *)table)[((const uint8_t *)from)[i * c.step[1]]]

PREPARE qf_prepare_copy(void *arguments, qf_team team) {
  qf_copy *p = (qf_copy *)arguments;
  const int whole_rows = !p->table && p->walk.strides[0] == 1 && p->walk.strides[1] == 1;
  return (qf_work){.tasks = prepare_walk(&p->walk, team, whole_rows ? 0.2 : 1)};
}

static int qf_run_copy(const void *arguments, qf_task task) {
  const qf_copy *p = (const qf_copy *)arguments;
  const qf_int size = size_of(p->y.type);
  const int64_t *const offsets = (const int64_t *)p->b.data;
  const void *const table = p->table;
  cursor c;
  for (start_walk(&p->walk, task.index, &c); c.rows; next_row(&p->walk, &c)) {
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
