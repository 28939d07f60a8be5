/* Linear resizing of up to three axes. The grid is output lines, of all planes, by channels. */
#include "sampling.h"

INLINE panel blend(panel a, panel b, float weight) {
  EACH_VECTOR (v)
    a.v[v] = vf_add(vf_mul(a.v[v], vf_set(1 - weight)), vf_mul(b.v[v], vf_set(weight)));
  return a;
}

INLINE panel blend_across(const qf_tensor *x, qf_int line, linear_source s, qf_int n) {
  return blend(load_reals(x, line + s.first * x->pitch, n),
               load_reals(x, line + s.second * x->pitch, n), s.weight);
}

/* `top` is the plane's first line, and `channel` the first of `n`. */
INLINE panel blend_plane(const qf_resize *p, qf_int top, linear_source down, linear_source across,
                         qf_int channel, qf_int n) {
  const qf_int pitch = p->across.size * p->x.pitch;
  return blend(blend_across(&p->x, (top + down.first) * pitch + channel, across, n),
               blend_across(&p->x, (top + down.second) * pitch + channel, across, n), down.weight);
}

PREPARE qf_prepare_resize(void *arguments, qf_team team) {
  qf_resize *p = (qf_resize *)arguments;
  const qf_int lines = p->images * p->deep.outputs * p->down.outputs;
  const double cycles = 2.0 * (double)(lines * p->across.outputs * p->channels);
  p->grid = split(lines, p->channels, wanted_tasks(team, cycles));
  return (qf_work){.tasks = blocks_in(&p->grid)};
}

static int qf_run_resize(const void *arguments, qf_task task) {
  const qf_resize p = *(const qf_resize *)arguments;
  const float step_y = sampling_step(&p.down), step_x = sampling_step(&p.across);
  const float step_z = sampling_step(&p.deep);
  const block b = block_of(&p.grid, task.index);
  const qf_int end = b.column + b.columns;
  for (qf_int line = b.row; line < b.row + b.rows; line++) {
    const qf_int plane = line / p.down.outputs, front = plane / p.deep.outputs * p.deep.size;
    const linear_source deep = linear_source_of(&p.deep, step_z, plane % p.deep.outputs);
    const linear_source down = linear_source_of(&p.down, step_y, line % p.down.outputs);
    const qf_int near = (front + deep.first) * p.down.size;
    const qf_int far = (front + deep.second) * p.down.size;
    for (qf_int x = 0; x < p.across.outputs; x++) {
      const linear_source across = linear_source_of(&p.across, step_x, x);
      for (qf_int c = b.column; c < end; c += PANEL) {
        panel y = blend_plane(&p, near, down, across, c, end - c);
        if (p.deep.size > 1 || p.deep.outputs > 1)
          y = blend(y, blend_plane(&p, far, down, across, c, end - c), deep.weight);
        store_reals(&p.y, (line * p.across.outputs + x) * p.y.pitch + c, end - c, y);
      }
    }
  }
  return QF_OK;
}
