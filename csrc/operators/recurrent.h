/* LSTMs, GRUs and RNNs over a whole sequence. Each time step is one round of tasks, or two where a
 * second product needs all of the first's result. A stage's grid is sequences by units, and its
 * weights hold for each panel of units one panel for each gate. The state of the step before is
 * read from `y`.
 * Scratch: each gate's sums for a block of rows, the rows as the product reads them, one row of
 * floats, and a note on each row. */
#include "../microkernels/rows.h"
#include "../microkernels/table.h"
#include "tasks.h"

#define MOST_GATES 4
#define MOST_SEQUENCES (LANES > 1 ? 48 : MR)
/* Weights that fit no first-level cache arrive at about this rate. */
#define WEIGHT_BYTES_A_CYCLE 24

enum { GATE_WEIGHT_SUMS, GATE_SCALES, GATE_BIASES, GATE_TERMS };

/* A sequence that runs at this time step, and the scale of its row of the product. */
typedef struct {
  const float *previous;
  qf_int sequence;
  float scale;
  int32_t zero_point, is_first, is_last;
} running_row;

typedef struct {
  char *sums, *rows;
  float *floats;
  running_row *running;
  qf_int *count;
} stage_scratch;

INLINE qf_int gates_of(qf_int cell) {
  return cell == QF_LSTM ? 4 : cell == QF_GRU ? 3 : cell == QF_GRU_GATES ? 2 : 1;
}

INLINE qf_int stage_k(const qf_stage *s) {
  return ceil_div(s->inputs, microkernels[s->gemm_type].packing.kr);
}

/* Rows a large power of two apart would share cache sets. */
INLINE qf_int stage_pitch(const qf_stage *s) { return round_up(4 * stage_k(s), 64) | 64; }

/* Where the four parts of the scratch after the sums start, and where it ends. */
INLINE void stage_offsets(const qf_stage *s, qf_int offsets[5]) {
  offsets[0] = MOST_GATES * s->grid.row_block * PANEL_BYTES;
  offsets[1] = offsets[0] + s->grid.row_block * stage_pitch(s);
  offsets[2] = offsets[1] + 4 * round_up(s->inputs, STRANDS);
  offsets[3] = offsets[2] + s->grid.row_block * (qf_int)sizeof(running_row);
  offsets[4] = offsets[3] + (qf_int)sizeof(qf_int);
}

INLINE qf_work prepare_stage(qf_stage *s, qf_int batch, qf_team team) {
  const qf_int mr = microkernels[s->gemm_type].packing.mr, columns = gates_of(s->cell) * s->units;
  const double streaming = 4.0 * (double)(stage_k(s) * columns) / WEIGHT_BYTES_A_CYCLE;
  const double outputs = (double)batch * (double)columns;
  const double cycles = gemm_cycles(s->gemm_type, outputs * (double)s->inputs) + 2 * outputs;
  qf_int tasks = wanted_tasks(team, cycles > streaming ? cycles : streaming), offsets[5];
  /* With few rows, what counts is that each thread keeps its share of the weights in its cache. */
  if (batch < 2 * mr) tasks = min(tasks, team.threads);
  const qf_int down = max(ceil_div(batch, MOST_SEQUENCES), tasks / ceil_div(s->units, PANEL));
  s->grid = (qf_grid){.rows = batch,
                      .columns = s->units,
                      .row_block = min(block_size(batch, down, mr), max(batch, 1)),
                      .column_block = block_size(s->units, ceil_div(tasks, max(down, 1)), PANEL)};
  stage_offsets(s, offsets);
  return (qf_work){.tasks = blocks_in(&s->grid), .scratch_bytes = offsets[4]};
}

PREPARE qf_prepare_recurrent(void *arguments, qf_team team) {
  qf_recurrent *p = (qf_recurrent *)arguments;
  const qf_work first = prepare_stage(&p->first, p->batch, team);
  const qf_work second = p->second.units ? prepare_stage(&p->second, p->batch, team) : first;
  return (qf_work){.tasks = max(first.tasks, second.tasks),
                   .scratch_bytes = max(first.scratch_bytes, second.scratch_bytes),
                   .rounds = p->second.units ? 2 * p->steps : p->steps};
}

INLINE int64_t length_of(const qf_recurrent *p, qf_int sequence) {
  return p->lengths ? ((const int64_t *)p->lengths)[sequence] : p->steps;
}

INLINE float *output_at(const qf_recurrent *p, qf_int time, qf_int sequence) {
  return (float *)p->y + time * p->y_strides[0] + sequence * p->y_strides[1];
}

/* Writes a row as the stage's microkernel reads it. */
INLINE void stage_row(const qf_stage *s, const float *x, float *floats, char *to, running_row *r) {
  if (s->gemm_type == QF_F32) {
    copy_bytes(to, x, 4 * s->inputs);
    return;
  }
  for (qf_int i = 0; i < s->inputs; i += PANEL)
    store_panel(floats + i, load_floats(x + i, s->inputs - i));
  quantize_token(floats, s->inputs, (uint8_t *)to, &r->scale, &r->zero_point);
  if (s->gemm_type != QF_S16) return;
  for (qf_int i = s->inputs - 1; i >= 0; i--) {
    const int16_t wide = (uint8_t)to[i];
    copy_bytes(to + 2 * i, &wide, 2);
  }
}

/* Collects the block's sequences that run at this time. */
OUTLINED int collect_rows(const qf_recurrent *p, const qf_stage *s, const block *b, qf_int time,
                          const stage_scratch *scratch) {
  const qf_int width = p->first.inputs, before = p->reverse ? time + 1 : time - 1;
  qf_int count = 0;
  for (qf_int i = b->row; i < b->row + b->rows; i++) {
    const int64_t length = length_of(p, i);
    if (length < 0 || length > p->steps) return QF_BAD_INDEX;
    if (time >= length) continue;
    running_row *r = &scratch->running[count];
    *r = (running_row){.sequence = i,
                       .is_first = p->reverse ? time == length - 1 : time == 0,
                       .is_last = p->reverse ? time == 0 : time == length - 1};
    r->previous = r->is_first ? (const float *)p->hidden + i * width : output_at(p, before, i);
    const float *x = s == &p->first ? r->previous : (const float *)p->inner + i * s->inputs;
    stage_row(s, x, scratch->floats, scratch->rows + count * stage_pitch(s), r);
    count++;
  }
  *scratch->count = count;
  return QF_OK;
}

/* Past its end a sequence gives zeros. An empty one keeps its first states. */
OUTLINED void pass_ended_rows(const qf_recurrent *p, const qf_stage *s, const block *b,
                              qf_int time) {
  const int gives_output = s == &p->second || !p->second.units;
  for (qf_int i = b->row; i < b->row + b->rows; i++) {
    const qf_int at = i * s->units + b->column, bytes = 4 * b->columns;
    if (time < length_of(p, i)) continue;
    if (gives_output) fill_bytes(output_at(p, time, i) + b->column, 0, bytes);
    if (time > 0) continue;
    if (gives_output) copy_bytes((float *)p->last_hidden + at, (float *)p->hidden + at, bytes);
    if (s->cell == QF_LSTM) copy_bytes((float *)p->last_cell + at, (float *)p->cell + at, bytes);
  }
}

/* One row has too few sums to hide an addition's latency, so all gates are summed at once. */
INLINE void gemv(const gemm_block *m, int type, int gates, char *to) {
  vi sums[MOST_GATES][VECTORS];
  UNROLLED (g, gates)
    EACH_VECTOR (v) sums[g][v] = vi_set(0);
  for (qf_int i = 0; i < m->k; i++) {
    const vi x = type == QF_U8S8 ? vi_splat_codes(m->rows + 4 * i) : vi_splat(m->rows + 4 * i);
    UNROLLED (g, gates) {
      const char *weights = m->weights + (g * m->k + i) * PANEL_BYTES;
      EACH_VECTOR (v)
        sums[g][v] = multiply_add(type, sums[g][v], x, vi_load(weights + v * VECTOR_BYTES));
    }
  }
  store_tile(to, gates, sums);
}

/* Each gate's sums for one panel of units, as [gate, row, unit]. */
OUTLINED void multiply_gates(const qf_stage *s, qf_int index, const stage_scratch *scratch) {
  const qf_int gates = gates_of(s->cell), k = stage_k(s), first = index * gates;
  gemm_block m = {.rows = scratch->rows,
                  .weights = (const char *)s->weights + first * k * PANEL_BYTES,
                  .count = *scratch->count,
                  .pitch_bytes = stage_pitch(s),
                  .step_bytes = 4,
                  .k = k};
  if (LANES > 1 && m.count == 1) {
    UNROLLED (n, MOST_GATES) {
      if (n + 1 != gates) continue;
      if (s->gemm_type == QF_U8S8) gemv(&m, QF_U8S8, n + 1, scratch->sums);
      if (s->gemm_type == QF_F32) gemv(&m, QF_F32, n + 1, scratch->sums);
    }
    if (s->gemm_type == QF_U8S8 || s->gemm_type == QF_F32) return;
  }
  for (qf_int gate = 0; gate < gates; gate += TILE_PANELS) {
    m.panels = min(TILE_PANELS, gates - gate);
    for (qf_int j = 0; j < m.panels; j++)
      m.to[j].sums = scratch->sums + (gate + j) * m.count * PANEL_BYTES;
    if (s->order) m.order = (const uint16_t *)s->order + (first + gate) * (QF_INT16_STEPS + k);
    microkernels[s->gemm_type].run(&m);
    m.weights += TILE_PANELS * k * PANEL_BYTES;
  }
}

/* One row's products for a gate, with the gate's bias. */
INLINE panel gate_product(const qf_stage *s, const char *terms, const char *sums,
                          const running_row *r) {
  const panel biases = load_panel(terms + GATE_BIASES * PANEL_BYTES);
  panel x = load_panel(sums);
  if (s->gemm_type != QF_F32) {
    const panel totals = load_panel(terms + GATE_WEIGHT_SUMS * PANEL_BYTES);
    const panel scales = load_panel(terms + GATE_SCALES * PANEL_BYTES);
    const vi zero_point = vi_set(r->zero_point - (s->gemm_type == QF_S16 ? 0 : CODE_OFFSET));
    EACH_VECTOR (v) {
      const vi sum = vi_sub(vf_bits(x.v[v]), vi_mul(zero_point, vf_bits(totals.v[v])));
      x.v[v] = vf_mul(vf_mul(vf_from_int(sum), scales.v[v]), vf_set(r->scale));
    }
  }
  EACH_VECTOR (v) x.v[v] = vf_add(x.v[v], biases.v[v]);
  return x;
}

INLINE vf vf_sigmoid(vf x) { return gated(vf_set(1), x); }

INLINE vf gru_blend(vf candidate, vf update, vf previous) {
  return vf_add(candidate, vf_mul(update, vf_sub(previous, candidate)));
}

/* Applies the gates to `n` units of one row, from `unit` on. `x` holds their products. */
INLINE void finish_cell(const qf_recurrent *p, const qf_stage *s, int cell, qf_int time,
                        const running_row *r, qf_int unit, qf_int n, const panel x[MOST_GATES]) {
  const qf_int at = r->sequence * s->units + unit;
  const float *given =
      (const float *)p->gates + time * p->gate_strides[0] + r->sequence * p->gate_strides[1] + unit;
  panel added[MOST_GATES], y = x[0];
  if (cell == QF_GRU_CANDIDATE) given += 2 * s->units;
  if (cell != QF_PROJECTION)
    UNROLLED (g, (int)gates_of(cell)) added[g] = load_floats(given + g * s->units, n);
#define GATE(g) vf_add(x[g].v[v], added[g].v[v])
  if (cell == QF_LSTM) {
    panel c = load_floats((const float *)(r->is_first ? p->cell : p->last_cell) + at, n);
    EACH_VECTOR (v) {
      const vf kept = vf_mul(vf_sigmoid(GATE(1)), c.v[v]);
      c.v[v] = vf_add(kept, vf_mul(vf_sigmoid(GATE(0)), vf_tanh(GATE(2))));
      y.v[v] = vf_mul(vf_sigmoid(GATE(3)), vf_tanh(c.v[v]));
    }
    store_floats((float *)p->last_cell + at, n, c);
  } else if (cell == QF_GRU) {
    const panel previous = load_floats(r->previous + unit, n);
    EACH_VECTOR (v) {
      const vf candidate = vf_tanh(vf_add(vf_mul(vf_sigmoid(GATE(0)), x[2].v[v]), added[2].v[v]));
      y.v[v] = gru_blend(candidate, vf_sigmoid(GATE(1)), previous.v[v]);
    }
  } else if (cell == QF_GRU_GATES) {
    panel update;
    y = load_floats(r->previous + unit, n);
    EACH_VECTOR (v) y.v[v] = vf_mul(vf_sigmoid(GATE(0)), y.v[v]);
    EACH_VECTOR (v) update.v[v] = vf_sigmoid(GATE(1));
    /* The update gate waits for the second stage where that will write its result. */
    store_floats(output_at(p, time, r->sequence) + unit, n, update);
  } else if (cell == QF_GRU_CANDIDATE) {
    const panel previous = load_floats(r->previous + unit, n);
    const panel update = load_floats(output_at(p, time, r->sequence) + unit, n);
    EACH_VECTOR (v) y.v[v] = gru_blend(vf_tanh(GATE(0)), update.v[v], previous.v[v]);
  } else if (cell != QF_PROJECTION) {
    EACH_VECTOR (v) y.v[v] = cell == QF_RNN_TANH ? vf_tanh(GATE(0)) : at_least(GATE(0), 0);
  }
#undef GATE
  if (s == &p->first && p->second.units) {
    store_floats((float *)p->inner + at, n, y);
    return;
  }
  store_floats(output_at(p, time, r->sequence) + unit, n, y);
  if (r->is_last) store_floats((float *)p->last_hidden + at, n, y);
}

INLINE void finish_cells(const qf_recurrent *p, const qf_stage *s, int cell, qf_int time,
                         qf_int index, const stage_scratch *scratch) {
  const qf_int count = *scratch->count, unit = index * PANEL, term_bytes = GATE_TERMS * PANEL_BYTES;
  const char *terms = (const char *)s->terms + index * gates_of(cell) * term_bytes;
  for (qf_int row = 0; row < count; row++) {
    const running_row *r = &scratch->running[row];
    panel x[MOST_GATES];
    UNROLLED (g, (int)gates_of(cell))
      x[g] = gate_product(s, terms + g * term_bytes,
                          scratch->sums + (g * count + row) * PANEL_BYTES, r);
    finish_cell(p, s, cell, time, r, unit, s->units - unit, x);
  }
}

static int qf_run_recurrent(const void *arguments, qf_task task) {
  const qf_recurrent *p = (const qf_recurrent *)arguments;
  const qf_int stages = p->second.units ? 2 : 1, step = task.round / stages;
  const qf_int time = p->reverse ? p->steps - 1 - step : step;
  const qf_stage *s = task.round % stages ? &p->second : &p->first;
  if (task.index >= blocks_in(&s->grid)) return QF_OK;
  const block b = block_of(&s->grid, task.index);
  qf_int offsets[5];
  stage_offsets(s, offsets);
  const stage_scratch scratch = {.sums = task.scratch,
                                 .rows = task.scratch + offsets[0],
                                 .floats = (float *)(task.scratch + offsets[1]),
                                 .running = (running_row *)(task.scratch + offsets[2]),
                                 .count = (qf_int *)(task.scratch + offsets[3])};
  if (!has_rows(&s->grid, task, &b) && collect_rows(p, s, &b, time, &scratch) != QF_OK)
    return QF_BAD_INDEX;
  if (*scratch.count < b.rows) pass_ended_rows(p, s, &b, time);
  const qf_int panels = *scratch.count ? ceil_div(b.columns, PANEL) : 0;
  for (qf_int i = 0; i < panels; i++) {
    /* Every other step goes backwards, and so starts with the weights that are still in cache. */
    const qf_int index = b.column / PANEL + (step % 2 ? panels - 1 - i : i);
    multiply_gates(s, index, &scratch);
    UNROLLED (cell, QF_CELL_COUNT)
      if (cell == s->cell) finish_cells(p, s, cell, time, index, &scratch);
  }
  return QF_OK;
}
