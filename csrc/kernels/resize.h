/* Bilinear resizing. The grid is output lines, of all images, by channels. */
#include "common.h"

/* Along one axis: an output's two inputs, and the second's weight. */
typedef struct {
  int32_t first, second;
  float weight;
} resize_source;

INLINE panel blend(panel a, panel b, float weight) {
  EACH_VECTOR (v)
    a.v[v] = vf_add(vf_mul(a.v[v], vf_set(1 - weight)), vf_mul(b.v[v], vf_set(weight)));
  return a;
}

INLINE panel blend_across(const qf_tensor *x, qf_int line, resize_source s, qf_int n) {
  return blend(load_reals(x, line + s.first * x->pitch, n),
               load_reals(x, line + s.second * x->pitch, n), s.weight);
}

static int qf_run_resize(const void *arguments, qf_task task) {
  const qf_resize p = *(const qf_resize *)arguments;
  const qf_window w = p.window;
  const block b = block_of(&p.grid, task.index);
  const qf_int end = b.column + b.columns;
  for (qf_int line = b.row; line < b.row + b.rows; line++) {
    const resize_source down = ((const resize_source *)p.row_sources)[line % w.out_height];
    const qf_int top = line / w.out_height * w.height, pitch = w.width * p.x.pitch;
    for (qf_int x = 0; x < w.out_width; x++) {
      const resize_source across = ((const resize_source *)p.column_sources)[x];
      for (qf_int c = b.column; c < end; c += PANEL) {
        const panel upper = blend_across(&p.x, (top + down.first) * pitch + c, across, end - c);
        const panel lower = blend_across(&p.x, (top + down.second) * pitch + c, across, end - c);
        store_reals(&p.y, (line * w.out_width + x) * p.y.pitch + c, end - c,
                    blend(upper, lower, down.weight));
      }
    }
  }
  return QF_OK;
}
