/* Panels of float16, in which a compact cache holds its keys and values. */
#ifndef QF_HALVES_H
#define QF_HALVES_H

#include "functions.h"

/* Each lane of `peak` follows the largest magnitude that it has stored. */
INLINE void store_halves(void *to, panel x, vf *peak) {
  EACH_VECTOR (v) {
    vf_store_halves((uint16_t *)to + v * LANES, x.v[v]);
    *peak = vf_max(vf_abs(x.v[v]), *peak);
  }
}

INLINE panel nearest_halves(panel x, vf *peak) {
  uint16_t halves[PANEL];
  store_halves(halves, x, peak);
  EACH_VECTOR (v) x.v[v] = vf_load_halves(halves + v * LANES);
  return x;
}

/* Whether any of them was rounded to an infinity. */
INLINE int has_overflowed(vf peak) {
  float lanes[LANES];
  int found = 0;
  vf_store(lanes, peak);
  for (int i = 0; i < LANES; i++) found |= lanes[i] >= 65520;
  return found;
}

#endif
