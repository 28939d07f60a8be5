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
  quantize_token(floats, (smoothing){0, 0}, floats, s->inputs, (uint8_t *)to, &r->scale,
                 &r->zero_point);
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
  const qf_int k = m->k;
  const char *row = m->rows, *weights = m->weights;
  vi sums[MOST_GATES][VECTORS];
  UNROLLED (g, gates)
    EACH_VECTOR (v) sums[g][v] = vi_set(0);
  for (const char *end = row + 4 * k; row != end; row += 4, weights += PANEL_BYTES) {
    const vi x = type == QF_U8S8 ? vi_splat_codes(row) : vi_splat(row);
    UNROLLED (g, gates)
      EACH_VECTOR (v) {
        const vi w = vi_load(weights + g * k * PANEL_BYTES + v * VECTOR_BYTES);
        sums[g][v] = multiply_add(type, sums[g][v], x, w);
      }
  }
  store_tile(to, gates, sums);
}

/* Each gate's sums for one panel of units, as [gate, row, unit]. */
INLINE void multiply_gates(const qf_stage *s, int gates, qf_int index, gemm_block *m, char *sums) {
  m->weights = (const char *)s->weights + index * gates * m->k * PANEL_BYTES;
  if (LANES > 1 && m->count == 1 && s->gemm_type == QF_U8S8) {
    gemv(m, QF_U8S8, gates, sums);
  } else if (LANES > 1 && m->count == 1 && s->gemm_type == QF_F32) {
    gemv(m, QF_F32, gates, sums);
  } else {
    for (qf_int gate = 0; gate < gates; gate += TILE_PANELS) {
      m->panels = min(TILE_PANELS, gates - gate);
      for (qf_int j = 0; j < m->panels; j++)
        m->to[j].sums = sums + (gate + j) * m->count * PANEL_BYTES;
      if (s->order)
        m->order = (const uint16_t *)s->order + (index * gates + gate) * (QF_INT16_STEPS + m->k);
      microkernels[s->gemm_type].run(m);
      m->weights += TILE_PANELS * m->k * PANEL_BYTES;
    }
  }
}

/* `n` units from `unit` on, at one time step, for the `count` sequences that are running. */
typedef struct {
  const running_row *running;
  char *sums;
  qf_int count, time, unit, n;
} cell_panel;

INLINE panel panel_sum(panel a, panel b) {
  EACH_VECTOR (v) a.v[v] = vf_add(a.v[v], b.v[v]);
  return a;
}

INLINE char *gate_at(const cell_panel *c, int gate, qf_int row) {
  return c->sums + (gate * c->count + row) * PANEL_BYTES;
}

/* What the input adds to a gate. The next time step's is fetched meanwhile. */
INLINE panel gate_input(const qf_recurrent *p, const cell_panel *c, int gate, qf_int row) {
  const float *given = (const float *)p->gates + c->time * p->gate_strides[0] +
                       c->running[row].sequence * p->gate_strides[1] + gate * p->first.units +
                       c->unit;
  PREFETCH((uintptr_t)given + (uintptr_t)((p->reverse ? -4 : 4) * p->gate_strides[0]));
  return load_floats(given, c->n);
}

INLINE vf gate_function(int cell, int gate, vf x) {
  if (cell == QF_RNN_RELU) return at_least(x, 0);
  if (cell == QF_RNN_TANH || cell == QF_GRU_CANDIDATE || (cell == QF_LSTM && gate == 2))
    return vf_tanh(x);
  return gated(vf_set(1), x);
}

/* Turns one gate's sums into its values, in place. A projection, and the product that a GRU's reset
 * gate has yet to scale, are only made floats. Short passes like this let the rows overlap. */
INLINE void open_gate(const qf_recurrent *p, const qf_stage *s, int cell, int gate,
                      const cell_panel *c) {
  const qf_int index = c->unit / PANEL * gates_of(cell) + gate;
  const char *terms = (const char *)s->terms + index * GATE_TERMS * PANEL_BYTES;
  const panel totals = load_panel(terms + GATE_WEIGHT_SUMS * PANEL_BYTES);
  const int32_t offset = s->gemm_type == QF_S16 ? 0 : CODE_OFFSET;
  for (qf_int row = 0; row < c->count; row++) {
    const running_row *r = &c->running[row];
    panel x = load_panel(gate_at(c, gate, row));
    if (s->gemm_type != QF_F32)
      EACH_VECTOR (v) {
        const vi zeros = vi_mul(vi_set(r->zero_point - offset), vf_bits(totals.v[v]));
        const vf scale = vf_load(terms + GATE_SCALES * PANEL_BYTES + v * VECTOR_BYTES);
        x.v[v] = vf_mul(vf_from_int(vi_sub(vf_bits(x.v[v]), zeros)), scale);
        x.v[v] = vf_mul(x.v[v], vf_set(r->scale));
      }
    if (cell == QF_GRU_CANDIDATE || (cell == QF_GRU && gate == 2))
      x = panel_sum(x, load_panel(terms + GATE_BIASES * PANEL_BYTES));
    if (cell != QF_PROJECTION && !(cell == QF_GRU && gate == 2))
      x = panel_sum(x, gate_input(p, c, cell == QF_GRU_CANDIDATE ? 2 : gate, row));
    store_panel(gate_at(c, gate, row), x);
  }
  if (cell == QF_PROJECTION || (cell == QF_GRU && gate == 2)) return;
  for (char *x = gate_at(c, gate, 0), *end = gate_at(c, gate + 1, 0); x != end; x += VECTOR_BYTES)
    vf_store(x, gate_function(cell, gate, vf_load(x)));
}

INLINE panel gru_blend(panel candidate, panel update, panel previous) {
  EACH_VECTOR (v) {
    const vf kept = vf_mul(update.v[v], vf_sub(previous.v[v], candidate.v[v]));
    candidate.v[v] = vf_add(candidate.v[v], kept);
  }
  return candidate;
}

/* The stage's result for one row, from its gates. */
INLINE panel cell_result(const qf_recurrent *p, int cell, const cell_panel *c, qf_int row) {
  const running_row *r = &c->running[row];
  float *const output = output_at(p, c->time, r->sequence) + c->unit;
  panel x[MOST_GATES];
  UNROLLED (g, (int)gates_of(cell)) x[g] = load_panel(gate_at(c, g, row));
  if (cell == QF_LSTM) {
    const qf_int at = r->sequence * p->first.units + c->unit;
    panel state = load_floats((const float *)(r->is_first ? p->cell : p->last_cell) + at, c->n);
    EACH_VECTOR (v) {
      state.v[v] = vf_add(vf_mul(x[1].v[v], state.v[v]), vf_mul(x[0].v[v], x[2].v[v]));
      x[0].v[v] = vf_mul(x[3].v[v], vf_tanh(state.v[v]));
    }
    store_floats((float *)p->last_cell + at, c->n, state);
  } else if (cell == QF_GRU) {
    panel candidate = gate_input(p, c, 2, row);
    EACH_VECTOR (v) candidate.v[v] = vf_tanh(vf_add(vf_mul(x[0].v[v], x[2].v[v]), candidate.v[v]));
    return gru_blend(candidate, x[1], load_floats(r->previous + c->unit, c->n));
  } else if (cell == QF_GRU_GATES) {
    const panel previous = load_floats(r->previous + c->unit, c->n);
    EACH_VECTOR (v) x[0].v[v] = vf_mul(x[0].v[v], previous.v[v]);
    /* The update gate waits for the second stage where that will write its result. */
    store_floats(output, c->n, x[1]);
  } else if (cell == QF_GRU_CANDIDATE) {
    return gru_blend(x[0], load_floats(output, c->n), load_floats(r->previous + c->unit, c->n));
  }
  return x[0];
}

INLINE void finish_cells(const qf_recurrent *p, const qf_stage *s, int cell, const cell_panel *c) {
  UNROLLED (gate, (int)gates_of(cell)) open_gate(p, s, cell, gate, c);
  for (qf_int row = 0; row < c->count; row++) {
    const running_row *r = &c->running[row];
    const qf_int at = r->sequence * s->units + c->unit;
    const panel y = cell_result(p, cell, c, row);
    if (s == &p->first && p->second.units) {
      store_floats((float *)p->inner + at, c->n, y);
      continue;
    }
    store_floats(output_at(p, c->time, r->sequence) + c->unit, c->n, y);
    if (r->is_last) store_floats((float *)p->last_hidden + at, c->n, y);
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
  gemm_block m = {.rows = scratch.rows,
                  .count = *scratch.count,
                  .pitch_bytes = stage_pitch(s),
                  .step_bytes = 4,
                  .k = stage_k(s)};
  cell_panel c = {.running = scratch.running, .sums = scratch.sums, .count = m.count, .time = time};
  const qf_int panels = m.count ? ceil_div(b.columns, PANEL) : 0;
  for (qf_int i = 0; i < panels; i++) {
    /* Every other step goes backwards, and so starts with the weights that are still in cache. */
    const qf_int index = b.column / PANEL + (step % 2 ? panels - 1 - i : i);
    c.unit = index * PANEL;
    c.n = s->units - c.unit;
    UNROLLED (cell, QF_CELL_COUNT) {
      if (cell != s->cell) continue;
      multiply_gates(s, (int)gates_of(cell), index, &m, c.sums);
      finish_cells(p, s, cell, &c);
    }
  }
  return QF_OK;
}
