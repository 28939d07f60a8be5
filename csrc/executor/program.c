#include "program.h"
#include "../platform/clock.h"
#include "../platform/rounding.h"
#include "../platform/threads.h"

#include <stdatomic.h>
#include <string.h>

#define POLL_SECONDS 0.05
/* More than these would slow each other's additions to `finished` by watching it. They watch
 * `released` instead, which only the last to finish writes. */
#define FEW_THREADS 4
#define LOOKAHEAD_BYTES (256 * 1024)

/* Each thread owns a range of every step's tasks, so that it tends to read what it wrote in the
 * step before. When that is done it takes from the ends of the others'. A step ends when its tasks
 * have, not when all threads arrive, so a late or sleeping thread holds nobody up. */
typedef struct {
  _Alignas(128) atomic_uint_least64_t value;
} counter;

/* Each holds the number of rounds that all steps have had before, then in 32 bits a count of tasks.
 */
typedef struct {
  _Alignas(128) atomic_uint_least64_t taken, stolen;
} range;

typedef struct {
  const qf_call *call;
  double next_poll; /* The calling thread's own. */
  counter finished, released, failure;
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

/* One round of one step. */
typedef struct {
  qf_int step, round;
  uint64_t epoch;                  /* The rounds before this one, of all steps. */
  uint64_t due;                    /* The tasks of those, and of this one. */
  int owners;                      /* The threads that have a range. */
  atomic_uint_least64_t *progress; /* Reaches `due` when the round is over. */
} turn;

static int is_over(job *j, const turn *t) { return *t->progress >= t->due || j->failure.value; }

static void finish(job *j, const turn *t, uint64_t tasks) {
  if ((j->finished.value += tasks) == t->due && t->progress == &j->released.value)
    j->released.value = t->due;
}

static void run_tasks(job *j, const turn *t, int thread) {
  const qf_call *call = j->call;
  const qf_step *step = &call->steps[t->step];
  const int owners = step->tasks < t->owners ? (int)step->tasks : t->owners;
  const qf_int own = thread * call->step_count + t->step;
  qf_task task = {.index = -1,
                  .previous = -1,
                  .round = t->round,
                  .scratch = call->scratch + thread * call->scratch_bytes,
                  .stage_seconds = call->seconds ? call->seconds[own].stages : 0};
  qf_arguments arguments;
  relocate(step, call->slots, &arguments);
  for (int i = 0; i < owners && !is_over(j, t); i++) {
    const int owner = (thread + i) % owners;
    const qf_int first = (step->tasks * owner + owners - 1) / owners;
    const qf_int size = (step->tasks * (owner + 1) + owners - 1) / owners - first;
    range *r = &j->ranges[owner];
    qf_int done = 0;
    for (; count_up(&r->taken, t->epoch, size) >= 0; done++) {
      task.previous = task.index;
      task.index =
          first + (owner == thread ? done : size - 1 - count_up(&r->stolen, t->epoch, size));
      const int status =
          !thread && is_interrupted(j) ? QF_INTERRUPTED : step->kernel(&arguments, task);
      if (status != QF_OK) j->failure.value = (uint64_t)(t->step * QF_STATUS_COUNT + status);
      if (atomic_load_explicit(&j->failure.value, memory_order_relaxed)) return;
    }
    /* At once, so that the round's end does not wait for a search through empty ranges. */
    if (done) finish(j, t, (uint64_t)done);
  }
}

/* What is left to fetch of a thread's part of the streams of a later `step`. */
typedef struct {
  qf_int step;
  qf_streams streams;
  uintptr_t next, end;
} lookahead;

static void look_ahead(const qf_call *call, const turn *t, int thread, lookahead *ahead) {
  for (ahead->step = t->step + 1; ahead->step < call->step_count; ahead->step++) {
    const qf_step *step = &call->steps[ahead->step];
    const qf_streams s = ahead->streams = step->streams;
    if (!s.count || !s.bytes) continue;
    const qf_int owners = step->tasks < t->owners ? step->tasks : t->owners;
    const qf_int first = (step->tasks * thread + owners - 1) / owners;
    const qf_int part = thread < owners ? s.bytes / owners : 0, most = LOOKAHEAD_BYTES / s.count;
    ahead->next = (uintptr_t)s.first + (uintptr_t)(s.bytes / step->tasks * first);
    ahead->end = ahead->next + (uintptr_t)(part < most ? part : most);
    return;
  }
  ahead->next = ahead->end = 0;
}

/* A core can only draw so much from memory, so one that waits fetches the weights that come next.
 */
static void await_round(job *j, const turn *t, int thread, lookahead *ahead) {
  for (unsigned spins = 0; !is_over(j, t);) {
    if (ahead->step <= t->step) look_ahead(j->call, t, thread, ahead);
    if (ahead->next >= ahead->end) qf_relax(&spins);
    for (int line = 0; line < 4 && ahead->next < ahead->end; line++, ahead->next += 64)
      for (qf_int i = 0; i < ahead->streams.count; i++)
        __builtin_prefetch((const void *)(ahead->next + (uintptr_t)(i * ahead->streams.bytes)), 0,
                           2);
  }
}

/* The weights that pass through the caches have pushed out all that a step starts from. */
static void fetch_step(const qf_step *step) {
  for (qf_int i = 0; i < step->argument_bytes + 64; i += 64)
    __builtin_prefetch((const void *)((uintptr_t)step->arguments + (uintptr_t)i));
  __builtin_prefetch(step->relocations);
  __builtin_prefetch((const void *)((uintptr_t)step + 2 * sizeof *step));
}

/* A thread gives its seat up only between rounds, so that its successor finds a range untouched. */
static int run_steps(job *j, int thread, const qf_crew *crew) {
  const qf_call *call = j->call;
  const int timed = thread == 0 && call->seconds;
  double started = timed ? qf_seconds() : 0;
  turn t = {.owners = qf_first_seats(crew),
            .progress = call->threads > FEW_THREADS ? &j->released.value : &j->finished.value};
  lookahead ahead = {.step = 0};
  for (; t.step < call->step_count && !j->failure.value; t.step++) {
    const qf_step *step = &call->steps[t.step];
    if (t.step + 1 < call->step_count) fetch_step(step + 1);
    t.round = 0;
    do {
      if (!qf_has_seat(crew, thread)) return 0;
      t.due += (uint64_t)step->tasks;
      if (thread < step->tasks && !is_over(j, &t)) run_tasks(j, &t, thread);
      await_round(j, &t, thread, &ahead);
      t.epoch++;
    } while (++t.round < step->rounds && !j->failure.value);
    if (timed) started += call->seconds[t.step].step = qf_seconds() - started;
  }
  return 1;
}

static int work(void *argument, int thread, const qf_crew *crew) {
  /* Another library may have changed the rounding, or flushed subnormal numbers to zero. */
  qf_float_mode mode;
  qf_use_default_floats(&mode);
  const int over = run_steps(argument, thread, crew);
  qf_restore_floats(&mode);
  return over;
}

qf_int qf_execute(const qf_call *call) {
  job j;
  j.call = call;
  j.next_poll = 0;
  atomic_init(&j.finished.value, 0);
  atomic_init(&j.released.value, 0);
  atomic_init(&j.failure.value, 0);
  for (int thread = 0; thread < call->threads; thread++) {
    atomic_init(&j.ranges[thread].taken, 0);
    atomic_init(&j.ranges[thread].stolen, 0);
  }
  qf_share(work, &j, call->threads, call->beside_torch);
  return (qf_int)j.failure.value;
}
