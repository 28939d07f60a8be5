/* What each kernel is told. A step is one kernel, its arguments, and a number of tasks that may
 * run in any order. The lists below declare the structs and also describe them to Python.
 * Sizes and strides count elements unless a name says bytes. Python leaves a kernel's `grid`, and
 * the fields after it, for the kernel's own `prepare` to fill. */
#ifndef QF_ARGUMENTS_H
#define QF_ARGUMENTS_H

#include <stddef.h>
#include <stdint.h>

typedef ptrdiff_t qf_int;

#define QF_RANK 8
#define QF_INT16_STEPS 4 /* See microkernels/gemm_int16.h. */
#define QF_INT16_MR 3
#define QF_SPAN_MR 6 /* See microkernels/overflow_bound.h. */
#define QF_SEGMENT_STEPS 16
#define QF_SEGMENT_BOUNDS 16
#define QF_SHALLOW_STEPS 128 /* The most that microkernels/gemm_shallow.h takes. */
#define QF_SPARSE_PANELS 8   /* See microkernels/gemm_sparse.h. */
#define QF_CACHE_BLOCK 64    /* See operators/cache.h. */
#define QF_HIDDEN \
  -1e38f /* A key whose mask is no more than this has a weight of exactly zero ... */
#define QF_VISIBLE -1e30f /* ... if another key of the row has at least this. */
#define QF_CHAIN_STAGES 16

/* clang-format off */
#define QF_TYPES(X) X(FLOAT32) X(UINT8) X(UINT16) X(INT8) X(BOOL) X(INT32) X(INT64)

/* The GEMM microkernels, by what they multiply: uint8 codes by int8 weights, the same with int16
 * accumulation in fixed groups or in spans proved at run time, int16 by int16, or floats. The last
 * two are U8S8 on Arm's lanes and on its matrix products. */
#define QF_GEMM_TYPES(X) X(U8S8) X(U8S8_INT16) X(U8S8_SPANS) X(U8S8_SHALLOW) \
  X(S16) X(S16_PAIRED) X(F32) X(U8S8_LANES) X(U8S8_MATRIX)

#define QF_FUNCTIONS(X) \
  X(IDENTITY) X(ABS) X(COS) X(ELU) X(ERF) X(EXP) X(GELU) X(GELU_TANH) X(HARDSIGMOID) X(HARDSWISH) \
  X(LEAKY_RELU) X(LOG) X(MISH) X(RSQRT) X(SIGMOID) X(SILU) X(SIN) X(SOFTPLUS) X(SQRT) X(TANH) \
  X(COARSE_ELU) X(COARSE_ERF) X(COARSE_SOFTPLUS) X(ERFC_GELU)

#define QF_OPERATIONS(X) \
  X(CAST) X(ADD) X(MUL) X(DIV) X(MAXIMUM) X(MINIMUM) X(BATCH_NORM) X(EQ) X(NE) X(LT) X(LE) X(AND) \
  X(OR) X(FLOOR_DIVIDE) X(REMAINDER) X(WHERE) X(OFFSET) X(SUM) X(AMAX) X(AMIN) X(ARGMAX) \
  X(CUMSUM) X(LAYER_NORM) X(RMS_NORM) X(SOFTMAX) X(LOG_SOFTMAX) X(ARANGE) X(NEAREST) X(PRELU) X(REFLECT) \
  X(REPLICATE) X(CIRCULAR) X(PROD) X(CUMPROD) X(LINEAR) X(CUBIC) X(ZEROS) X(BORDER) X(REFLECTION) \
  X(FLOOR) X(CEIL) X(TRUNC) X(ROUND) X(SIGN) X(ROUND_FLOAT16) X(ROUND_BFLOAT16) X(EXP2) X(EXPM1) \
  X(LOG1P) X(LOG2) X(LOG10) X(TAN) X(SINH) X(COSH) X(ASIN) X(ACOS) X(ATAN) X(ASINH) X(ACOSH) \
  X(ATANH) X(ATAN2) X(HYPOT) X(COPYSIGN) X(POW) X(FMOD)

/* What a stage of a recurrent layer makes of its product. A GRU that resets its state before the
 * product takes two stages, GRU_GATES and GRU_CANDIDATE. */
#define QF_CELLS(X) X(LSTM) X(PROJECTION) X(GRU) X(GRU_GATES) X(GRU_CANDIDATE) X(RNN_TANH) X(RNN_RELU)

#define QF_STATUSES(X) X(OK) X(BAD_INDEX) X(ZERO_DIVISOR) X(INTERRUPTED) X(OVERFLOW)

/* Rows `pitch` apart. Codes are read as (code - zero_point) * scale and written as
 * round(real * scale) + zero_point, so an output holds the inverse of its scale. */
#define QF_FIELDS_tensor(PTR, INT, INTS, REAL, PART) \
  PTR(data) INT(type) INT(pitch) INT(zero_point) REAL(scale)

#define QF_FIELDS_activation(PTR, INT, INTS, REAL, PART) \
  INT(function) INT(clamped) REAL(parameter) REAL(low) REAL(high)

/* Turns sums into outputs. For each panel of columns, `channels` holds four panels: the weights'
 * sums, the scales, the biases and the gains. `code_bias` times the first starts every sum.
 * A leaky ReLU takes its parameter from `slopes`, one for each column, if there are any.
 * With `bounded`, all tensors hold 8-bit codes, there is no function, and the plan has proved that no
 * result is 2^31 steps from zero, or NaN. With `joined`, which `prepare` sets, the sums come as
 * floats from microkernels/bytes.h. */
#define QF_FIELDS_epilogue(PTR, INT, INTS, REAL, PART) \
  PART(tensor, y) PART(tensor, residual) PART(activation, activation) PTR(channels) \
  PTR(slopes) PTR(row_scales) PTR(row_zero_points) INT(gemm_type) INT(code_bias) INT(bounded) INT(joined)

#define QF_FIELDS_window(PTR, INT, INTS, REAL, PART) \
  INT(height) INT(width) INT(channels) INT(out_height) INT(out_width) INT(kernel_height) \
  INT(kernel_width) INT(stride_y) INT(stride_x) INT(dilation_y) INT(dilation_x) INT(top) INT(left)

/* The windows along one axis. Without a `kernel` they are adaptive. Without a `divisor`, an average
 * divides by the number of taps, which includes the padding if `count_padding`. */
#define QF_FIELDS_pooling(PTR, INT, INTS, REAL, PART) \
  INT(size) INT(outputs) INT(kernel) INT(stride) INT(padding) INT(dilation) INT(count_padding) \
  INT(divisor)

/* Where the outputs along one axis are taken from. They lie `step` apart if `has_step`, and else
 * span the input. With `integral`, an axis that keeps or doubles its size ignores the step. */
#define QF_FIELDS_sampling(PTR, INT, INTS, REAL, PART) \
  INT(size) INT(outputs) INT(has_step) REAL(step) INT(centred) INT(align_corners) INT(integral)

/* Cuts rows by columns into blocks, one for each task. */
#define QF_FIELDS_grid(PTR, INT, INTS, REAL, PART) \
  INT(rows) INT(columns) INT(row_block) INT(column_block) INT(columns_first)

/* Visits up to four strided tensors. The grid's columns are the innermost axis, which comes
 * first in `shape` and in the strides. */
#define QF_FIELDS_walk(PTR, INT, INTS, REAL, PART) \
  INT(rank) INTS(shape, QF_RANK) INTS(strides, 4 * QF_RANK) PART(grid, grid)

/* A matrix of 4-bit weights, unless it has no `terms` in a row. See microkernels/nibbles.h. */
#define QF_FIELDS_nibbles(PTR, INT, INTS, REAL, PART) \
  PTR(codes) PTR(selectors) PTR(codebooks) INT(terms) INT(strip)

#define QF_FIELDS_gemm(PTR, INT, INTS, REAL, PART) \
  PART(tensor, x) PTR(weights) PART(epilogue, epilogue) PART(window, window) INT(groups) \
  INT(group_inputs) INT(group_rows) INT(group_columns) PTR(order) PTR(limits) PTR(peaks) \
  INT(skips_zeros) INT(rows) INT(columns) INT(direct) INT(whole_codes) PTR(live) INT(overlay) \
  PART(nibbles, nibbles) PART(grid, grid) INT(k) INT(im2col_bytes)

#define QF_FIELDS_depthwise(PTR, INT, INTS, REAL, PART) \
  PART(tensor, x) PTR(weights) PART(epilogue, epilogue) PART(window, window) INT(images) \
  INT(phases) PART(grid, grid) INT(span) INT(spacing)

#define QF_FIELDS_winograd(PTR, INT, INTS, REAL, PART) \
  PART(tensor, x) PTR(weights) PART(epilogue, epilogue) PART(window, window) INT(images) \
  INT(out_channels) PTR(column_terms) PART(grid, grid)

#define QF_FIELDS_pack(PTR, INT, INTS, REAL, PART) \
  PART(tensor, x) PTR(packed) INT(matrices) INT(k) INT(columns) INT(column_stride) \
  INT(matrix_stride)

#define QF_FIELDS_attention(PTR, INT, INTS, REAL, PART) \
  PART(tensor, query) PART(tensor, key) PART(tensor, value) PART(tensor, mask) PART(tensor, y) \
  INTS(batch_strides, 5) INTS(head_strides, 5) INT(mask_step) INT(batch) INT(heads) \
  INT(queries) INT(keys) INT(key_size) INT(value_size) INT(causal) REAL(scale) PART(grid, grid) \
  PTR(live_queries) PTR(live_keys) INT(compact)

/* The first `size` elements of a head are turned in pairs that lie half of that apart. */
#define QF_FIELDS_rotary(PTR, INT, INTS, REAL, PART) \
  PTR(cosines) PTR(sines) INT(size) INT(batch_stride) INT(pitch)

/* The strides count four bytes. A `compact` cache holds float16. */
#define QF_FIELDS_blocks(PTR, INT, INTS, REAL, PART) \
  PTR(data) INT(batch_stride) INT(block_stride) INT(heads) INT(key_size) INT(value_size) \
  INT(value_pitch) INT(compact)

/* Here and below, strides are those of the batch and the head, and then a mask's of the query. */
#define QF_FIELDS_cache(PTR, INT, INTS, REAL, PART) \
  PART(tensor, key) PART(tensor, value) INTS(key_strides, 2) INTS(value_strides, 2) \
  PART(rotary, rotary) PART(blocks, blocks) INT(batch) INT(start) INT(tokens)

#define QF_FIELDS_cached_attention(PTR, INT, INTS, REAL, PART) \
  PART(tensor, query) PART(tensor, y) PTR(mask) INTS(query_strides, 2) INTS(y_strides, 2) \
  INTS(mask_strides, 3) PART(rotary, rotary) PART(blocks, blocks) INT(batch) INT(group) \
  INT(queries) INT(keys) INT(causal) REAL(scale) PART(grid, grid)

/* `prepare` sets the largest codes: of queries and keys, of values, and of softmax's weights. */
#define QF_FIELDS_integer_attention(PTR, INT, INTS, REAL, PART) \
  PART(attention, base) INT(bits) INT(key_limit) INT(value_limit) INT(weight_limit)

#define QF_FIELDS_live(PTR, INT, INTS, REAL, PART) \
  PTR(mask) PTR(y) INT(sequences) INT(rows) INT(tokens) INT(kept)

#define QF_FIELDS_rows(PTR, INT, INTS, REAL, PART) \
  PART(tensor, x) PART(tensor, factor) PART(tensor, y) \
  PTR(weight) PTR(bias) PTR(gain) PTR(shift) PTR(codes) \
  PTR(scales) PTR(zero_points) INT(operation) INT(precise) REAL(epsilon) INT(divisor) INT(rows) \
  INT(columns) INT(rotation) PART(grid, grid)

#define QF_FIELDS_pool(PTR, INT, INTS, REAL, PART) \
  PART(tensor, x) PART(tensor, y) INT(images) INT(channels) PART(pooling, deep) \
  PART(pooling, down) PART(pooling, across) INT(operation) INT(precise) PART(grid, grid)

#define QF_FIELDS_resize(PTR, INT, INTS, REAL, PART) \
  PART(tensor, x) PART(tensor, y) INT(images) INT(channels) PART(sampling, deep) \
  PART(sampling, down) PART(sampling, across) PART(grid, grid)

#define QF_FIELDS_positions(PTR, INT, INTS, REAL, PART) \
  PTR(y) PTR(outer) INT(rows) INT(operation) PART(sampling, axis) INT(first) INT(stride)

#define QF_FIELDS_map(PTR, INT, INTS, REAL, PART) \
  PART(tensor, y) PART(tensor, a) PART(tensor, b) PART(tensor, c) PART(walk, walk) \
  INT(operation) REAL(a_weight) REAL(b_weight) PART(activation, activation)

#define QF_FIELDS_integer(PTR, INT, INTS, REAL, PART) \
  PART(tensor, y) PART(tensor, a) PART(tensor, b) PART(tensor, c) PART(walk, walk) \
  INT(operation) INT(a_weight) INT(b_weight) INT(limit)

#define QF_FIELDS_copy(PTR, INT, INTS, REAL, PART) \
  PART(tensor, y) PART(tensor, a) PART(tensor, b) PART(walk, walk) PTR(table)

#define QF_FIELDS_scan(PTR, INT, INTS, REAL, PART) \
  PART(tensor, x) PART(tensor, y) INT(operation) INT(precise) INT(outer) INT(length) INT(inner) \
  PART(grid, grid)

/* If `in_panels`, the table is int8 that is packed as a linear layer's weight is. */
#define QF_FIELDS_embedding(PTR, INT, INTS, REAL, PART) \
  PART(tensor, table) PTR(scales) PTR(ids) PTR(y) INT(entries) INT(count) INT(width) \
  INT(in_panels) PART(nibbles, nibbles) PART(grid, grid)

/* A bag ends at the next offset. The last one does too if `last_offset`, and else at `count`. */
#define QF_FIELDS_embedding_bag(PTR, INT, INTS, REAL, PART) \
  PART(tensor, table) PTR(scales) PTR(ids) PTR(offsets) PTR(factors) PTR(y) INT(entries) \
  INT(count) INT(width) INT(bags) INT(operation) INT(averages) INT(last_offset) \
  INT(ignores_spare_ids) INT(padding_id) PART(nibbles, nibbles) PART(grid, grid)

#define QF_FIELDS_search(PTR, INT, INTS, REAL, PART) \
  PART(tensor, boundaries) PART(tensor, x) PTR(y) INT(length) INT(count) INT(right) PART(grid, grid)

/* For each packed panel of weights, `terms` holds three: their sums, their scales and biases. */
#define QF_FIELDS_stage(PTR, INT, INTS, REAL, PART) \
  INT(cell) PTR(weights) PTR(order) PTR(terms) INT(gemm_type) INT(inputs) INT(units) \
  PART(grid, grid)

/* Strides are those of time and of the batch. `inner` passes from the first stage to the second. */
#define QF_FIELDS_recurrent(PTR, INT, INTS, REAL, PART) \
  PTR(gates) INTS(gate_strides, 2) PTR(y) INTS(y_strides, 2) PTR(hidden) PTR(cell) \
  PTR(last_hidden) PTR(last_cell) PTR(inner) PTR(lengths) INT(steps) INT(batch) INT(reverse) \
  PART(stage, first) PART(stage, second)

#define QF_FIELDS_elementary(PTR, INT, INTS, REAL, PART) \
  PTR(y) PTR(a) PTR(b) INT(function) PART(walk, walk)

#define QF_FIELDS_argsort(PTR, INT, INTS, REAL, PART) \
  PART(tensor, x) PTR(y) INT(descending) INT(outer) INT(length) INT(inner) INT(picks) \
  PART(grid, grid)

#define QF_FIELDS_nonzero(PTR, INT, INTS, REAL, PART) \
  PTR(mask) PTR(y) INT(length) INT(picks)

#define QF_FIELDS_scatter(PTR, INT, INTS, REAL, PART) \
  PART(tensor, y) PART(tensor, updates) PTR(places) INT(operation) INT(outer) INT(length) \
  INT(inner) INT(picks) PART(grid, grid)

#define QF_FIELDS_nms(PTR, INT, INTS, REAL, PART) \
  PTR(boxes) PTR(candidates) PTR(y) REAL(threshold) INT(groups) INT(length) PART(grid, grid)

#define QF_FIELDS_resample(PTR, INT, INTS, REAL, PART) \
  PTR(x) PTR(taps) PTR(weights) PTR(y) INT(outer) INT(length) INT(inner) INT(outputs) INT(window) \
  PART(grid, grid)

#define QF_FIELDS_grid_sample(PTR, INT, INTS, REAL, PART) \
  PART(tensor, x) PTR(coordinates) PTR(y) INT(images) INT(channels) INT(points) INT(rank) \
  INTS(sizes, 3) INT(mode) INT(padding) INT(align_corners) PART(grid, grid)

#define QF_FIELDS_roi_align(PTR, INT, INTS, REAL, PART) \
  PART(tensor, x) PTR(boxes) PTR(y) INT(images) INT(channels) INT(height) INT(width) INT(count) \
  INT(out_height) INT(out_width) REAL(scale) INT(samples) INT(max_samples) INT(aligned) \
  PART(grid, grid)

#define QF_FIELDS_dft(PTR, INT, INTS, REAL, PART) \
  PTR(x) PTR(imaginary) PTR(y) INT(rows) INT(length) INT(bins) PART(grid, grid) INT(size)

/* How a stage of a chain reaches a map, through the pointer `field` bytes into its arguments. If
 * earlier stages make the map, `sources` has a bit for each, and `window` counts, from 1, to the
 * first stage that writes there. */
#define QF_FIELDS_access(PTR, INT, INTS, REAL, PART) \
  INT(used) INT(field) INT(line_bytes) INT(image_bytes) INT(window) INT(sources)

/* Comes before each stage's arguments. Line i of `y` takes the `reach` lines of `a` from
 * i * stride - top on, and line i of `b` and `c`. With `whole`, all of `y` is needed after the
 * chain, and what is written to a window is copied to `map`. */
#define QF_FIELDS_link(PTR, INT, INTS, REAL, PART) \
  INT(kernel) INT(argument_bytes) INT(lines) INT(input_lines) INT(stride) INT(reach) INT(top) \
  PART(access, y) PART(access, a) PART(access, b) PART(access, c) INT(whole) PTR(map) \
  INT(channel_bytes) INT(pixel_bytes) INT(window_offset)

/* A link and a kernel's arguments follow for each stage. A band has `band_lines` of the last. */
#define QF_FIELDS_chain(PTR, INT, INTS, REAL, PART) \
  INT(stages) INT(images) INT(band_lines) INT(lines) INT(bands) INT(scratch_offset)

#define QF_PARTS(X) X(tensor) X(activation) X(epilogue) X(window) X(pooling) X(sampling) X(grid) X(walk) \
  X(stage) X(rotary) X(blocks) X(nibbles) X(access) X(link)

/* Each is the functions qf_prepare_<name> and qf_run_<name> in operators/<name>.h. */
#define QF_KERNELS(X) \
  X(gemm) X(depthwise) X(winograd) X(pack) X(cache) X(cached_attention) \
  X(attention) X(integer_attention) X(rows) X(pool) X(resize) X(map) \
  X(integer) X(copy) X(scan) X(embedding) X(embedding_bag) X(search) X(recurrent) X(positions) \
  X(elementary) X(argsort) X(nonzero) X(scatter) X(nms) X(resample) X(grid_sample) X(roi_align) \
  X(dft) X(live) X(chain)

#define QF_ENUMERATOR(name) QF_##name,
enum { QF_TYPES(QF_ENUMERATOR) QF_TYPE_COUNT };
enum { QF_GEMM_TYPES(QF_ENUMERATOR) QF_GEMM_TYPE_COUNT };
enum { QF_FUNCTIONS(QF_ENUMERATOR) QF_FUNCTION_COUNT };
enum { QF_OPERATIONS(QF_ENUMERATOR) QF_OPERATION_COUNT };
enum { QF_CELLS(QF_ENUMERATOR) QF_CELL_COUNT };
enum { QF_STATUSES(QF_ENUMERATOR) QF_STATUS_COUNT };

#define QF_PTR(name) void *name;
#define QF_INT(name) qf_int name;
#define QF_INTS(name, count) qf_int name[count];
#define QF_REAL_FIELD(name) float name;
#define QF_PART(type, name) qf_##type name;
#define QF_STRUCT(name) \
  typedef struct { QF_FIELDS_##name(QF_PTR, QF_INT, QF_INTS, QF_REAL_FIELD, QF_PART) } qf_##name;
QF_PARTS(QF_STRUCT)
QF_KERNELS(QF_STRUCT)
/* clang-format on */

/* `scratch` is the thread's own memory, as the thread's `previous` task of this `round` of the step
 * left it. That is -1 if there was none. If there are `stage_seconds`, a chain adds to them. */
typedef struct {
  qf_int index, previous, round;
  char *scratch;
  double *stage_seconds;
} qf_task;

/* A GEMM microkernel computes `mr` rows by `nr` columns at a time. Each column of its packed
 * weights has `kr` terms side by side, and a vector of those takes `cycles` to multiply and add. If
 * it is `pair_limited`, neighbouring weights must not add up to more than 128. */
typedef struct {
  int mr, nr, kr, pair_limited;
  float cycles;
} qf_packing;

/* The threads that share a step, and the least work that is worth a task of its own. */
typedef struct {
  qf_int threads, task_cycles;
} qf_team;

/* Constants that a step's tasks read once, in order and side by side, and that threads fetch while
 * they wait. Each of `count` streams starts where the one before ends. */
typedef struct {
  const void *first;
  qf_int count, bytes;
} qf_streams;

/* A step's number of tasks, and the memory that each thread needs for them. With more
 * than one of `rounds`, all tasks run again each time that all have ended. */
typedef struct {
  qf_int tasks, scratch_bytes, rounds;
  qf_streams streams;
} qf_work;

/* Cuts a step into tasks once its sizes are known, and completes its arguments. */
typedef qf_work qf_prepare(void *arguments, qf_team team);

/* Runs one task, and returns a status. */
typedef int qf_kernel(const void *arguments, qf_task task);

#endif
