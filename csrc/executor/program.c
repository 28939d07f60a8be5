#include "program.h"
#include "../platform/clock.h"
#include "../platform/threads.h"

#include <fenv.h>
#include <stdatomic.h>
#include <string.h>

#define POLL_SECONDS 0.05

/* Each thread owns a range of every step's tasks, so that it tends to read what it wrote in the
 * step before. When that is done it takes from the ends of the others'. A step ends when its tasks
 * have, not when all threads arrive, so a late or sleeping thread holds nobody up. */
typedef struct {
  _Alignas(64) atomic_uint_least64_t value;
} counter;

/* Each holds the number of rounds that all steps have had before, then in 32 bits a count of tasks.
 */
typedef struct {
  _Alignas(64) atomic_uint_least64_t taken, stolen;
} range;

typedef struct {
  const qf_call *call;
  double next_poll; /* The calling thread's own. */
  counter finished, failure;
  range ranges[QF_MAX_THREADS];
} job;

/* Adds one to this round's count and returns what it was, or -1 once that has reached `limit`. */
static qf_int count_up(atomic_uint_least64_t *count, uint64_t epoch, qf_int limit) {
  const uint64_t base = epoch << 32;
  uint_least64_t seen = atomic_load_explicit(count, memory_order_relaxed);
  for (;;) {
    const uint64_t before = seen < base ? 0 : seen - base;
    if (before >= (uint64_t)limit) return -1;
    if (atomic_compare_exchange_weak(count, &seen, base + before + 1)) return (qf_int)before;
  }
}

static void relocate(const qf_step *step, char *const *slots, qf_arguments *arguments) {
  memcpy(arguments, step->arguments, (size_t)step->argument_bytes);
  for (qf_int i = 0; i < step->relocation_count; i++) {
    char *field = (char *)arguments + step->relocations[i].field;
    intptr_t offset;
    memcpy(&offset, field, sizeof offset);
    char *address = slots[step->relocations[i].slot] + offset;
    memcpy(field, &address, sizeof address);
  }
}

static int is_interrupted(job *j) {
  if (!j->call->interrupted) return 0;
  const double now = qf_coarse_seconds();
  if (now < j->next_poll) return 0;
  const int first = j->next_poll == 0;
  j->next_poll = now + POLL_SECONDS;
  return !first && j->call->interrupted(j->call->context);
}

static void run_tasks(job *j, qf_int index, qf_int round, uint64_t epoch, int thread) {
  const qf_call *call = j->call;
  const qf_step *step = &call->steps[index];
  const int threads = call->threads;
  qf_task task = {.index = -1,
                  .previous = -1,
                  .round = round,
                  .scratch = call->scratch + thread * call->scratch_bytes};
  uint64_t done = 0;
  qf_arguments arguments;
  relocate(step, call->slots, &arguments);
  for (int turn = 0; turn < threads; turn++) {
    const int owner = (thread + turn) % threads;
    const qf_int first = (step->tasks * owner + threads - 1) / threads;
    const qf_int size = (step->tasks * (owner + 1) + threads - 1) / threads - first;
    range *r = &j->ranges[owner];
    for (qf_int next = first; count_up(&r->taken, epoch, size) >= 0; next++, done++) {
      task.previous = task.index;
      task.index = turn ? first + size - 1 - count_up(&r->stolen, epoch, size) : next;
      const int status =
          !thread && is_interrupted(j) ? QF_INTERRUPTED : step->kernel(&arguments, task);
      if (status != QF_OK) j->failure.value = (uint64_t)(index * QF_STATUS_COUNT + status);
      if (atomic_load_explicit(&j->failure.value, memory_order_relaxed)) return;
    }
  }
  if (done) j->finished.value += done;
}

static void work(void *argument, int thread) {
  job *j = argument;
  const qf_call *call = j->call;
  const int timed = thread == 0 && call->seconds;
  double started = timed ? qf_seconds() : 0;
  uint64_t due = 0, epoch = 0;
  /* Another library may have changed the rounding, or flushed subnormal numbers to zero. */
  fenv_t environment;
  fegetenv(&environment);
  fesetenv(FE_DFL_ENV);
  for (qf_int index = 0; index < call->step_count && !j->failure.value; index++) {
    const qf_step *step = &call->steps[index];
    qf_int round = 0;
    do {
      due += (uint64_t)step->tasks;
      if (thread < step->tasks) run_tasks(j, index, round, epoch, thread);
      for (unsigned spins = 0; j->finished.value < due && !j->failure.value;) qf_relax(&spins);
      epoch++;
    } while (++round < step->rounds && !j->failure.value);
    if (timed) started += call->seconds[index] = qf_seconds() - started;
  }
  fesetenv(&environment);
}

qf_int qf_execute(const qf_call *call) {
  job j;
  j.call = call;
  j.next_poll = 0;
  atomic_init(&j.finished.value, 0);
  atomic_init(&j.failure.value, 0);
  for (int thread = 0; thread < call->threads; thread++) {
    atomic_init(&j.ranges[thread].taken, 0);
    atomic_init(&j.ranges[thread].stolen, 0);
  }
  qf_share(work, &j, call->threads, call->beside_torch);
  return (qf_int)j.failure.value;
}
