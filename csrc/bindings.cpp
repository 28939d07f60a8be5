// The Python face of the executor. It checks the form of what it is given; that sizes and
// addresses are sound is the planner's promise.
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <stdexcept>
#include <unistd.h>

extern "C" {
#include "executor/program.h"
#include "executor/runs.h"
#include "executor/threads.h"
}

namespace nb = nanobind;

namespace {

void require(bool condition) {
  if (!condition) throw std::invalid_argument("the arguments are malformed");
}

// Releases the GIL for as long as it lives.
struct Unlocked {
  PyThreadState *state = PyEval_SaveThread();
  ~Unlocked() {
    // At exit Python ends a daemon thread here, by an unwinding that would abort the process.
    try {
      PyEval_RestoreThread(state);
    } catch (...) {
      for (;;) pause();
    }
  }
};

// Borrows the memory of Python objects for as long as it lives.
class Borrowed {
public:
  explicit Borrowed(size_t count) { views.reserve(count); }
  ~Borrowed() {
    for (Py_buffer &view : views) PyBuffer_Release(&view);
  }
  const Py_buffer &add(nb::handle object) {
    Py_buffer view;
    if (PyObject_GetBuffer(object.ptr(), &view, PyBUF_STRIDES)) throw nb::python_error();
    return views.emplace_back(view);
  }

private:
  std::vector<Py_buffer> views;
};

std::vector<const qf_isa *> supported() {
  const qf_isa *isas[QF_MAX_ISAS];
  return {isas, isas + qf_supported_isas(isas)};
}

using StepSpec = std::tuple<int, qf_int, nb::bytes, std::vector<std::pair<int, int>>>;

class Program {
public:
  Program(const std::string &isa_name, const std::vector<StepSpec> &specs, size_t slot_count,
          qf_int scratch_bytes, int threads, bool beside_torch)
      : slot_count(slot_count), scratch_bytes(scratch_bytes), threads(threads),
        beside_torch(beside_torch) {
    const qf_isa *isa = nullptr;
    for (const qf_isa *candidate : supported())
      if (isa_name == candidate->name) isa = candidate;
    require(isa && slot_count > 0 && threads >= 1 && threads <= QF_MAX_THREADS);
    for (const auto &[kernel, tasks, arguments, relocations] : specs) {
      require(kernel >= 0 && kernel < QF_KERNEL_COUNT && isa->kernels[kernel]);
      require(tasks > 0 && tasks <= INT32_MAX && arguments.size() <= sizeof(qf_arguments));
      require(relocations.size() <= QF_MAX_RELOCATIONS);
      qf_step &step = steps.emplace_back();
      step.kernel = isa->kernels[kernel], step.tasks = tasks;
      step.argument_bytes = static_cast<qf_int>(arguments.size());
      std::memcpy(&step.arguments, arguments.c_str(), arguments.size());
      for (const auto &[field, slot] : relocations) {
        require(field >= 0 && field + sizeof(void *) <= arguments.size());
        require(slot >= 0 && static_cast<size_t>(slot) < slot_count);
        step.relocations[step.relocation_count++] = {field, slot};
      }
    }
  }

  // The first slot starts with the threads' scratch. `seconds` is None or an array of doubles.
  qf_int run(const nb::list &arrays, nb::handle seconds) const {
    require(arrays.size() == slot_count);
    Borrowed borrowed(slot_count + 1);
    std::vector<char *> slots;
    slots.reserve(slot_count);
    for (nb::handle array : arrays) slots.push_back(static_cast<char *>(borrowed.add(array).buf));
    qf_call call{steps.data(),  static_cast<qf_int>(steps.size()),
                 slots.data(),  slots[0],
                 scratch_bytes, threads,
                 beside_torch,  nullptr};
    if (!seconds.is_none()) {
      const Py_buffer &view = borrowed.add(seconds);
      require(static_cast<size_t>(view.len) == steps.size() * sizeof(double));
      call.seconds = static_cast<double *>(view.buf);
    }
    const Unlocked unlocked;
    return qf_execute(&call);
  }

private:
  std::vector<qf_step> steps;
  size_t slot_count;
  qf_int scratch_bytes;
  int threads;
  bool beside_torch;
};

// For float32 without gaps, in any order of axes.
bool has_nan(nb::handle array) {
  Borrowed borrowed(1);
  const Py_buffer &view = borrowed.add(array);
  const float *values = static_cast<const float *>(view.buf);
  const Py_ssize_t n = view.len / 4, half = n / 2;
  int found = n % 2 && values[n - 1] != values[n - 1];
  for (Py_ssize_t i = 0; i < half; i++)
    found |= -__builtin_isunordered(values[i], values[half + i]);
  return found;
}

#ifdef __x86_64__
// All three are dense: [panels, depth, 16] words twice, and [panels, LONGEST_RUN + depth] uint16.
void find_runs(nb::handle panels, nb::handle reordered, nb::handle orders) {
  Borrowed borrowed(3);
  const Py_buffer &from = borrowed.add(panels), &to = borrowed.add(reordered);
  const Py_buffer &order = borrowed.add(orders);
  require(from.ndim == 3 && from.shape[1] < 65536 && to.len == from.len);
  const qf_int count = from.shape[0], depth = from.shape[1], bytes = depth * QF_RUN_STEP_BYTES;
  require(from.len == count * bytes && order.len == 2 * count * (QF_LONGEST_RUN + depth));
  const Unlocked unlocked;
  for (qf_int i = 0; i < count; i++)
    qf_find_runs(static_cast<const int8_t *>(from.buf) + i * bytes, depth,
                 static_cast<int8_t *>(to.buf) + i * bytes,
                 static_cast<uint16_t *>(order.buf) + i * (QF_LONGEST_RUN + depth));
}
#endif

uintptr_t address(nb::handle array) {
  return reinterpret_cast<uintptr_t>(Borrowed(1).add(array).buf);
}

// For each struct: its size, and each field's name, kind, offset and count.
nb::dict structs() {
  nb::dict all;
#define FIELD(name, kind, count) \
  fields.append(nb::make_tuple(#name, kind, offsetof(Struct, name), count));
#define PTR(name) FIELD(name, "pointer", 1)
#define INT(name) FIELD(name, "int", 1)
#define INTS(name, count) FIELD(name, "int", count)
#define REAL(name) FIELD(name, "float", 1)
#define PART(type, name) FIELD(name, #type, 1)
#define DESCRIBE(name)                                   \
  {                                                      \
    using Struct = qf_##name;                            \
    nb::list fields;                                     \
    QF_FIELDS_##name(PTR, INT, INTS, REAL, PART);        \
    all[#name] = nb::make_tuple(sizeof(Struct), fields); \
  }
  QF_PARTS(DESCRIBE)
  QF_KERNELS(DESCRIBE)
  return all;
}

nb::dict constants() {
  nb::dict all;
#define CONSTANT(name) all[#name] = static_cast<int>(QF_##name);
#define KERNEL(name) CONSTANT(KERNEL_##name)
  QF_TYPES(CONSTANT) QF_DOTS(CONSTANT) QF_FUNCTIONS(CONSTANT) QF_OPERATIONS(CONSTANT);
  QF_STATUSES(CONSTANT)
  QF_KERNELS(KERNEL) CONSTANT(STATUS_COUNT) CONSTANT(RANK) CONSTANT(MAX_THREADS);
  CONSTANT(LONGEST_RUN) CONSTANT(RUN_ROWS);
  return all;
}

nb::list isas() {
  nb::list all;
  for (const qf_isa *isa : supported())
    all.append(nb::make_tuple(isa->name, isa->lanes, isa->panel, isa->tile_rows, isa->tile_panels,
                              isa->code_offset, isa->pair_limited != 0, isa->runs != 0,
                              isa->winograd != 0));
  return all;
}

} // namespace

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);
  nb::class_<Program>(module, "Program")
      .def(
          nb::init<const std::string &, const std::vector<StepSpec> &, size_t, qf_int, int, bool>())
      .def("run", &Program::run, nb::arg("slots"), nb::arg("seconds").none());
  module.def("has_nan", has_nan).def("address", address).def("isas", isas);
#ifdef __x86_64__
  module.def("find_runs", find_runs);
#endif
  module.attr("STRUCTS") = structs();
  module.attr("CONSTANTS") = constants();
}
