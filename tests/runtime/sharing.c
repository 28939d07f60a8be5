/* Checks how a pool for 16 cores deals its threads to callers that come and go. */
#include "platform/threads.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { CORES = 16, MOST_CALLERS = 32, STEADY_LOOKS = 20, MOST_LOOKS = 20000 };

typedef struct {
  pthread_t thread;
  int wanted;
  atomic_int working, over, seated[QF_MAX_THREADS];
} caller;

static caller callers[MOST_CALLERS];

static int work(void *job, int seat, const qf_crew *crew) {
  caller *c = job;
  if (seat >= c->wanted || c->seated[seat]++) abort();
  c->working++;
  while (!c->over && qf_has_seat(crew, seat)) usleep(500);
  c->working--;
  c->seated[seat]--;
  return c->over;
}

static void *call(void *job) {
  qf_share(work, job, ((caller *)job)->wanted, 0);
  return 0;
}

/* Waits until each caller has so many threads, and has kept them for a while. */
static int settles_at(const char *expected) {
  for (int look = 0, steady = 0; look < MOST_LOOKS; look++, usleep(1000)) {
    char *rest = (char *)expected;
    int same = 1;
    for (int i = 0; i < MOST_CALLERS; i++) same &= callers[i].working == strtol(rest, &rest, 10);
    steady = same ? steady + 1 : 0;
    if (steady == STEADY_LOOKS) return 1;
  }
  return 0;
}

/* The arguments come in pairs. `+N` starts the next caller, who wants N threads, and `-I` ends
 * caller I. The second of a pair lists the threads that each caller should then have. */
int main(int count, char **words) {
  qf_set_cores(CORES);
  for (int i = 1, started = 0; i + 1 < count; i += 2) {
    const int number = atoi(words[i] + 1);
    if (words[i][0] == '+') {
      caller *c = &callers[started++];
      c->wanted = number;
      pthread_create(&c->thread, 0, call, c);
    } else {
      callers[number].over = 1;
      pthread_join(callers[number].thread, 0);
    }
    if (settles_at(words[i + 1])) continue;
    for (int c = 0; c < started; c++) printf("%d ", callers[c].working);
    printf("after %s, and not %s\n", words[i], words[i + 1]);
    break;
  }
  fflush(stdout);
  _exit(0);
}
