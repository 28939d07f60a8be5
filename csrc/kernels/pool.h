/* Maximum and average over windows that the plan lists. The grid is output pixels by channels. */
#include "common.h"

/* Along one axis: the first input, how many there are, and a factor of the divisor. */
typedef struct {
  int32_t start, taps, divisor;
} pool_window;

typedef struct {
  qf_int first, lines, line_stride, pixels, pixel_stride;
} pool_area;

#define EACH_TAP(at, area)                                                      \
  for (qf_int i = 0; i < area.lines; i++)                                       \
    for (qf_int j = 0, at = area.first + i * area.line_stride; j < area.pixels; \
         j++, at += area.pixel_stride)

/* With a constant `n`, compilers turn this into vectors of bytes. */
INLINE void largest_codes(const uint8_t *x, const pool_area area, uint8_t *y, int n) {
  uint8_t largest[64];
  for (int c = 0; c < n; c++) largest[c] = 0;
  EACH_TAP(at, area)
  for (int c = 0; c < n; c++) largest[c] = x[at + c] > largest[c] ? x[at + c] : largest[c];
  for (int c = 0; c < n; c++) y[c] = largest[c];
}

INLINE panel largest_reals(const float *x, const pool_area area, qf_int n) {
  panel largest = panel_of(MINUS_INFINITE);
  EACH_TAP(at, area) {
    const panel next = load_floats(x + at, n);
    EACH_VECTOR (v) largest.v[v] = vf_larger(largest.v[v], next.v[v]);
  }
  return largest;
}

INLINE panel summed(const qf_tensor *x, const pool_area area, qf_int n) {
  panel sum = panel_of(vf_set(0));
  if (x->type == QF_FLOAT32) {
    EACH_TAP(at, area) {
      const panel next = load_floats((const float *)x->data + at, n);
      EACH_VECTOR (v) sum.v[v] = vf_add(sum.v[v], next.v[v]);
    }
    return sum;
  }
  vi totals[VECTORS];
  float spare[PANEL];
  EACH_VECTOR (v) totals[v] = vi_set((int32_t)(-x->zero_point * area.lines * area.pixels));
  EACH_TAP(at, area) {
    const char *codes = whole((const char *)x->data + at, n, 1, spare);
    EACH_VECTOR (v) totals[v] = vi_add(totals[v], vi_load_u8(codes + v * LANES));
  }
  EACH_VECTOR (v) sum.v[v] = vf_from_int(totals[v]);
  return sum;
}

static int qf_run_pool(const void *arguments, qf_task task) {
  const qf_pool p = *(const qf_pool *)arguments;
  const qf_window w = p.window;
  const block b = block_of(&p.grid, task.index);
  qf_int x = b.row % w.out_width, y = b.row / w.out_width % w.out_height;
  qf_int image = b.row / w.out_width / w.out_height;
  for (qf_int pixel = b.row; pixel < b.row + b.rows; pixel++) {
    const pool_window down = ((const pool_window *)p.row_windows)[y];
    const pool_window across = ((const pool_window *)p.column_windows)[x];
    pool_area area = {
        ((image * w.height + down.start) * w.width + across.start) * p.x.pitch + b.column,
        down.taps, w.dilation_y * w.width * p.x.pitch, across.taps, w.dilation_x * p.x.pitch};
    const vf divisor = vf_set((float)((qf_int)down.divisor * across.divisor));
    qf_int out = pixel * p.y.pitch + b.column;
    for (qf_int left = b.columns, n; left > 0; left -= n, area.first += n, out += n) {
      n = least(left, PANEL);
      if (p.operation == QF_SUM) {
        panel mean = summed(&p.x, area, n);
        EACH_VECTOR (v) mean.v[v] = vf_div(vf_mul(mean.v[v], vf_set(p.x.scale)), divisor);
        store_reals(&p.y, out, n, mean);
      } else if (p.x.type == QF_FLOAT32) {
        store_floats((float *)p.y.data + out, n, largest_reals((const float *)p.x.data, area, n));
      } else if (left >= 64) {
        largest_codes((const uint8_t *)p.x.data, area, (uint8_t *)p.y.data + out, 64), n = 64;
      } else if (left >= 16) {
        largest_codes((const uint8_t *)p.x.data, area, (uint8_t *)p.y.data + out, 16), n = 16;
      } else {
        largest_codes((const uint8_t *)p.x.data, area, (uint8_t *)p.y.data + out, (int)n);
      }
    }
    if (++x == w.out_width) {
      x = 0;
      if (++y == w.out_height) y = 0, image++;
    }
  }
  return QF_OK;
}
