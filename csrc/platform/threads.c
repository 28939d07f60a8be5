#define _GNU_SOURCE
#include "threads.h"
#include "clock.h"
#include "cpu.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>

/* Long enough to bridge the Python between two calls. */
#define LINGER_SECONDS 200e-6
#define SPINS_BEFORE_YIELD 2000

static struct {
  pthread_mutex_t lock;
  pthread_cond_t wake;
  atomic_int taken, open, inside, sleepers;
  atomic_uint generation;
  /* Written by the caller that has taken the pool, while it is closed. */
  void (*work)(void *, int);
  void *job;
  int threads, started, forked;
} pool = {.lock = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER};

void qf_relax(unsigned *spins) {
  if (++*spins > SPINS_BEFORE_YIELD) sched_yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

static unsigned await_job(unsigned seen, int linger) {
  const double deadline = qf_seconds() + (linger ? LINGER_SECONDS : 0);
  for (unsigned spins = 0; pool.generation == seen && qf_seconds() < deadline;) qf_relax(&spins);
  if (pool.generation == seen) {
    pthread_mutex_lock(&pool.lock);
    pool.sleepers++;
    while (pool.generation == seen) pthread_cond_wait(&pool.wake, &pool.lock);
    pool.sleepers--;
    pthread_mutex_unlock(&pool.lock);
  }
  return pool.generation;
}

static void *serve(void *argument) {
  const int thread = (int)(intptr_t)argument;
  int linger = 0;
  qf_unbind_thread();
  for (unsigned seen = pool.generation;; seen = await_job(seen, linger)) {
    pool.inside++;
    if (pool.open) {
      linger = thread < pool.threads;
      if (linger) pool.work(pool.job, thread);
    }
    pool.inside--;
  }
  return 0;
}

/* A forked child has none of the threads, and the lock may have been held. */
static void forget_threads(void) {
  pthread_mutex_init(&pool.lock, 0);
  pthread_cond_init(&pool.wake, 0);
  pool.taken = pool.open = pool.inside = pool.sleepers = pool.started = 0;
  pool.forked = 1;
}

__attribute__((constructor)) static void watch_forks(void) {
  pthread_atfork(0, 0, forget_threads);
  /* Linux tells whether this process is itself a fork, by a flag in the ninth field. */
  unsigned flags;
  FILE *status = fopen("/proc/self/stat", "r");
  pool.forked =
      !status || fscanf(status, "%*[^)]) %*c %*d %*d %*d %*d %*d %u", &flags) != 1 || flags & 0x40;
  if (status) fclose(status);
}

typedef struct {
  void (*parallel)(void (*body)(void *), void *data, unsigned threads, unsigned flags);
  int (*team_size)(void), (*member)(void);
} openmp;

static void serve_in_team(void *runtime) {
  const int thread = ((openmp *)runtime)->member();
  if (thread < pool.threads) pool.work(pool.job, thread);
}

/* PyTorch's OpenMP threads spin for milliseconds after each of its operators, and would fight ours
 * for the cores, so they do the work instead. In a forked child they no longer exist. */
static int borrow_team(void) {
  static openmp runtime;
  if (!runtime.parallel) {
    *(void **)&runtime.parallel = dlsym(RTLD_DEFAULT, "GOMP_parallel");
    *(void **)&runtime.team_size = dlsym(RTLD_DEFAULT, "omp_get_max_threads");
    *(void **)&runtime.member = dlsym(RTLD_DEFAULT, "omp_get_thread_num");
  }
  if (pool.forked || !runtime.parallel || !runtime.team_size || !runtime.member) return 0;
  if (runtime.team_size() < pool.threads) return 0;
  runtime.parallel(serve_in_team, &runtime, 0, 0);
  return 1;
}

static void start_threads(int wanted) {
  sigset_t all, previous;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &previous); /* Signals belong to the interpreter's threads. */
  for (pthread_t thread; pool.started < wanted; pool.started++) {
    if (pthread_create(&thread, 0, serve, (void *)(intptr_t)(pool.started + 1))) break;
    pthread_detach(thread);
  }
  pthread_sigmask(SIG_SETMASK, &previous, 0);
}

void qf_share(void (*work)(void *job, int thread), void *job, int threads, int beside_torch) {
  if (threads == 1 || atomic_exchange(&pool.taken, 1)) {
    work(job, 0);
    return;
  }
  pool.work = work;
  pool.job = job;
  pool.threads = threads;
  if (beside_torch && borrow_team()) {
    pool.taken = 0;
    return;
  }
  pool.open = 1;
  pool.generation++;
  if (pool.started < threads - 1) start_threads(threads - 1);
  if (pool.sleepers) {
    pthread_mutex_lock(&pool.lock);
    pthread_cond_broadcast(&pool.wake);
    pthread_mutex_unlock(&pool.lock);
  }
  work(job, 0);
  pool.open = 0;
  for (unsigned spins = 0; pool.inside;) qf_relax(&spins);
  pool.taken = 0;
}
