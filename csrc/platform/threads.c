#include "threads.h"
#include "clock.h"
#include "hardware.h"
#include "openmp.h"
#include "system.h"

#include <stdatomic.h>
#include <stdint.h>
#include <string.h>

/* Long enough to bridge the Python between two calls. */
#define LINGER_SECONDS 200e-6
#define SPINS_BEFORE_YIELD 2000
#define SECONDS_BETWEEN_MOVES 5e-3
#define MAX_CREWS 64
#define OPEN UINT64_C(1)

struct qf_crew {
  /* A bit for each seat that is taken. That of seat 0 says that others may still join. */
  _Alignas(128) atomic_uint_least64_t taken;
  /* The job's share of the cores. This line is read at every step, and seldom written. */
  _Alignas(128) atomic_int seats;
  int wanted; /* Zero while no caller has this crew. */
  int first_seats;
  qf_worker *work;
  void *job;
};

/* Callers take the lock to come and go. Workers take it only to sleep. */
static struct {
  qf_crew crews[MAX_CREWS];
  _Alignas(128) atomic_uint generation; /* Counts the offers of seats. */
  atomic_int crew_count;                /* No crew from this one on has a caller. */
  atomic_int caller_cpu;                /* Of the last offer. */
  _Alignas(128) int workers;
  int sleepers;
} pool;

static atomic_int core_count;

static int lesser(int a, int b) { return a < b ? a : b; }

void qf_set_cores(int cores) { core_count = cores; }

int qf_first_seats(const qf_crew *crew) { return crew ? crew->first_seats : 1; }

int qf_has_seat(const qf_crew *crew, int seat) {
  return !seat || seat < atomic_load_explicit(&crew->seats, memory_order_relaxed);
}

void qf_relax(unsigned *spins) {
  if (++*spins > SPINS_BEFORE_YIELD) qf_yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

/* Returns the seat, or 0. A worker tries the one of its own number first, whose share of the
 * weights may still be in its cache. */
static int take_seat(qf_crew *crew, int worker) {
  for (uint_least64_t taken = crew->taken; taken & OPEN;) {
    const int seats = crew->seats;
    int seat = lesser(worker, seats - 1);
    if (taken >> seat & 1)
      for (seat = seats - 1; seat && taken >> seat & 1;) seat--;
    if (!seat) break;
    if (atomic_compare_exchange_weak(&crew->taken, &taken, taken | UINT64_C(1) << seat))
      return seat;
  }
  return 0;
}

/* Works for some caller, and returns whether there was a seat. */
static int help(int worker) {
  const int count = pool.crew_count;
  for (int i = 0; i < count; i++) {
    qf_crew *crew = &pool.crews[i];
    const int seat = take_seat(crew, worker);
    if (!seat) continue;
    /* The crew may have passed to a smaller job while the seat was being taken. */
    const int over = seat < crew->seats && crew->work(crew->job, seat, crew);
    crew->taken &= ~(UINT64_C(1) << seat | (over ? OPEN : 0));
    return 1;
  }
  return 0;
}

/* Spins until the deadline and then sleeps. Returns whether it came to that. */
static int await_offer(unsigned seen, double deadline) {
  for (unsigned spins = 0; pool.generation == seen && qf_seconds() < deadline;) qf_relax(&spins);
  if (pool.generation != seen) return 0;
  qf_lock();
  pool.sleepers++;
  if (pool.generation == seen) qf_sleep();
  pool.sleepers--;
  qf_unlock();
  return 1;
}

/* Linux tends to wake a thread on its waker's CPU, and can leave the two to take turns there for a
 * long time, while another CPU idles. */
static void avoid_caller(double *next_move) {
  const int cpu = qf_current_cpu();
  if (cpu < 0 || cpu != pool.caller_cpu || qf_seconds() < *next_move) return;
  qf_leave_cpu(cpu);
  *next_move = qf_seconds() + SECONDS_BETWEEN_MOVES;
}

static void *serve(void *number) {
  qf_unbind_thread();
  qf_prefer_fast_cores();
  for (double deadline = 0, next_move = 0;;) {
    const unsigned seen = pool.generation;
    avoid_caller(&next_move);
    /* One that wakes too late for a short job stays up for the next. */
    if (help((int)(intptr_t)number) || await_offer(seen, deadline))
      deadline = qf_seconds() + LINGER_SECONDS;
  }
  return 0;
}

static void forget_threads(void) { memset(&pool, 0, sizeof pool); }

__attribute__((constructor)) static void watch_forks(void) { qf_after_fork(forget_threads); }

/* Deals the cores to the callers, one at a time in turn, until none is left or wanted. Returns how
 * many workers that takes. */
static int deal_seats(void) {
  const int count = pool.crew_count;
  int seats[MAX_CREWS], cores = core_count, callers = 0, workers = 0;
  for (int i = 0; i < count; i++) {
    seats[i] = 1;
    callers += pool.crews[i].wanted > 0;
    if (pool.crews[i].wanted > cores) cores = pool.crews[i].wanted;
  }
  for (int before = -1; workers > before;) {
    before = workers;
    for (int i = 0; i < count && callers + workers < cores; i++) {
      const int more = seats[i] < pool.crews[i].wanted;
      seats[i] += more;
      workers += more;
    }
  }
  for (int i = 0; i < count; i++)
    if (pool.crews[i].seats != seats[i]) pool.crews[i].seats = seats[i];
  return workers;
}

/* Sees that so many workers are awake. The others sleep on. */
static void offer_seats(int wanted) {
  if (!wanted) return;
  pool.caller_cpu = qf_current_cpu();
  pool.generation++;
  while (pool.workers < wanted && qf_start_thread(serve, (void *)(intptr_t)(pool.workers + 1)))
    pool.workers++;
  const int missing = wanted - (pool.workers - pool.sleepers);
  if (missing > 0 && missing >= pool.sleepers)
    qf_wake_all();
  else
    for (int i = 0; i < missing; i++) qf_wake_one();
}

/* Returns a crew for the job, or null if there are so many callers that it would get no help. */
static qf_crew *arrive(qf_worker *work, void *job, int threads, int *borrows) {
  qf_lock();
  int index = 0;
  while (index < MAX_CREWS && pool.crews[index].wanted) index++;
  qf_crew *crew = index < MAX_CREWS ? &pool.crews[index] : 0;
  if (crew) {
    *borrows = *borrows && !pool.crew_count && qf_has_team(threads);
    if (index == pool.crew_count) pool.crew_count++;
    crew->work = work;
    crew->job = job;
    crew->wanted = threads;
    const int workers = deal_seats();
    crew->first_seats = crew->seats;
    if (!*borrows) {
      crew->taken = OPEN;
      offer_seats(workers);
    }
  }
  qf_unlock();
  return crew;
}

static void depart(qf_crew *crew) {
  crew->taken &= ~OPEN;
  for (unsigned spins = 0; crew->taken;) qf_relax(&spins);
  qf_lock();
  crew->wanted = 0;
  while (pool.crew_count && !pool.crews[pool.crew_count - 1].wanted) pool.crew_count--;
  offer_seats(deal_seats());
  qf_unlock();
}

static void serve_in_team(void *context, int seat) {
  const qf_crew *crew = context;
  if (qf_has_seat(crew, seat)) crew->work(crew->job, seat, crew);
}

void qf_share(qf_worker *work, void *job, int threads, int beside_torch) {
  qf_crew *crew = threads > 1 ? arrive(work, job, threads, &beside_torch) : 0;
  if (crew && beside_torch)
    qf_borrow_team(serve_in_team, crew);
  else
    work(job, 0, crew);
  if (crew) depart(crew);
}
