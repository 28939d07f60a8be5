/* Maximum and average over windows. The grid is output pixels by channels. */
#include "../microkernels/bytes.h"
#include "tasks.h"

/* Along one axis: the first input, how many there are, and a factor of the divisor. */
typedef struct {
  qf_int start, taps, divisor;
} pool_window;

INLINE pool_window window_of(const qf_pooling *axis, qf_int output) {
  pool_window w;
  if (!axis->kernel) {
    w.start = output * axis->size / axis->outputs;
    w.taps = w.divisor = ceil_div((output + 1) * axis->size, axis->outputs) - w.start;
  } else {
    const qf_int step = axis->dilation, first = output * axis->stride - axis->padding;
    const qf_int end = first + (axis->kernel - 1) * step + 1;
    w.start = first >= 0 ? first : first + round_up(-first, step);
    w.taps = max(min(end, axis->size) - w.start, 0);
    if (step > 1) w.taps = ceil_div(w.taps, step);
    w.divisor = axis->count_padding ? min(end, axis->size + axis->padding) - first : w.taps;
  }
  if (axis->divisor) w.divisor = axis->divisor;
  return w;
}

typedef struct {
  qf_int first, planes, plane_stride, lines, line_stride, pixels, pixel_stride;
} pool_area;

INLINE qf_int taps_in(const pool_area area) { return area.planes * area.lines * area.pixels; }

#define EACH_TAP(at, area)                                                                 \
  for (qf_int k = 0, plane = area.first; k < area.planes; k++, plane += area.plane_stride) \
    for (qf_int i = 0; i < area.lines; i++)                                                \
      for (qf_int j = 0, at = plane + i * area.line_stride; j < area.pixels;               \
           j++, at += area.pixel_stride)

#if LANES > 1 && defined(__GNUC__) && !defined(__clang__)
/* GCC would unroll a loop of 16 first, and then find no vector in it. */
#define EACH_CODE(c, n) _Pragma("GCC unroll 4") for (int c = 0; c < (n); c++)
#else
#define EACH_CODE(c, n) for (int c = 0; c < (n); c++)
#endif

/* With a constant `n`, compilers turn this into vectors of codes. */
INLINE void largest_codes(const uint8_t *x, const pool_area area, uint8_t *y, int n) {
  uint8_t largest[64];
  for (int c = 0; c < n; c++) largest[c] = 0;
  EACH_TAP(at, area)
  EACH_CODE(c, n) largest[c] = x[at + c] > largest[c] ? x[at + c] : largest[c];
  for (int c = 0; c < n; c++) y[c] = largest[c];
}

INLINE void largest_codes16(const uint16_t *x, const pool_area area, uint16_t *y, int n) {
  uint16_t largest[PANEL > 16 ? PANEL : 16];
  for (int c = 0; c < n; c++) largest[c] = 0;
  EACH_TAP(at, area)
  EACH_CODE(c, n) largest[c] = x[at + c] > largest[c] ? x[at + c] : largest[c];
  for (int c = 0; c < n; c++) y[c] = largest[c];
}

/* The same for `n` channels, at least 16, under a square of `side` taps, which then unroll. */
INLINE void largest_in_square(const qf_pool *p, pool_area area, int side, qf_int out, qf_int n) {
  const uint8_t *const x = (const uint8_t *)p->x.data;
  uint8_t *const y = (uint8_t *)p->y.data + out;
  area.planes = 1, area.lines = area.pixels = side;
  qf_int done = 0;
  if (p->x.type == QF_UINT16)
    for (; done < n; done += 16) {
      const qf_int at = min(done, n - 16);
      largest_codes16((const uint16_t *)p->x.data + at, area, (uint16_t *)p->y.data + out + at, 16);
    }
  for (; done + 64 <= n; done += 64) largest_codes(x + done, area, y + done, 64);
  for (; done < n; done += 16)
    largest_codes(x + min(done, n - 16), area, y + min(done, n - 16), 16);
}

INLINE panel largest_reals(const float *x, const pool_area area, qf_int n) {
  panel largest = panel_of(MINUS_INFINITE);
  EACH_TAP(at, area) {
    const panel next = load_floats(x + at, n);
    EACH_VECTOR (v) largest.v[v] = vf_larger(largest.v[v], next.v[v]);
  }
  return largest;
}

INLINE panel summed16(const qf_tensor *x, const pool_area area, qf_int n) {
  vi totals[BYTES_IN_CODE][VECTORS];
  float spare[PANEL];
  UNROLLED (which, BYTES_IN_CODE) {
    const qf_int zeros = byte_of(x->zero_point, which) * taps_in(area);
    EACH_VECTOR (v) totals[which][v] = vi_set((int32_t)-zeros);
  }
  EACH_TAP(at, area) {
    const char *codes = whole((const uint16_t *)x->data + at, n, 2, spare);
    EACH_VECTOR (v) {
      const vi next = vi_load_u16(codes + 2 * v * LANES);
      totals[HIGH_BYTE][v] = vi_add(totals[HIGH_BYTE][v], vi_right(next, 8));
      totals[LOW_BYTE][v] = vi_add(totals[LOW_BYTE][v], vi_and(next, vi_set(0xFF)));
    }
  }
  panel sum;
  EACH_VECTOR (v) sum.v[v] = join_bytes(totals[HIGH_BYTE][v], totals[LOW_BYTE][v]);
  return sum;
}

INLINE panel summed(const qf_tensor *x, const pool_area area, qf_int n) {
  if (x->type == QF_UINT16) return summed16(x, area, n);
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
  EACH_VECTOR (v) totals[v] = vi_set((int32_t)(-x->zero_point * taps_in(area)));
  EACH_TAP(at, area) {
    const char *codes = whole((const char *)x->data + at, n, 1, spare);
    EACH_VECTOR (v) totals[v] = vi_add(totals[v], vi_load_u8(codes + v * LANES));
  }
  EACH_VECTOR (v) sum.v[v] = vf_from_int(totals[v]);
  return sum;
}

/* The most floats in a row that a precise step sums as floats. It adds those sums in doubles. */
#define POOL_PART 64

OUTLINED panel precisely_summed(const qf_tensor *x, const pool_area area, qf_int n) {
  double totals[PANEL];
  float sums[PANEL];
  panel sum = panel_of(vf_set(0));
  qf_int terms = 0;
  for (int c = 0; c < PANEL; c++) totals[c] = 0;
  EACH_TAP(at, area) {
    const panel next = load_floats((const float *)x->data + at, n);
    EACH_VECTOR (v) sum.v[v] = vf_add(sum.v[v], next.v[v]);
    if (++terms % POOL_PART) continue;
    store_panel(sums, sum);
    sum = panel_of(vf_set(0));
    for (int c = 0; c < PANEL; c++) totals[c] += sums[c];
  }
  store_panel(sums, sum);
  for (int c = 0; c < PANEL; c++) sums[c] = (float)(totals[c] + sums[c]);
  return load_panel(sums);
}

INLINE double most_taps(const qf_pooling *axis) {
  return (double)(axis->kernel ? min(axis->kernel, axis->size)
                               : ceil_div(axis->size, axis->outputs));
}

PREPARE qf_prepare_pool(void *arguments, qf_team team) {
  qf_pool *p = (qf_pool *)arguments;
  const qf_int pixels = p->images * p->deep.outputs * p->down.outputs * p->across.outputs;
  const double taps_a_cycle = p->operation == QF_AMAX && p->x.type == QF_UINT8 ? 32 : 8;
  const double cycles =
      most_taps(&p->deep) * most_taps(&p->down) * most_taps(&p->across) / taps_a_cycle + 0.3;
  p->grid = split(pixels, p->channels, wanted_tasks(team, (double)(pixels * p->channels) * cycles));
  return (qf_work){.tasks = blocks_in(&p->grid)};
}

static int qf_run_pool(const void *arguments, qf_task task) {
  const qf_pool p = *(const qf_pool *)arguments;
  const block b = block_of(&p.grid, task.index);
  qf_int x = b.row % p.across.outputs, y = b.row / p.across.outputs % p.down.outputs;
  const qf_int planes = b.row / p.across.outputs / p.down.outputs;
  const qf_int line_pitch = p.across.size * p.x.pitch;
  qf_int z = planes % p.deep.outputs, image = planes / p.deep.outputs;
  const int wide_codes =
      LANES > 1 && p.operation != QF_SUM && p.x.type != QF_FLOAT32 && b.columns >= 16;
  pool_window deep = window_of(&p.deep, z), down = window_of(&p.down, y);
  for (qf_int pixel = b.row; pixel < b.row + b.rows; pixel++) {
    const pool_window across = window_of(&p.across, x);
    const qf_int front = image * p.deep.size + deep.start;
    const qf_int corner = (front * p.down.size + down.start) * p.across.size + across.start;
    pool_area area = {.first = corner * p.x.pitch + b.column,
                      .planes = deep.taps,
                      .plane_stride = p.deep.dilation * p.down.size * line_pitch,
                      .lines = down.taps,
                      .line_stride = p.down.dilation * line_pitch,
                      .pixels = across.taps,
                      .pixel_stride = p.across.dilation * p.x.pitch};
    const vf divisor = vf_set((float)(deep.divisor * down.divisor * across.divisor));
    const int is_long = p.precise && p.x.type == QF_FLOAT32 && area.lines * area.pixels > POOL_PART;
    qf_int out = pixel * p.y.pitch + b.column;
    const qf_int side =
        wide_codes && area.planes == 1 && area.lines == area.pixels ? area.lines : 0;
    qf_int left = b.columns;
    UNROLLED (taps, 4)
      if (taps > 1 && taps == side) {
        largest_in_square(&p, area, taps, out, left);
        left = 0;
      }
    for (qf_int n; left > 0; left -= n, area.first += n, out += n) {
      n = min(left, PANEL);
      if (p.operation == QF_SUM) {
        panel mean = is_long ? precisely_summed(&p.x, area, n) : summed(&p.x, area, n);
        EACH_VECTOR (v) mean.v[v] = vf_div(vf_mul(mean.v[v], vf_set(p.x.scale)), divisor);
        store_reals(&p.y, out, n, mean);
      } else if (p.x.type == QF_FLOAT32) {
        store_floats((float *)p.y.data + out, n, largest_reals((const float *)p.x.data, area, n));
      } else if (p.x.type == QF_UINT16 && b.columns >= PANEL) {
        area.first -= PANEL - n; /* As for bytes, below. */
        largest_codes16((const uint16_t *)p.x.data, area, (uint16_t *)p.y.data + out - (PANEL - n),
                        PANEL);
      } else if (p.x.type == QF_UINT16) {
        largest_codes16((const uint16_t *)p.x.data, area, (uint16_t *)p.y.data + out, (int)n);
      } else if (left >= 64) {
        largest_codes((const uint8_t *)p.x.data, area, (uint8_t *)p.y.data + out, 64), n = 64;
      } else if (left >= 16) {
        largest_codes((const uint8_t *)p.x.data, area, (uint8_t *)p.y.data + out, 16), n = 16;
      } else if (b.columns >= 16) {
        /* A whole vector that ends with the last channel repeats some, and is still faster. */
        area.first -= 16 - left;
        largest_codes((const uint8_t *)p.x.data, area, (uint8_t *)p.y.data + out - (16 - left), 16);
        n = left;
      } else {
        largest_codes((const uint8_t *)p.x.data, area, (uint8_t *)p.y.data + out, (int)n);
      }
    }
    if (++x < p.across.outputs) continue;
    x = 0;
    if (++y == p.down.outputs) y = 0;
    down = window_of(&p.down, y);
    if (y) continue;
    if (++z == p.deep.outputs) {
      z = 0;
      image++;
    }
    deep = window_of(&p.deep, z);
  }
  return QF_OK;
}
