/* The discrete Fourier transform of dense rows of any length, by Stockham's mixed-radix algorithm.
 * Each lane of a vector holds another row, so all instruction sets take the same steps.
 *
 * A length with a large prime factor goes through Bluestein's convolution with a chirp, at a
 * padded `size`. Scratch: two signals of `size`, the roots of unity, and then the chirp's spectrum
 * and the chirp. */
#include "../microkernels/doubles.h"
#include "tasks.h"

#define LARGEST_RADIX 61
#define DFT_SLOT (2 * LANES) /* A sample's floats: every row's real part, then the imaginary. */

typedef struct {
  vf real, imag;
} vc;

INLINE vc vc_load(const float *signal, qf_int i) {
  const float *const slot = signal + i * DFT_SLOT;
  return (vc){.real = vf_load(slot), .imag = vf_load(slot + LANES)};
}

INLINE void vc_store(float *signal, qf_int i, vc z) {
  vf_store(signal + i * DFT_SLOT, z.real);
  vf_store(signal + i * DFT_SLOT + LANES, z.imag);
}

/* The same number in every lane, from a table of real and imaginary parts. */
INLINE vc vc_splat(const float *table, qf_int i) {
  return (vc){.real = vf_set(table[2 * i]), .imag = vf_set(table[2 * i + 1])};
}

INLINE vc vc_add(vc a, vc b) {
  return (vc){.real = vf_add(a.real, b.real), .imag = vf_add(a.imag, b.imag)};
}

INLINE vc vc_sub(vc a, vc b) {
  return (vc){.real = vf_sub(a.real, b.real), .imag = vf_sub(a.imag, b.imag)};
}

INLINE vc vc_mul(vc a, vc b) {
  return (vc){.real = vf_sub(vf_mul(a.real, b.real), vf_mul(a.imag, b.imag)),
              .imag = vf_add(vf_mul(a.real, b.imag), vf_mul(a.imag, b.real))};
}

INLINE vc vc_conjugate(vc z) { return (vc){.real = z.real, .imag = vf_sub(vf_set(0), z.imag)}; }

/* Writes exp(-2 pi i part / whole). */
INLINE void set_root(float *to, int64_t part, int64_t whole) {
  const double turns = (double)(part % whole) / (double)whole;
  const double t = 2 * (d_round(turns) - turns);
  to[0] = (float)d_sinpi(0.5 - d_abs(t));
  to[1] = (float)d_sinpi(d_abs(t) > 0.5 ? d_copysign(1, t) - t : t);
}

/* Zero if every factor is too large. */
INLINE qf_int next_radix(qf_int n) {
  if (n % 4 == 0) return 4;
  for (qf_int radix = 2; radix <= LARGEST_RADIX; radix++)
    if (n % radix == 0) return radix;
  return 0;
}

/* A transform of `radix` inputs `span` apart to outputs `stride` apart, each turned further. */
INLINE void butterfly(const float *x, float *y, const float *roots, qf_int radix, qf_int span,
                      qf_int stride, qf_int turn) {
  if (radix == 4) {
    const vc even_sum = vc_add(vc_load(x, 0), vc_load(x, 2 * span));
    const vc even_difference = vc_sub(vc_load(x, 0), vc_load(x, 2 * span));
    const vc odd_sum = vc_add(vc_load(x, span), vc_load(x, 3 * span));
    const vc odd = vc_sub(vc_load(x, span), vc_load(x, 3 * span));
    const vc rotated = vc_conjugate((vc){.real = odd.imag, .imag = odd.real});
    vc_store(y, 0, vc_add(even_sum, odd_sum));
    vc_store(y, stride, vc_mul(vc_add(even_difference, rotated), vc_splat(roots, turn)));
    vc_store(y, 2 * stride, vc_mul(vc_sub(even_sum, odd_sum), vc_splat(roots, 2 * turn)));
    vc_store(y, 3 * stride, vc_mul(vc_sub(even_difference, rotated), vc_splat(roots, 3 * turn)));
    return;
  }
  for (qf_int k = 0; k < radix; k++) {
    vc sum = vc_load(x, 0);
    for (qf_int j = 1, power = k; j < radix; j++, power += power + k < radix ? k : k - radix)
      sum = vc_add(sum, vc_mul(vc_load(x, j * span), vc_splat(roots, power * span)));
    vc_store(y, k * stride, vc_mul(sum, vc_splat(roots, k * turn)));
  }
}

/* Goes back and forth between the two signals. Input and result are in `signals[0]`. */
OUTLINED void fft(float *signals[2], const float *roots, qf_int n) {
  for (qf_int stride = 1, radix; stride < n; stride *= radix) {
    float *const x = signals[0];
    float *const y = signals[1];
    radix = next_radix(n / stride);
    const qf_int span = n / radix;
    for (qf_int turn = 0; turn < span; turn += stride)
      for (qf_int i = 0; i < stride; i++)
        butterfly(x + (turn + i) * DFT_SLOT, y + (turn * radix + i) * DFT_SLOT, roots, radix, span,
                  stride, turn);
    signals[0] = y;
    signals[1] = x;
  }
}

INLINE void prepare_chirp(const qf_dft *p, float *signals[2], const float *roots, float *filter,
                          float *chirp) {
  for (qf_int i = 0; i < p->size * DFT_SLOT; i++) signals[0][i] = 0;
  for (qf_int i = 0; i < p->length; i++) {
    set_root(chirp + 2 * i, (int64_t)i * i, 2 * (int64_t)p->length);
    vc_store(signals[0], i, vc_conjugate(vc_splat(chirp, i)));
    vc_store(signals[0], (p->size - i) % p->size, vc_load(signals[0], i));
  }
  fft(signals, roots, p->size);
  for (qf_int i = 0; i < 2 * p->size; i++) filter[i] = signals[0][i * LANES] / (float)p->size;
}

/* The inverse transform is the forward one between two conjugations. */
INLINE void bluestein(const qf_dft *p, float *signals[2], const float *roots, const float *filter,
                      const float *chirp) {
  for (qf_int i = 0; i < p->length; i++)
    vc_store(signals[0], i, vc_mul(vc_load(signals[0], i), vc_splat(chirp, i)));
  fft(signals, roots, p->size);
  for (qf_int i = 0; i < p->size; i++)
    vc_store(signals[0], i, vc_conjugate(vc_mul(vc_load(signals[0], i), vc_splat(filter, i))));
  fft(signals, roots, p->size);
  for (qf_int i = 0; i < p->bins; i++)
    vc_store(signals[0], i, vc_mul(vc_conjugate(vc_load(signals[0], i)), vc_splat(chirp, i)));
}

PREPARE qf_prepare_dft(void *arguments, qf_team team) {
  qf_dft *p = (qf_dft *)arguments;
  qf_int rest = p->length;
  while (rest > 1 && next_radix(rest)) rest /= next_radix(rest);
  p->size = rest > 1 ? 1 : p->length;
  while (rest > 1 && p->size < 2 * p->length - 1) p->size *= 2;
  const qf_int batches = ceil_div(p->rows, LANES);
  p->grid = split(batches, 1, wanted_tasks(team, 100 * (double)batches * (double)p->size));
  return (qf_work){.tasks = blocks_in(&p->grid),
                   .scratch_bytes = 4 * p->size * (2 * DFT_SLOT + (rest > 1 ? 6 : 2))};
}

static int qf_run_dft(const void *arguments, qf_task task) {
  const qf_dft p = *(const qf_dft *)arguments;
  const block b = block_of(&p.grid, task.index);
  const float *const parts[2] = {(const float *)p.x, (const float *)p.imaginary};
  float *signals[2] = {(float *)task.scratch, (float *)task.scratch + p.size * DFT_SLOT};
  float *const roots = signals[1] + p.size * DFT_SLOT;
  float *const filter = roots + 2 * p.size;
  if (task.previous < 0) {
    for (qf_int i = 0; i < p.size; i++) set_root(roots + 2 * i, i, p.size);
    if (p.size > p.length) prepare_chirp(&p, signals, roots, filter, filter + 2 * p.size);
  }
  for (qf_int row = b.row * LANES; row < (b.row + b.rows) * LANES; row += LANES) {
    const qf_int lanes = min(LANES, p.rows - row);
    for (qf_int i = 0; i < p.size * DFT_SLOT; i++) signals[0][i] = 0;
    for (int part = 0; part < 2 && parts[part]; part++)
      for (qf_int lane = 0; lane < lanes; lane++) {
        const float *const from = parts[part] + (row + lane) * p.length;
        float *const to = signals[0] + part * LANES + lane;
        for (qf_int i = 0; i < p.length; i++) to[i * DFT_SLOT] = from[i];
      }
    if (p.size > p.length)
      bluestein(&p, signals, roots, filter, filter + 2 * p.size);
    else
      fft(signals, roots, p.size);
    for (int part = 0; part < 2; part++)
      for (qf_int lane = 0; lane < lanes; lane++) {
        const float *const from = signals[0] + part * LANES + lane;
        float *const to = (float *)p.y + (part * p.rows + row + lane) * p.bins;
        for (qf_int i = 0; i < p.bins; i++) to[i] = from[i * DFT_SLOT];
      }
  }
  return QF_OK;
}
