/* A 16-bit lane can hold 255 times 128 of either sign. Steps may thus share a group while, in every
 * lane, their positive weights add up to at most 128, and so do their negative ones. That is bin
 * packing, done here one group at a time, each around the heaviest step that is left. Only AVX2's
 * kernels accumulate in int16, so this is compiled for AVX2. */
#include "int16_groups.h"

#ifdef __AVX2__
#include <immintrin.h>
#include <string.h>

#define LANES (QF_INT16_STEP_BYTES / 2)
#define LIMIT 128
#define WINDOW 256 /* Steps packed at a time. More choice would gain little. */
#define CHOICE 64  /* Of partners for a group. */

typedef struct {
  uint8_t sums[2 * LANES]; /* Each lane's positive weights, then each one's negative. */
} load;

typedef struct {
  int length, steps[QF_INT16_STEPS];
} group;

/* Returns the step's weight among the others, from 0 to 255. */
static int weigh(const int8_t *step, load *l) {
  int squares = 0;
  for (int i = 0; i < LANES; i++) {
    const int16_t a = step[2 * i], b = step[2 * i + 1];
    const int16_t up = (int16_t)((a > 0 ? a : 0) + (b > 0 ? b : 0)), down = (int16_t)(up - a - b);
    l->sums[i] = (uint8_t)up;
    l->sums[LANES + i] = (uint8_t)down;
    squares += up * up + down * down;
  }
  return squares < 255 * 1024 ? squares / 1024 : 255;
}

/* Whether `l` is within what a group has left. A difference that saturates is zero if it is. */
static int fits(const load *room, const load *l) {
  __m256i over = _mm256_setzero_si256();
  for (int i = 0; i < 2 * LANES; i += 32)
    over =
        _mm256_or_si256(over, _mm256_subs_epu8(_mm256_loadu_si256((const void *)(l->sums + i)),
                                               _mm256_loadu_si256((const void *)(room->sums + i))));
  return _mm256_testz_si256(over, over);
}

/* A depth-first search for a long group around one step. */
typedef struct {
  const load *loads;
  group path, best;
} search;

/* Adds `step` to the path, and then whichever of the `count` lighter `others` still fit. */
static void extend(search *s, load room, int step, const uint8_t *others, int count) {
  for (int i = 0; i < 2 * LANES; i++) room.sums[i] -= s->loads[step].sums[i];
  s->path.steps[s->path.length++] = step;
  if (s->path.length > s->best.length) s->best = s->path;
  const int length = s->path.length, spare = QF_INT16_STEPS - length;
  uint8_t fitting[CHOICE];
  int found = 0;
  for (int i = 0; i < count && found < (spare > 1 ? CHOICE : spare); i++) {
    fitting[found] = others[i];
    found += fits(&room, &s->loads[others[i]]);
  }
  /* Other partners for the first step are worth trying only while there is no group of three. */
  const int enough = length == 1 ? 3 : QF_INT16_STEPS;
  for (int i = 0; s->best.length < enough && s->best.length < length + found - i; i++)
    extend(s, room, fitting[i], fitting + i + 1, found - i - 1);
  s->path.length--;
}

static int pack_window(const int8_t *steps, int count, group *groups) {
  load loads[WINDOW], empty;
  int weights[WINDOW], starts[257] = {0}, total = 0;
  uint8_t left[WINDOW]; /* The heaviest first. */
  for (int i = 0; i < count; i++)
    starts[(weights[i] = 255 - weigh(steps + i * QF_INT16_STEP_BYTES, &loads[i])) + 1]++;
  for (int i = 0; i < 256; i++) starts[i + 1] += starts[i];
  for (int i = 0; i < count; i++) left[starts[weights[i]]++] = (uint8_t)i;
  memset(&empty, LIMIT, sizeof empty);
  while (count) {
    search s = {.loads = loads};
    extend(&s, empty, left[0], left + 1, count - 1);
    groups[total++] = s.best;
    for (int k = 0; k < s.best.length; k++) {
      uint8_t *const taken = memchr(left, s.best.steps[k], (size_t)count);
      memmove(taken, taken + 1, (size_t)(left + --count - taken));
    }
  }
  return total;
}

void qf_find_int16_groups(const int8_t *panel, qf_int depth, int8_t *reordered, uint16_t *order) {
  /* Until all groups are known, `reordered` holds a list of steps for each length. */
  uint16_t *lists[QF_INT16_STEPS], *steps = order + QF_INT16_STEPS;
  for (int kind = 0; kind < QF_INT16_STEPS; kind++) {
    lists[kind] = (uint16_t *)reordered + kind * depth;
    order[kind] = 0;
  }
  const qf_int windows = (depth + WINDOW - 1) / WINDOW;
  for (qf_int window = 0; window < windows; window++) {
    const qf_int first = depth * window / windows, count = depth * (window + 1) / windows - first;
    group groups[WINDOW];
    const int total = pack_window(panel + first * QF_INT16_STEP_BYTES, (int)count, groups);
    for (const group *g = groups; g < groups + total; g++) {
      const int kind = QF_INT16_STEPS - g->length;
      for (int k = 0; k < g->length; k++)
        lists[kind][order[kind] * g->length + k] = (uint16_t)(first + g->steps[k]);
      order[kind]++;
    }
  }
  for (int kind = 0, done = 0; kind < QF_INT16_STEPS; kind++) {
    const int count = order[kind] * (QF_INT16_STEPS - kind);
    memcpy(steps + done, lists[kind], sizeof(uint16_t) * (size_t)count);
    done += count;
  }
  for (qf_int i = 0; i < depth; i++)
    memcpy(reordered + i * QF_INT16_STEP_BYTES, panel + steps[i] * QF_INT16_STEP_BYTES,
           QF_INT16_STEP_BYTES);
}

#else
#include <stdlib.h>

/* No plan asks for groups on this processor, but the bindings must link. */
void qf_find_int16_groups(const int8_t *panel, qf_int depth, int8_t *reordered, uint16_t *order) {
  (void)panel, (void)depth, (void)reordered, (void)order;
  abort();
}
#endif
