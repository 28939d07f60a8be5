/* Has several callers share the thread pool, for ThreadSanitizer to watch. Each step reads all that
 * the one before wrote, so a missing barrier is a race. With an argument, two tasks write one
 * element, which shows that the sanitizer sees a race when there is one. */
#include "executor/program.h"
#include "platform/threads.h"

#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

enum { CALLERS = 3, CALLS = 150, STEPS = 6, TASKS = 7, MOST_THREADS = 7 };

typedef struct {
  long *from, *to;
  int status;
} arguments;

static int collide;

static int add_up(const void *given, qf_task task) {
  const arguments *p = given;
  long *sum = (long *)task.scratch;
  *sum = 0;
  for (int i = 0; i < TASKS; i++) *sum += p->from[i];
  usleep(task.index % 3 ? 0 : 20); /* Lets other threads take some tasks, even on one core. */
  p->to[collide ? 0 : task.index] = *sum;
  return task.index == 3 ? p->status : QF_OK;
}

static void *call_often(void *unused) {
  for (int turn = 0; turn < CALLS; turn++) {
    const int fails = turn % 10 == 9;
    long buffers[2][TASKS] = {{1}}, scratch[MOST_THREADS];
    arguments given[STEPS];
    qf_step steps[STEPS];
    for (int i = 0; i < STEPS; i++) {
      given[i] = (arguments){.from = buffers[i % 2],
                             .to = buffers[1 - i % 2],
                             .status = fails && i == 2 ? QF_BAD_INDEX : QF_OK};
      steps[i] = (qf_step){.kernel = add_up,
                           .tasks = TASKS,

                           .argument_bytes = sizeof(arguments),
                           .arguments = &given[i]};
    }
    const qf_call call = {.steps = steps,
                          .step_count = STEPS,
                          .scratch = (char *)scratch,
                          .scratch_bytes = sizeof(long),
                          .threads = 2 + turn % (MOST_THREADS - 1)};
    const qf_int status = qf_execute(&call);
    const int right = fails ? status == 2 * QF_STATUS_COUNT + QF_BAD_INDEX
                            : status == QF_OK && buffers[0][TASKS - 1] == 7 * 7 * 7 * 7 * 7;
    if (!right && !collide) abort();
    if (turn % 7 == 0) usleep(2000); /* Long enough for the pool to fall asleep. */
  }
  return unused;
}

int main(int count, char **words) {
  pthread_t callers[CALLERS];
  qf_set_cores(MOST_THREADS + 1); /* Too few for all, so that threads move between callers. */
  collide = count > 1 && words[1];
  for (int i = 0; i < CALLERS; i++) pthread_create(&callers[i], 0, call_often, 0);
  for (int i = 0; i < CALLERS; i++) pthread_join(callers[i], 0);
  return 0;
}
