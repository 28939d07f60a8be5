/* Packs the second factor of a matrix product at run time: floats as they are, codes as pairs of
 * int16 without their zero point. A task is one panel of one matrix. */
#include "tasks.h"

PREPARE qf_prepare_pack(void *arguments, qf_team team) {
  const qf_pack *p = (const qf_pack *)arguments;
  (void)team;
  return (qf_work){.tasks = p->matrices * ceil_div(p->columns, PANEL)};
}

static int qf_run_pack(const void *arguments, qf_task task) {
  const qf_pack p = *(const qf_pack *)arguments;
  const qf_int panels = ceil_div(p.columns, PANEL), column = task.index % panels * PANEL;
  const qf_int width = min(PANEL, p.columns - column);
  const qf_int first = task.index / panels * p.matrix_stride + column * p.column_stride;
  const qf_int bytes = (p.x.type == QF_FLOAT32 ? p.k : ceil_div(p.k, 2)) * PANEL_BYTES;
  char *const to = (char *)p.packed + task.index * bytes;
  fill_bytes(to, 0, bytes);
  for (qf_int k = 0; k < p.k; k++) {
    const char *row = element(&p.x, first + k * p.x.pitch);
    if (p.x.type == QF_FLOAT32)
      for (qf_int j = 0; j < width; j++)
        ((float *)to)[k * PANEL + j] = ((const float *)row)[j * p.column_stride];
    else
      for (qf_int j = 0; j < width; j++)
        ((int16_t *)to)[(k / 2 * PANEL + j) * 2 + k % 2] =
            (int16_t)(((const uint8_t *)row)[j * p.column_stride] - p.x.zero_point);
  }
  return QF_OK;
}
