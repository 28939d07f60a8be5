// The Python face of the executor. It checks the form of what it is given; that sizes and
// addresses are sound is the planner's promise.
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <stdexcept>

extern "C" {
#include "executor/formulas.h"
#include "executor/int16_groups.h"
#include "executor/program.h"
#include "executor/weight_limits.h"
#include "platform/cpu.h"
#include "platform/hardware.h"
#include "platform/system.h"
#include "platform/threads.h"
}

namespace nb = nanobind;

namespace {

void require(bool condition) {
  if (!condition) throw std::invalid_argument("the arguments are malformed");
}

// Releases the GIL for as long as it lives.
class Unlocked {
public:
  ~Unlocked() { lock(); }

  // Runs Python's signal handlers, and tells whether one raised. Only the main thread has any.
  static int interrupted(void *context) {
    Unlocked &self = *static_cast<Unlocked *>(context);
    if (!self.has_signals) return 0;
    self.lock();
    const bool raised = PyErr_CheckSignals() || !self.find_out_if_main();
    self.state = PyEval_SaveThread();
    return raised;
  }

private:
  void lock() {
    // At exit Python ends a daemon thread here, by an unwinding that would abort the process.
    try {
      PyEval_RestoreThread(state);
    } catch (...) {
      qf_hang();
    }
  }

  bool find_out_if_main() {
    try {
      const nb::object main = nb::module_::import_("threading").attr("main_thread")();
      has_signals = main.attr("ident").equal(nb::int_(PyThread_get_thread_ident()));
      return true;
    } catch (nb::python_error &error) {
      error.restore();
      return false;
    }
  }

  PyThreadState *state = PyEval_SaveThread();
  bool has_signals = true;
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

const qf_isa &isa_named(const std::string &name) {
  static const std::vector<const qf_isa *> isas = supported();
  const auto found =
      std::find_if(isas.begin(), isas.end(), [&](auto isa) { return name == isa->name; });
  require(found != isas.end());
  return **found;
}

class Formulas {
public:
  Formulas(const std::vector<std::tuple<int64_t, int64_t, int64_t>> &specs, size_t size_count)
      : size_count(size_count) {
    for (const auto &[function, left, right] : specs) {
      const size_t known = function == QF_FORMULA_size ? size_count : formulas.size();
      require(function >= 0 && function < QF_FORMULA_COUNT);
      require(function == QF_FORMULA_constant || (size_t(left) < known && size_t(right) < known));
      formulas.push_back({function, left, right});
    }
  }

  // The bytes of an int64 for each formula, or None.
  nb::object evaluate(const std::vector<int64_t> &sizes) const {
    require(sizes.size() == size_count);
    std::vector<int64_t> numbers(formulas.size());
    if (!qf_evaluate(formulas.data(), formulas.size(), sizes.data(), numbers.data()))
      return nb::none();
    return nb::bytes(numbers.data(), numbers.size() * sizeof(int64_t));
  }

private:
  std::vector<qf_formula> formulas;
  size_t size_count;
};

// Pairs of a field's offset in a step's arguments, and the index of a number or of a slot.
using Fields = std::vector<std::pair<int, int>>;

// Steps whose sizes are still open.
struct Program {
  struct Step {
    int kernel;
    size_t first_word, bytes;
    std::vector<qf_relocation> relocations;
  };

  Program(const std::vector<std::tuple<int, nb::bytes, Fields, Fields>> &specs, size_t slot_count)
      : slot_count(slot_count) {
    for (const auto &[kernel, arguments, open, relocations] : specs) {
      const size_t first = words.size(), bytes = arguments.size();
      require(kernel >= 0 && kernel < QF_KERNEL_COUNT);
      require(bytes <= sizeof(qf_arguments) && bytes % sizeof(int64_t) == 0);
      words.resize(first + bytes / sizeof(int64_t));
      std::memcpy(&words[first], arguments.c_str(), bytes);
      Step &step = steps.emplace_back(Step{kernel, first, bytes, {}});
      for (const auto &[field, number] : open) {
        require(size_t(field) < bytes && field % sizeof(int64_t) == 0 && number >= 0);
        patches.emplace_back(first + field / sizeof(int64_t), number);
        number_count = std::max(number_count, size_t(number) + 1);
      }
      for (const auto &[field, slot] : relocations) {
        require(size_t(field) < bytes && field % sizeof(void *) == 0 && size_t(slot) < slot_count);
        step.relocations.push_back({field, slot});
      }
    }
  }

  std::vector<Step> steps;
  std::vector<int64_t> words; // Every step's arguments.
  std::vector<std::pair<size_t, size_t>> patches;
  size_t slot_count, number_count = 0;
};

// A program with its sizes bound, and its steps cut into tasks.
class Plan {
public:
  Plan(std::shared_ptr<Program> given, nb::bytes numbers, qf_int arena_bytes,
       const std::string &isa_name, int most_threads, qf_int task_cycles, bool beside_torch)
      : program(given), words(given->words), arena_bytes(arena_bytes), beside_torch(beside_torch) {
    const qf_isa &isa = isa_named(isa_name);
    require(most_threads >= 1 && most_threads <= QF_MAX_THREADS && task_cycles > 0);
    require(numbers.size() >= program->number_count * sizeof(int64_t));
    for (const auto &[word, number] : program->patches)
      std::memcpy(&words[word], numbers.c_str() + number * sizeof(int64_t), sizeof(int64_t));
    steps.reserve(program->steps.size());
    for (const Program::Step &step : program->steps) {
      require(isa.run[step.kernel]);
      const qf_work work =
          isa.prepare[step.kernel](&words[step.first_word], {most_threads, task_cycles});
      if (work.tasks > INT32_MAX || work.rounds > INT32_MAX) throw std::bad_alloc();
      steps.push_back({isa.run[step.kernel], work.tasks, work.rounds, qf_int(step.bytes),
                       qf_int(step.relocations.size()), step.relocations.data(),
                       &words[step.first_word], work.streams});
      scratch_bytes = std::max(scratch_bytes, work.scratch_bytes);
      threads = int(std::clamp<qf_int>(work.tasks, threads, most_threads));
    }
  }

  // The arena, and then each thread's scratch on cache lines of its own.
  qf_int workspace_bytes() const {
    return arena_bytes + (threads - 1) * scratch_pitch() + scratch_bytes;
  }

  // Of each step.
  std::vector<qf_int> tasks() const {
    std::vector<qf_int> counts;
    for (const qf_step &step : steps) counts.push_back(step.tasks);
    return counts;
  }

  // The first slot is the workspace. `seconds` is None or an array of doubles.
  qf_int run(const nb::list &arrays, nb::handle seconds) const {
    require(arrays.size() == program->slot_count);
    Borrowed borrowed(arrays.size() + 1);
    std::vector<char *> slots;
    slots.reserve(arrays.size());
    for (nb::handle array : arrays) slots.push_back(static_cast<char *>(borrowed.add(array).buf));
    qf_call call{};
    call.steps = steps.data();
    call.step_count = qf_int(steps.size());
    call.slots = slots.data();
    call.scratch = slots.at(0) + arena_bytes;
    call.scratch_bytes = scratch_pitch();
    call.threads = threads;
    call.beside_torch = beside_torch;
    if (!seconds.is_none()) {
      const Py_buffer &view = borrowed.add(seconds);
      require(size_t(view.len) >= size_t(threads) * steps.size() * sizeof(qf_seconds_taken));
      call.seconds = static_cast<qf_seconds_taken *>(view.buf);
    }
    qf_int status;
    {
      Unlocked unlocked;
      call.interrupted = Unlocked::interrupted;
      call.context = &unlocked;
      status = qf_execute(&call);
    }
    if (PyErr_Occurred()) throw nb::python_error();
    return status;
  }

private:
  qf_int scratch_pitch() const { return (scratch_bytes + 63) / 64 * 64; }

  std::shared_ptr<Program> program;
  std::vector<int64_t> words;
  std::vector<qf_step> steps;
  qf_int arena_bytes, scratch_bytes = 0;
  int threads = 1;
  bool beside_torch;
};

// One step's completed arguments, its tasks, its rounds and its scratch, for a single thread.
nb::tuple prepare(const std::string &isa_name, int kernel, nb::bytes given) {
  qf_arguments arguments;
  require(kernel >= 0 && kernel < QF_KERNEL_COUNT && given.size() <= sizeof arguments);
  std::memcpy(&arguments, given.c_str(), given.size());
  const qf_work work = isa_named(isa_name).prepare[kernel](&arguments, {1, 1});
  return nb::make_tuple(nb::bytes(&arguments, given.size()), work.tasks, work.rounds,
                        work.scratch_bytes);
}

// The lowest and the highest of float32 without gaps, in any order of axes. Both are NaN if any
// element is, and zero if there is none.
std::pair<float, float> extremes(nb::handle array) {
  Borrowed borrowed(1);
  const Py_buffer &view = borrowed.add(array);
  float found[2];
  static const qf_isa *const best = supported()[0];
  best->extremes(static_cast<const float *>(view.buf), view.len / 4, found);
  return {found[0], found[1]};
}

std::vector<int> cpus() {
  int numbers[QF_MAX_CPUS];
  return {numbers, numbers + qf_allowed_cpus(numbers)};
}

std::tuple<int64_t, int64_t, int64_t, int64_t> hardware() {
  const qf_hardware found = qf_find_hardware();
  return {found.cores, found.l1, found.l2, found.memory};
}

#ifdef __x86_64__
// All three are dense: [panels, depth, 16] words twice, and [panels, INT16_STEPS + depth] uint16.
void find_int16_groups(nb::handle panels, nb::handle reordered, nb::handle orders) {
  Borrowed borrowed(3);
  const Py_buffer &from = borrowed.add(panels), &to = borrowed.add(reordered);
  const Py_buffer &order = borrowed.add(orders);
  require(from.ndim == 3 && from.shape[1] < 65536 && to.len == from.len);
  const qf_int count = from.shape[0], depth = from.shape[1], bytes = depth * QF_INT16_STEP_BYTES;
  require(from.len == count * bytes && order.len == 2 * count * (QF_INT16_STEPS + depth));
  Unlocked unlocked;
  for (qf_int i = 0; i < count; i++)
    qf_find_int16_groups(static_cast<const int8_t *>(from.buf) + i * bytes, depth,
                         static_cast<int8_t *>(to.buf) + i * bytes,
                         static_cast<uint16_t *>(order.buf) + i * (QF_INT16_STEPS + depth));
}

// Both are dense: [panels, k, 16] words, and SEGMENT_BOUNDS uint16 for each segment of each panel.
void find_weight_limits(nb::handle panels, bool centred, nb::handle limits) {
  Borrowed borrowed(2);
  const Py_buffer &from = borrowed.add(panels), &to = borrowed.add(limits);
  require(from.ndim == 3);
  const qf_int count = from.shape[0], k = from.shape[1], bytes = k * QF_INT16_STEP_BYTES;
  const qf_int bounds = (k + QF_SEGMENT_STEPS - 1) / QF_SEGMENT_STEPS * QF_SEGMENT_BOUNDS;
  require(from.len == count * bytes && to.len == 2 * count * bounds);
  Unlocked unlocked;
  for (qf_int i = 0; i < count; i++)
    qf_find_weight_limits(static_cast<const int8_t *>(from.buf) + i * bytes, k, centred,
                          static_cast<uint16_t *>(to.buf) + i * bounds);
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
#define FORMULA(name) CONSTANT(FORMULA_##name)
#define KERNEL(name) CONSTANT(KERNEL_##name)
  QF_TYPES(CONSTANT) QF_GEMM_TYPES(CONSTANT) QF_FUNCTIONS(CONSTANT) QF_OPERATIONS(CONSTANT);
  QF_STATUSES(CONSTANT) QF_CELLS(CONSTANT);
  QF_KERNELS(KERNEL) CONSTANT(STATUS_COUNT) CONSTANT(RANK) CONSTANT(MAX_THREADS);
  CONSTANT(CACHE_BLOCK) CONSTANT(CHAIN_STAGES) CONSTANT(SHALLOW_STEPS);
  CONSTANT(INT16_STEPS) CONSTANT(SEGMENT_STEPS) CONSTANT(SEGMENT_BOUNDS) QF_FORMULAS(FORMULA);
  return all;
}

// For each: its name, lanes, panel, code offset, kernels, and GEMM microkernels by type.
nb::list isas() {
  nb::list all;
  for (const qf_isa *isa : supported()) {
    nb::list kernels;
    nb::dict microkernels;
#define LIST_KERNEL(name) \
  if (isa->run[QF_KERNEL_##name]) kernels.append(#name);
#define LIST_MICROKERNEL(type)                       \
  if (const qf_packing *p = isa->packing(QF_##type)) \
    microkernels[#type] = nb::make_tuple(p->mr, p->nr, p->kr, p->pair_limited != 0, p->cycles);
    QF_KERNELS(LIST_KERNEL)
    QF_GEMM_TYPES(LIST_MICROKERNEL)
    all.append(
        nb::make_tuple(isa->name, isa->lanes, isa->panel, isa->code_offset, kernels, microkernels));
  }
  return all;
}

} // namespace

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);
  nb::class_<Formulas>(module, "Formulas")
      .def(nb::init<const std::vector<std::tuple<int64_t, int64_t, int64_t>> &, size_t>())
      .def("evaluate", &Formulas::evaluate);
  nb::class_<Program>(module, "Program")
      .def(nb::init<const std::vector<std::tuple<int, nb::bytes, Fields, Fields>> &, size_t>());
  nb::class_<Plan>(module, "Plan")
      .def(nb::init<std::shared_ptr<Program>, nb::bytes, qf_int, const std::string &, int, qf_int,
                    bool>())
      .def_prop_ro("workspace_bytes", &Plan::workspace_bytes)
      .def_prop_ro("tasks", &Plan::tasks)
      .def("run", &Plan::run, nb::arg("slots"), nb::arg("seconds").none());
  module.def("prepare", prepare).def("extremes", extremes).def("address", address);
  module.def("isas", isas).def("cpus", cpus).def("hardware", hardware);
  module.def("set_cores", qf_set_cores);
#ifdef __x86_64__
  module.def("find_int16_groups", find_int16_groups).def("find_weight_limits", find_weight_limits);
#endif
  module.attr("STRUCTS") = structs();
  module.attr("ZEN") = (qf_cpu_features() & QF_CPU_ZEN) != 0;
  module.attr("CONSTANTS") = constants();
}
