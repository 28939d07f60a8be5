/* What each kernel is told. A step is one kernel, its arguments, and a number of tasks that may
 * run in any order. The lists below declare the structs and also describe them to Python.
 * Sizes and strides count elements unless a name says bytes. */
#ifndef QF_STEPS_H
#define QF_STEPS_H

#include <stddef.h>
#include <stdint.h>

typedef ptrdiff_t qf_int;

#define QF_RANK 8
#define QF_LONGEST_RUN 4 /* See runs.h. */
#define QF_RUN_ROWS 3

/* clang-format off */
#define QF_TYPES(X) X(FLOAT32) X(UINT8) X(INT8) X(BOOL) X(INT32) X(INT64)

/* What four bytes of a product's operand hold: four codes, two int16, or a float. */
#define QF_DOTS(X) X(BYTES) X(WIDE) X(REAL)

#define QF_FUNCTIONS(X) \
  X(IDENTITY) X(ABS) X(COS) X(ELU) X(ERF) X(EXP) X(GELU) X(GELU_TANH) X(HARDSIGMOID) \
  X(HARDSWISH) X(LEAKY_RELU) X(LOG) X(MISH) X(RSQRT) X(SIGMOID) X(SILU) X(SIN) X(SOFTPLUS) \
  X(SQRT) X(TANH)

#define QF_OPERATIONS(X) \
  X(CAST) X(ADD) X(MUL) X(DIV) X(MAXIMUM) X(MINIMUM) X(BATCH_NORM) X(EQ) X(NE) X(LT) X(LE) \
  X(AND) X(OR) X(FLOOR_DIVIDE) X(REMAINDER) X(WHERE) X(OFFSET) X(SUM) X(AMAX) X(AMIN) X(ARGMAX) \
  X(CUMSUM) X(LAYER_NORM) X(RMS_NORM) X(SOFTMAX) X(LOG_SOFTMAX)

#define QF_STATUSES(X) X(OK) X(BAD_INDEX) X(ZERO_DIVISOR)

/* Rows `pitch` apart. Codes are read as (code - zero_point) * scale and written as
 * round(real * scale) + zero_point, so an output holds the inverse of its scale. */
#define QF_FIELDS_tensor(PTR, INT, INTS, REAL, PART) \
  PTR(data) INT(type) INT(pitch) INT(zero_point) REAL(scale)

#define QF_FIELDS_activation(PTR, INT, INTS, REAL, PART) \
  INT(function) INT(clamped) REAL(parameter) REAL(low) REAL(high)

/* Turns sums into outputs. For each panel of columns, `channels` holds four panels: the weights'
 * sums, the scales, the biases and the gains. `code_bias` times the first starts every sum.
 * With `bounded`, all tensors hold codes, there is no function, and the plan has proved that no
 * result is 2^31 steps from zero, or NaN. */
#define QF_FIELDS_epilogue(PTR, INT, INTS, REAL, PART) \
  PART(tensor, y) PART(tensor, residual) PART(activation, activation) PTR(channels) \
  PTR(row_scales) PTR(row_zero_points) INT(dot) INT(code_bias) INT(bounded)

#define QF_FIELDS_window(PTR, INT, INTS, REAL, PART) \
  INT(height) INT(width) INT(channels) INT(out_height) INT(out_width) INT(kernel_height) \
  INT(kernel_width) INT(stride_y) INT(stride_x) INT(dilation_y) INT(dilation_x) INT(top) INT(left)

/* Cuts rows by columns into blocks, one for each task. */
#define QF_FIELDS_grid(PTR, INT, INTS, REAL, PART) \
  INT(rows) INT(columns) INT(row_block) INT(column_block) INT(columns_first)

/* Visits up to four strided tensors. The grid's columns are the innermost axis, which comes
 * first in `shape` and in the strides. */
#define QF_FIELDS_walk(PTR, INT, INTS, REAL, PART) \
  PART(grid, grid) INT(rank) INTS(shape, QF_RANK) INTS(strides, 4 * QF_RANK)

#define QF_FIELDS_gemm(PTR, INT, INTS, REAL, PART) \
  PART(tensor, x) PTR(weights) PART(epilogue, epilogue) PART(window, window) PART(grid, grid) \
  INT(depth) INT(gathered_bytes) INT(group_inputs) INT(group_rows) INT(group_columns) \
  PTR(order)

#define QF_FIELDS_depthwise(PTR, INT, INTS, REAL, PART) \
  PART(tensor, x) PTR(weights) PART(epilogue, epilogue) PART(window, window) PART(grid, grid) \
  INT(span) INT(spacing)

#define QF_FIELDS_winograd(PTR, INT, INTS, REAL, PART) \
  PART(tensor, x) PTR(weights) PART(epilogue, epilogue) PART(window, window) PART(grid, grid)

#define QF_FIELDS_pack(PTR, INT, INTS, REAL, PART) \
  PART(tensor, x) PTR(packed) INT(depth) INT(columns) INT(column_stride) INT(matrix_stride)

#define QF_FIELDS_attention(PTR, INT, INTS, REAL, PART) \
  PART(tensor, query) PART(tensor, key) PART(tensor, value) PART(tensor, mask) PART(tensor, y) \
  INTS(batch_strides, 5) INTS(head_strides, 5) INT(mask_step) INT(heads) INT(keys) \
  INT(key_size) INT(value_size) INT(causal) REAL(scale) PART(grid, grid)

#define QF_FIELDS_rows(PTR, INT, INTS, REAL, PART) \
  PART(tensor, x) PART(tensor, y) PTR(weight) PTR(bias) PTR(gain) PTR(shift) PTR(codes) \
  PTR(scales) PTR(zero_points) INT(operation) REAL(epsilon) REAL(divisor) PART(grid, grid)

#define QF_FIELDS_pool(PTR, INT, INTS, REAL, PART) \
  PART(tensor, x) PART(tensor, y) PTR(row_windows) PTR(column_windows) PART(window, window) \
  INT(operation) PART(grid, grid)

#define QF_FIELDS_resize(PTR, INT, INTS, REAL, PART) \
  PART(tensor, x) PART(tensor, y) PTR(row_sources) PTR(column_sources) PART(window, window) \
  PART(grid, grid)

#define QF_FIELDS_map(PTR, INT, INTS, REAL, PART) \
  PART(tensor, y) PART(tensor, a) PART(tensor, b) PART(tensor, c) PART(walk, walk) \
  INT(operation) REAL(a_weight) REAL(b_weight) PART(activation, activation)

#define QF_FIELDS_exact(PTR, INT, INTS, REAL, PART) \
  PART(tensor, y) PART(tensor, a) PART(tensor, b) PART(tensor, c) PART(walk, walk) \
  INT(operation) INT(a_weight) INT(b_weight) INT(limit)

#define QF_FIELDS_copy(PTR, INT, INTS, REAL, PART) \
  PART(tensor, y) PART(tensor, a) PART(tensor, b) PART(walk, walk) PTR(table)

#define QF_FIELDS_scan(PTR, INT, INTS, REAL, PART) \
  PART(tensor, x) PART(tensor, y) INT(operation) INT(length) PART(grid, grid)

#define QF_FIELDS_embedding(PTR, INT, INTS, REAL, PART) \
  PART(tensor, table) PTR(scales) PTR(ids) PTR(y) INT(entries) PART(grid, grid)

#define QF_PARTS(X) X(tensor) X(activation) X(epilogue) X(window) X(grid) X(walk)

/* Each is the function qf_run_<name> in <name>.h. */
#define QF_KERNELS(X) \
  X(gemm) X(depthwise) X(winograd) X(pack) X(attention) X(rows) X(pool) X(resize) X(map) \
  X(exact) X(copy) X(scan) X(embedding)

#define QF_ENUMERATOR(name) QF_##name,
enum { QF_TYPES(QF_ENUMERATOR) QF_TYPE_COUNT };
enum { QF_DOTS(QF_ENUMERATOR) QF_DOT_COUNT };
enum { QF_FUNCTIONS(QF_ENUMERATOR) QF_FUNCTION_COUNT };
enum { QF_OPERATIONS(QF_ENUMERATOR) QF_OPERATION_COUNT };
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

/* `scratch` is the thread's own memory, as the thread's `previous` task of this step left it.
 * That is -1 if there was none. */
typedef struct {
  qf_int index, previous;
  char *scratch;
} qf_task;

/* Runs one task, and returns a status. */
typedef int qf_kernel(const void *arguments, qf_task task);

#endif
