#define _GNU_SOURCE
#include "openmp.h"

#include <stdlib.h>

#ifdef __GLIBC__
#include <dlfcn.h>
#include <pthread.h>

static struct {
  void (*parallel)(void (*body)(void *), void *data, unsigned threads, unsigned flags);
  int (*team_size)(void), (*member)(void);
} runtime;

static pthread_once_t probe = PTHREAD_ONCE_INIT;
static int forked;

static void note_fork(void) { forked = 1; }

/* This library may be loaded after the fork, too late for a hook. But glibc counts the forks since
 * the last exec, and while a `pthread_once` runs, its flag holds that count above two low bits. */
static void count_forks(void) { forked = *(volatile pthread_once_t *)&probe != 1; }

__attribute__((constructor)) static void watch_forks(void) {
  pthread_once(&probe, count_forks);
  pthread_atfork(0, 0, note_fork);
}

int qf_has_team(int threads) {
  if (!runtime.parallel) {
    *(void **)&runtime.parallel = dlsym(RTLD_DEFAULT, "GOMP_parallel");
    *(void **)&runtime.team_size = dlsym(RTLD_DEFAULT, "omp_get_max_threads");
    *(void **)&runtime.member = dlsym(RTLD_DEFAULT, "omp_get_thread_num");
  }
  if (forked || !runtime.parallel || !runtime.team_size || !runtime.member) return 0;
  return runtime.team_size() >= threads;
}

typedef struct {
  void (*work)(void *, int);
  void *context;
} closure;

static void enter(void *given) {
  const closure *start = given;
  start->work(start->context, runtime.member());
}

void qf_borrow_team(void (*work)(void *context, int thread), void *context) {
  runtime.parallel(enter, &(closure){.work = work, .context = context}, 0, 0);
}
#else
int qf_has_team(int threads) { return threads == 1; }

void qf_borrow_team(void (*work)(void *context, int thread), void *context) { work(context, 0); }
#endif
