/* From a panel of sums, still in the first-level cache, to outputs. */
#ifndef QF_EPILOGUE_H
#define QF_EPILOGUE_H

#include "requantize.h"

/* `lines` runs of `rows` rows of one panel. The runs follow each other in `sums`, and start
 * `line_pitch` rows apart in the output. */
typedef struct {
  char *sums;
  const char *channels;
  qf_int row, rows, lines, line_pitch, column, width;
} patch;

enum { NONE, FLOATS, CODES, CODES16 }; /* What a residual or an output is. */

INLINE const char *channels_of(const qf_epilogue *e, qf_int panel_index) {
  return (const char *)e->channels + panel_index * CHANNEL_PANELS * PANEL_BYTES;
}

/* What every sum starts from: it takes the input's zero point out. */
INLINE void starting_sums(const qf_epilogue *e, const char *channels, vi start[VECTORS]) {
  EACH_VECTOR (v)
    start[v] = vi_mul(vi_load(channels + v * VECTOR_BYTES), vi_set((int32_t)e->code_bias));
}

/* The patch's requantizer, which is open if its layer and its width allow. */
INLINE requantizer requantizer_of(const qf_epilogue *e, const patch *at) {
  requantizer o = {.channels = at->channels,
                   .epilogue = e,
                   .width = at->width,
                   .pitch = e->y.pitch,
                   .zero_point = (int32_t)e->y.zero_point,
                   .clamped = e->activation.clamped != 0};
  if (!e->bounded || at->width != written_width(at->width)) return o;
  o.codes = (char *)e->y.data + at->row * e->y.pitch + at->column;
  if (e->residual.data)
    o.residual = (const char *)e->residual.data + at->row * e->residual.pitch + at->column;
  return o;
}

/* Which stages a pass over a patch has. With constants here, each call becomes its own loop. */
typedef struct {
  int reads_sums, integer, per_row, residual, clamped, output;
  qf_int width;
} stages;

INLINE int kind_of(const qf_tensor *t) {
  return t->type == QF_FLOAT32 ? FLOATS : t->type == QF_UINT16 ? CODES16 : CODES;
}
INLINE qf_int type_of(int kind) {
  return kind == FLOATS ? QF_FLOAT32 : kind == CODES16 ? QF_UINT16 : QF_UINT8;
}

/* GCC would compare the fields in pairs, by way of memory, and so wait for all earlier stores. */
INLINE qf_int stages_key(const stages s) {
  return s.reads_sums | s.integer << 1 | s.per_row << 2 | s.clamped << 3 | s.residual << 4 |
         s.output << 8 | s.width << 12;
}

/* One row's results, as far as the pass takes them. */
INLINE panel finished_row(const qf_epilogue *e, const stages s, const panel terms[CHANNEL_PANELS],
                          const char *sums, qf_int row, qf_int column) {
  panel p = load_panel(sums);
  if (s.reads_sums)
    EACH_VECTOR (v) {
      vi sum = vf_bits(p.v[v]);
      if (s.per_row) {
        const vi zero_point = vi_splat((const int32_t *)e->row_zero_points + row);
        sum = vi_sub(sum, vi_mul(zero_point, vf_bits(terms[WEIGHT_SUMS].v[v])));
      }
      vf x = vf_mul(s.integer ? vf_from_int(sum) : p.v[v], terms[SCALES].v[v]);
      if (s.per_row) x = vf_mul(x, vf_set(((const float *)e->row_scales)[row]));
      p.v[v] = vf_add(x, terms[BIASES].v[v]);
    }
  if (s.residual != NONE) {
    qf_tensor residual = e->residual;
    residual.type = type_of(s.residual);
    const panel r = load_reals(&residual, row * residual.pitch + column, s.width);
    EACH_VECTOR (v) p.v[v] = vf_add(p.v[v], r.v[v]);
  }
  if (s.clamped) p = apply_clamp(&e->activation, p);
  if (s.output != NONE)
    EACH_VECTOR (v) p.v[v] = vf_mul(p.v[v], terms[GAINS].v[v]);
  return p;
}

INLINE void finish_pass(const qf_epilogue *epilogue, const patch *at, const stages s) {
  /* Copies, since any store through a char pointer could change the originals. */
  const qf_epilogue e = *epilogue;
  const patch b = *at;
  panel terms[CHANNEL_PANELS];
  UNROLLED (i, CHANNEL_PANELS) terms[i] = load_panel(b.channels + i * PANEL_BYTES);
  char *sums = b.sums;
  for (qf_int line = 0; line < b.lines; line++) {
    const qf_int first = b.row + line * b.line_pitch;
    for (qf_int row = first; row < first + b.rows; row++, sums += PANEL_BYTES) {
      const panel p = finished_row(&e, s, terms, sums, row, b.column);
      const qf_int index = row * e.y.pitch + b.column;
      if (s.output == NONE)
        store_panel(sums, p);
      else
        store_steps(&e.y, type_of(s.output), index, s.width, p);
    }
  }
}

/* A loop of its own for each combination that takes much of some common model's time. */
#ifdef MASKS
#define SPECIAL(...) SPECIAL_WIDTH(s.width, __VA_ARGS__)
#else
#define SPECIAL(...) SPECIAL_WIDTH(PANEL, __VA_ARGS__)
#endif
#define SPECIAL_WIDTH(columns, ...)                        \
  do {                                                     \
    const stages fixed = {.width = columns, __VA_ARGS__};  \
    if (LANES > 1 && stages_key(s) == stages_key(fixed)) { \
      finish_pass(e, at, fixed);                           \
      return;                                              \
    }                                                      \
  } while (0)

OUTLINED void finish_stages(const qf_epilogue *e, const patch *at, int reads_sums, int writes) {
  const stages s = {.reads_sums = reads_sums,
                    .integer = reads_sums && e->gemm_type != QF_F32 && !e->joined,
                    .per_row = reads_sums && e->row_scales,
                    .residual = reads_sums && e->residual.data ? kind_of(&e->residual) : NONE,
                    .clamped = writes && e->activation.clamped,
                    .output = writes ? kind_of(&e->y) : NONE,
                    .width = at->width};
  SPECIAL(.reads_sums = 1, .integer = 1, .output = FLOATS, .per_row = 1);
  SPECIAL(.reads_sums = 1, .integer = 1, .output = FLOATS, .per_row = 1, .residual = FLOATS);
  SPECIAL(.reads_sums = 1, .integer = 1, .per_row = 1);
  SPECIAL(.reads_sums = 1, .integer = 1);
  SPECIAL(.reads_sums = 1, .integer = 1, .output = CODES16);
  SPECIAL(.reads_sums = 1, .integer = 1, .output = CODES16, .clamped = 1);
  SPECIAL(.reads_sums = 1, .integer = 1, .output = CODES16, .residual = CODES16);
  SPECIAL(.reads_sums = 1, .integer = 1, .output = CODES);
  SPECIAL(.reads_sums = 1, .integer = 1, .output = FLOATS);
  SPECIAL(.reads_sums = 1, .integer = 1, .output = FLOATS, .clamped = 1);
  SPECIAL(.reads_sums = 1, .output = CODES);
  SPECIAL(.reads_sums = 1, .output = CODES16);
  SPECIAL(.reads_sums = 1, .output = CODES16, .clamped = 1);
  SPECIAL(.reads_sums = 1, .output = CODES16, .residual = CODES16);
  SPECIAL(.reads_sums = 1, .output = FLOATS);
  SPECIAL(.reads_sums = 1, .output = FLOATS, .clamped = 1);
  SPECIAL(.reads_sums = 1);
  SPECIAL(.output = CODES16);
  SPECIAL(.output = CODES);
  SPECIAL(.output = FLOATS);
#ifndef MASKS
  /* Narrow networks have many layers of 24 channels, which end in half a panel. */
  SPECIAL_WIDTH(PANEL / 2, .reads_sums = 1, .integer = 1, .output = CODES16);
  SPECIAL_WIDTH(PANEL / 2, .reads_sums = 1, .integer = 1, .output = CODES);
  SPECIAL_WIDTH(PANEL / 2, .reads_sums = 1, .integer = 1, .output = CODES, .residual = CODES);
  SPECIAL_WIDTH(PANEL / 2, .reads_sums = 1, .integer = 1, .output = FLOATS);
  SPECIAL_WIDTH(PANEL / 2, .reads_sums = 1, .integer = 1, .output = FLOATS, .clamped = 1);
  SPECIAL_WIDTH(PANEL / 2, .reads_sums = 1, .output = CODES16);
  SPECIAL_WIDTH(PANEL / 2, .reads_sums = 1, .output = FLOATS);
  SPECIAL_WIDTH(PANEL / 2, .reads_sums = 1, .output = FLOATS, .clamped = 1);
#endif
  finish_pass(e, at, s);
}

#undef SPECIAL
#undef SPECIAL_WIDTH

/* Whether a patch is a whole panel of a transformer's layer: from codes per token to floats. */
INLINE int holds_tokens(const qf_epilogue *e, const patch *at) {
  const int floats =
      e->y.type == QF_FLOAT32 && (!e->residual.data || e->residual.type == QF_FLOAT32);
  return e->row_scales && floats && at->width == PANEL && !e->activation.clamped && !e->slopes;
}

/* Finishes a tile of such a patch at once, so that its stores overlap the next tile's products. */
INLINE void write_tokens(const qf_epilogue *e, const patch *at, qf_int first, int rows,
                         vi sums[][VECTORS]) {
  const stages s = {.reads_sums = 1,
                    .integer = 1,
                    .per_row = 1,
                    .residual = e->residual.data ? FLOATS : NONE,
                    .width = PANEL};
  const qf_int row = at->row + first, pitch = e->y.pitch;
  float *const to = (float *)e->y.data + row * pitch + at->column;
  panel terms[CHANNEL_PANELS], x[MAX_MR];
  UNROLLED (i, CHANNEL_PANELS) terms[i] = load_panel(at->channels + i * PANEL_BYTES);
  UNROLLED (r, rows) x[r] = finished_row(e, s, terms, (char *)sums[r], row + r, at->column);
  if (e->activation.function != QF_IDENTITY) {
    float values[MAX_MR * PANEL];
    UNROLLED (r, rows) store_panel(values + r * PANEL, x[r]);
    apply_function(&e->activation, values, rows * PANEL);
    UNROLLED (r, rows) x[r] = load_panel(values + r * PANEL);
  }
  UNROLLED (r, rows)
    EACH_VECTOR (v) vf_store(to + r * pitch + v * LANES, vf_mul(x[r].v[v], terms[GAINS].v[v]));
}

/* For sums that could not stay in registers. */
INLINE void drain(const requantizer *o, const patch *at) {
  const char *from = at->sums;
  vi sums[2][VECTORS];
  for (qf_int line = 0; line < at->lines; line++)
    for (qf_int row = 0; row < at->rows; row += 2) {
      const int pair = row + 1 < at->rows;
      EACH_VECTOR (v) sums[0][v] = vi_load(from + v * VECTOR_BYTES);
      EACH_VECTOR (v) sums[1][v] = vi_load(from + pair * PANEL_BYTES + v * VECTOR_BYTES);
      if (pair)
        write_tile(o, line * at->line_pitch + row, 2, sums);
      else
        write_tile(o, line * at->line_pitch + row, 1, sums);
      from += (1 + pair) * PANEL_BYTES;
    }
}

INLINE void apply_slopes(const float *slopes, const patch *at) {
  const panel slope = load_floats(slopes + at->column, at->width);
  char *const end = at->sums + at->lines * at->rows * PANEL_BYTES;
  for (char *row = at->sums; row != end; row += PANEL_BYTES) {
    panel x = load_panel(row);
    EACH_VECTOR (v) x.v[v] = vf_leaky_relu(x.v[v], slope.v[v]);
    store_panel(row, x);
  }
}

OUTLINED void finish(const qf_epilogue *e, const patch *at) {
  const requantizer o = requantizer_of(e, at);
  if (is_open(&o)) {
    drain(&o, at);
    return;
  }
  const int plain = e->activation.function == QF_IDENTITY;
  finish_stages(e, at, 1, plain);
  if (plain) return;
  if (e->slopes)
    apply_slopes((const float *)e->slopes, at);
  else
    apply_function(&e->activation, (float *)at->sums, at->lines * at->rows * PANEL);
  finish_stages(e, at, 0, 1);
}

#endif
