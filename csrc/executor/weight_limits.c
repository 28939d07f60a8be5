#include "weight_limits.h"

#include <string.h>

#define LANES (QF_INT16_STEP_BYTES / 2)
#define QUADS (QF_SEGMENT_STEPS / 4)

/* For each 16-bit lane, the sums of the squares of its positive and of its negative weights. */
typedef struct {
  int32_t positive[LANES], negative[LANES];
} squares;

static void add_step(squares *restrict s, const int8_t *restrict step) {
  int16_t up[2 * LANES], down[2 * LANES];
  for (int i = 0; i < 2 * LANES; i++) {
    up[i] = step[i] > 0 ? step[i] : 0;
    down[i] = (int16_t)(up[i] - step[i]);
  }
  for (int i = 0; i < LANES; i++) {
    s->positive[i] += up[2 * i] * up[2 * i] + up[2 * i + 1] * up[2 * i + 1];
    s->negative[i] += down[2 * i] * down[2 * i] + down[2 * i + 1] * down[2 * i + 1];
  }
}

static void join(squares *restrict to, const squares *restrict a, const squares *restrict b) {
  for (int i = 0; i < LANES; i++) {
    to->positive[i] = a->positive[i] + b->positive[i];
    to->negative[i] = a->negative[i] + b->negative[i];
  }
}

/* The largest quarter of an input's squared norm that is safe, for the even and the odd lanes.
 * If none is negative, the positive weights bound a sum above, and the negative ones below. */
static void write_limits(const squares *s, int centred, uint16_t limits[2]) {
  int32_t largest[LANES];
  for (int i = 0; i < LANES; i++) {
    const int32_t up = s->positive[i], down = s->negative[i];
    largest[i] = centred ? up + down : up > down ? up : down;
  }
  for (int half = LANES / 2; half >= 2; half /= 2)
    for (int i = 0; i < half; i++)
      largest[i] = largest[i] > largest[half + i] ? largest[i] : largest[half + i];
  for (int parity = 0; parity < 2; parity++) {
    /* An input's norm saturates at UINT16_MAX, so only weights of zero may allow that. */
    const int32_t limit = largest[parity] ? INT16_MAX * INT16_MAX / 4 / largest[parity] : 0;
    limits[parity] = (uint16_t)(!largest[parity]     ? UINT16_MAX
                                : limit < UINT16_MAX ? limit
                                                     : UINT16_MAX - 1);
  }
}

void qf_find_weight_limits(const int8_t *panel, qf_int k, int centred, uint16_t *limits) {
  for (qf_int first = 0; first < k; first += QF_SEGMENT_STEPS, limits += QF_SEGMENT_BOUNDS) {
    squares parts[QUADS + 3]; /* The quads, the halves, and the whole. */
    memset(parts, 0, QUADS * sizeof(squares));
    for (qf_int step = first; step < k && step < first + QF_SEGMENT_STEPS; step++)
      add_step(&parts[(step - first) / 4], panel + step * QF_INT16_STEP_BYTES);
    for (int i = 0; i < 3; i++) join(&parts[QUADS + i], &parts[2 * i], &parts[2 * i + 1]);
    static const int order[QF_SEGMENT_BOUNDS / 2] = {0, 1, 2, 3, 4, 6, 5, 6};
    for (int i = 0; i < QF_SEGMENT_BOUNDS / 2; i++)
      write_limits(&parts[order[i]], centred, limits + 2 * i);
  }
}
