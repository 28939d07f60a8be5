#define _GNU_SOURCE
#include "system.h"

#ifdef _WIN32
#include <process.h>
#include <stdlib.h>
#include <windows.h>

static SRWLOCK lock = SRWLOCK_INIT;
static CONDITION_VARIABLE woken = CONDITION_VARIABLE_INIT;

void qf_lock(void) { AcquireSRWLockExclusive(&lock); }
void qf_unlock(void) { ReleaseSRWLockExclusive(&lock); }
void qf_sleep(void) { SleepConditionVariableSRW(&woken, &lock, INFINITE, 0); }
void qf_wake_one(void) { WakeConditionVariable(&woken); }
void qf_wake_all(void) { WakeAllConditionVariable(&woken); }
void qf_yield(void) { SwitchToThread(); }
void qf_hang(void) { Sleep(INFINITE); }
void qf_after_fork(void (*forget)(void)) { (void)forget; }

typedef struct {
  void *(*body)(void *);
  void *argument;
} closure;

static void enter(void *given) {
  const closure start = *(closure *)given;
  free(given);
  start.body(start.argument);
}

int qf_start_thread(void *(*body)(void *), void *argument) {
  closure *start = malloc(sizeof *start);
  if (!start) return 0;
  *start = (closure){.body = body, .argument = argument};
  if (_beginthread(enter, 0, start) != (uintptr_t)-1) return 1;
  free(start);
  return 0;
}

/* Windows moves a process without a window in front to the efficiency cores, unless told not to. */
void qf_prefer_fast_cores(void) {
  /* THREAD_POWER_THROTTLING_STATE, which not all headers have: execution speed is never throttled.
   */
  struct {
    ULONG version, control, state;
  } throttling = {.version = 1, .control = 1, .state = 0};
  SetThreadInformation(GetCurrentThread(), ThreadPowerThrottling, &throttling, sizeof throttling);
}
#else
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <unistd.h>
#ifdef __APPLE__
#include <pthread/qos.h>
#endif

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t woken = PTHREAD_COND_INITIALIZER;

void qf_lock(void) { pthread_mutex_lock(&lock); }
void qf_unlock(void) { pthread_mutex_unlock(&lock); }
void qf_sleep(void) { pthread_cond_wait(&woken, &lock); }
void qf_wake_one(void) { pthread_cond_signal(&woken); }
void qf_wake_all(void) { pthread_cond_broadcast(&woken); }
void qf_yield(void) { sched_yield(); }

void qf_hang(void) {
  for (;;) pause();
}

/* A thread that the child lacks may have held the lock. */
static void renew_lock(void) {
  pthread_mutex_init(&lock, 0);
  pthread_cond_init(&woken, 0);
}

void qf_after_fork(void (*forget)(void)) {
  pthread_atfork(0, 0, renew_lock);
  pthread_atfork(0, 0, forget);
}

int qf_start_thread(void *(*body)(void *), void *argument) {
  sigset_t all, previous;
  pthread_t thread;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &previous); /* Signals belong to the interpreter's threads. */
  const int started = !pthread_create(&thread, 0, body, argument);
  pthread_sigmask(SIG_SETMASK, &previous, 0);
  if (started) pthread_detach(thread);
  return started;
}

/* Linux's scheduler needs no hint: it moves busy threads to the fastest cores that are free. */
void qf_prefer_fast_cores(void) {
#ifdef __APPLE__
  pthread_set_qos_class_self_np(QOS_CLASS_USER_INITIATED, 0);
#endif
}
#endif
