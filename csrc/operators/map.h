/* Elementwise arithmetic on floats and codes, with any strides, and an activation.
 * Scratch: a chunk of floats for each of the four tensors. */
#include "../microkernels/functions.h"
#include "walk.h"

#define CHUNK (16 * PANEL)
#define COLOURS 3

/* A chunk of an operand as real numbers, in `buffer` unless it is that already. */
INLINE const float *map_operand(const qf_tensor *tensor, qf_int at, qf_int step, qf_int n,
                                float *buffer, char *spare) {
  qf_tensor t = *tensor;
  if (step == 1 && t.type == QF_FLOAT32 && n % PANEL == 0) return (const float *)t.data + at;
  if (step == 0) {
    store_panel(buffer, load_reals(&t, at, 1));
    const panel same = panel_of(vf_set(buffer[0]));
    for (qf_int i = 0; i < n; i += PANEL) store_panel(buffer + i, same);
    return buffer;
  }
  if (step != 1) {
    copy_strided(spare, 1, element(&t, at), step, n, size_of(t.type));
    t.data = spare;
    at = 0;
  }
  for (qf_int i = 0; i < n; i += PANEL) store_panel(buffer + i, load_reals(&t, at + i, n - i));
  return buffer;
}

INLINE vf combined(const qf_map *p, qf_int operation, vf a, vf b, vf c) {
  switch (operation) {
  case QF_ADD: return vf_add(vf_mul(a, vf_set(p->a_weight)), vf_mul(b, vf_set(p->b_weight)));
  case QF_MUL: return vf_mul(a, b);
  case QF_DIV: return vf_div(a, b);
  case QF_MAXIMUM: return vf_larger(a, b);
  case QF_MINIMUM: return vf_negate(vf_larger(vf_negate(a), vf_negate(b)));
  case QF_PRELU: return vf_leaky_relu(a, b);
  case QF_BATCH_NORM: return vf_add(vf_mul(a, b), c);
  default: return a;
  }
}

INLINE void combine(const qf_map *p, const float *const operands[3], float *out, qf_int n) {
  const qf_int operation = p->operation;
  for (qf_int i = 0; i < round_up(n, PANEL); i += LANES) {
    const vf a = vf_load(operands[0] + i), b = vf_load(operands[1] + i);
    vf_store(out + i, combined(p, operation, a, b, vf_load(operands[2] + i)));
  }
}

/* One pass in registers, for dense rows and no function. The tensors are y, a, b and c. */
INLINE void map_panel(const qf_map *p, qf_int operation, const qf_tensor t[4], const qf_int at[4],
                      qf_int i, qf_int n) {
  panel x = load_reals(&t[1], at[1] + i, n), b = x, c = x;
  if (operation != QF_CAST) b = load_reals(&t[2], at[2] + i, n);
  if (operation == QF_BATCH_NORM) c = load_reals(&t[3], at[3] + i, n);
  EACH_VECTOR (v) x.v[v] = combined(p, operation, x.v[v], b.v[v], c.v[v]);
  store_reals(&t[0], at[0] + i, n, apply_clamp(&p->activation, x));
}

/* Unless rows are `shorter` than a panel, the last panel may overlap the one before. */
INLINE void map_rows(const qf_map *given, cursor *c, qf_int operation, qf_int y, qf_int a, qf_int b,
                     int shorter) {
  const qf_map copy = *given, *p = &copy;
  qf_tensor t[4] = {p->y, p->a, p->b, p->c};
  t[0].type = y, t[1].type = a, t[2].type = b;
  const qf_int n = c->n;
  while (c->rows) {
    const qf_int rows = rows_in_line(&given->walk, c);
    qf_int at[4] = {c->at[0], c->at[1], c->at[2], c->at[3]};
    for (qf_int row = 0; row < rows; row++) {
      if (shorter)
        map_panel(p, operation, t, at, 0, min(n, PANEL - 1));
      else
        for (qf_int i = 0; i < n; i += PANEL)
          map_panel(p, operation, t, at, min(i, n - PANEL), PANEL);
      UNROLLED (k, 4) at[k] += p->walk.strides[4 + k];
    }
    skip_rows(&given->walk, c, rows);
  }
}

/* A loop of its own for each combination that takes much of some common model's time. */
#define SPECIAL(operation_, y_, a_, b_)                                                      \
  if (p->operation == operation_ && p->y.type == y_ && p->a.type == a_ && p->b.type == b_) { \
    map_rows(p, c, operation_, y_, a_, b_, 0);                                               \
    return;                                                                                  \
  }

OUTLINED void map_dense(const qf_map *p, cursor *c) {
  if (c->n < PANEL) {
    map_rows(p, c, p->operation, p->y.type, p->a.type, p->b.type, 1);
    return;
  }
  SPECIAL(QF_CAST, QF_UINT8, QF_UINT8, QF_FLOAT32)
  SPECIAL(QF_ADD, QF_UINT8, QF_UINT8, QF_UINT8)
  SPECIAL(QF_MUL, QF_UINT8, QF_UINT8, QF_UINT8)
  SPECIAL(QF_BATCH_NORM, QF_UINT8, QF_UINT8, QF_FLOAT32)
  SPECIAL(QF_ADD, QF_UINT16, QF_UINT16, QF_UINT16)
  SPECIAL(QF_MUL, QF_UINT16, QF_UINT16, QF_UINT16)
  map_rows(p, c, p->operation, p->y.type, p->a.type, p->b.type, 0);
}

#undef SPECIAL

/* Whether the next rows are planes of floats that become the 8-bit codes of an image's pixels. */
INLINE int quantizes_colours(const qf_map *p, const cursor *c) {
  const int plain = p->operation == QF_CAST && p->activation.function == QF_IDENTITY &&
                    p->a.type == QF_FLOAT32 && p->y.type == QF_UINT8;
  return plain && c->step[0] == COLOURS && c->step[1] == 1 && p->walk.strides[4] == 1 &&
         c->rows >= COLOURS && rows_in_line(&p->walk, c) == COLOURS;
}

/* With all colours at hand, the compiler interleaves them by vectors, and not byte by byte. */
OUTLINED void quantize_colours(const qf_map *given, const cursor *c) {
  const qf_map p = *given;
  uint8_t planes[COLOURS][CHUNK];
  qf_tensor y = p.y;
  y.type = QF_UINT8;
  for (qf_int first = 0; first < c->n; first += CHUNK) {
    const qf_int n = min(CHUNK, c->n - first);
    UNROLLED (k, COLOURS) {
      const float *from = (const float *)p.a.data + c->at[1] + k * p.walk.strides[5] + first;
      y.data = planes[k];
      for (qf_int i = 0; i < n; i += PANEL)
        store_reals(&y, i, PANEL, apply_clamp(&p.activation, load_floats(from + i, n - i)));
    }
    uint8_t *const to = (uint8_t *)p.y.data + c->at[0] + COLOURS * first;
    for (qf_int i = 0; i < n; i++)
      UNROLLED (k, COLOURS) to[COLOURS * i + k] = planes[k][i];
  }
}

PREPARE qf_prepare_map(void *arguments, qf_team team) {
  qf_map *p = (qf_map *)arguments;
  const double cycles = p->activation.function == QF_IDENTITY ? 0.6 : 1.5;
  return (qf_work){.tasks = prepare_walk(&p->walk, team, cycles), .scratch_bytes = 4 * 4 * CHUNK};
}

static int qf_run_map(const void *arguments, qf_task task) {
  const qf_map *p = (const qf_map *)arguments;
  const qf_tensor *const tensors[3] = {&p->a, &p->b, &p->c};
  const qf_activation activation = p->activation;
  const int computes = p->operation != QF_CAST || activation.function != QF_IDENTITY;
  float *const buffers = (float *)task.scratch, *const out = buffers + 3 * CHUNK;
  const float *operands[3] = {buffers, buffers, buffers};
  qf_int loaded[3] = {PTRDIFF_MIN, PTRDIFF_MIN, PTRDIFF_MIN};
  cursor c;
  start_walk(&p->walk, task.index, &c);
  int dense = LANES > 1 && c.step[0] == 1 && activation.function == QF_IDENTITY;
  for (int t = 0; t < 3 && tensors[t]->data; t++) dense &= c.step[t + 1] == 1;
  if (LANES > 1 && dense) map_dense(p, &c);
  for (; LANES > 1 && quantizes_colours(p, &c); skip_rows(&p->walk, &c, COLOURS))
    quantize_colours(p, &c);
  for (; c.rows; next_row(&p->walk, &c))
    for (qf_int first = 0; first < c.n; first += CHUNK) {
      const qf_int n = min(CHUNK, c.n - first), at = c.at[0] + first * c.step[0];
      for (int t = 0; t < 3 && tensors[t]->data; t++) {
        /* An operand that is broadcast over the rows is converted once. */
        const qf_int from = c.at[t + 1] + first * c.step[t + 1];
        if (c.n > CHUNK || from != loaded[t])
          operands[t] =
              map_operand(tensors[t], from, c.step[t + 1], n, buffers + t * CHUNK, (char *)out);
        loaded[t] = from;
      }
      const float *result = computes ? out : operands[0];
      if (computes) combine(p, operands, out, n);
      if (activation.function != QF_IDENTITY) apply_function(&activation, out, n);
      qf_tensor y = p->y;
      y.data = c.step[0] == 1 ? element(&y, at) : (char *)out;
      for (qf_int i = 0; i < n; i += PANEL)
        store_reals(&y, i, n - i, apply_clamp(&activation, load_panel(result + i)));
      if (c.step[0] != 1) copy_strided(element(&p->y, at), c.step[0], out, 1, n, size_of(y.type));
    }
  return QF_OK;
}
