/* Elementwise arithmetic on floats and codes, with any strides, and an activation.
 * Scratch: a chunk of floats for each of the four tensors. */
#include "functions.h"
#include "walk.h"

#define CHUNK (16 * PANEL)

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
    t.data = spare, at = 0;
  }
  for (qf_int i = 0; i < n; i += PANEL) store_panel(buffer + i, load_reals(&t, at + i, n - i));
  return buffer;
}

#define COMBINE(name, result)                                              \
  case QF_##name:                                                          \
    for (qf_int i = 0; i < round_up(n, PANEL); i += LANES) {               \
      const vf a = vf_load(operands[0] + i), b = vf_load(operands[1] + i); \
      vf_store(out + i, result);                                           \
    }                                                                      \
    break

INLINE void combine(const qf_map *p, const float *const operands[3], float *out, qf_int n) {
  const vf a_weight = vf_set(p->a_weight), b_weight = vf_set(p->b_weight);
  switch (p->operation) {
    COMBINE(ADD, vf_add(vf_mul(a, a_weight), vf_mul(b, b_weight)));
    COMBINE(MUL, vf_mul(a, b));
    COMBINE(DIV, vf_div(a, b));
    COMBINE(MAXIMUM, vf_larger(a, b));
    COMBINE(MINIMUM, vf_negate(vf_larger(vf_negate(a), vf_negate(b))));
    COMBINE(BATCH_NORM, vf_add(vf_mul(a, b), vf_load(operands[2] + i)));
    COMBINE(CAST, ((void)b, a));
  }
}

#undef COMBINE

static int qf_run_map(const void *arguments, qf_task task) {
  const qf_map *p = (const qf_map *)arguments;
  const qf_tensor *const tensors[3] = {&p->a, &p->b, &p->c};
  const qf_activation activation = p->activation;
  const int computes = p->operation != QF_CAST || activation.function != QF_IDENTITY;
  float *const buffers = (float *)task.scratch, *const out = buffers + 3 * CHUNK;
  const float *operands[3] = {buffers, buffers, buffers};
  qf_int loaded[3] = {-1, -1, -1};
  cursor c;
  for (start_walk(&p->walk, task.index, &c); c.rows; next_row(&p->walk, &c))
    for (qf_int first = 0; first < c.n; first += CHUNK) {
      const qf_int n = least(CHUNK, c.n - first), at = c.at[0] + first * c.step[0];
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
