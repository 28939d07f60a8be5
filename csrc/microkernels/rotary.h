/* Loads one head of one token, and turns it by its position. */
#ifndef QF_ROTARY_H
#define QF_ROTARY_H

#include "panel.h"

/* `to` has room for whole panels, and is followed by as much spare room. The products are rounded
 * before they are added, as by the operators that this stands for. */
INLINE void load_turned(const qf_tensor *x, qf_int first, qf_int size, const qf_rotary *rotary,
                        qf_int sequence, qf_int token, float *to) {
  for (qf_int i = 0; i < size; i += PANEL)
    store_panel(to + i, load_channels(x, first + i, size - i));
  if (!rotary->size) return;
  const qf_int at = sequence * rotary->batch_stride + token * rotary->pitch;
  const qf_int n = rotary->size, half = n / 2;
  const float *cosines = (const float *)rotary->cosines + at;
  const float *sines = (const float *)rotary->sines + at;
  float *const partners = to + round_up(size, PANEL);
  for (qf_int i = 0; i < half; i++) {
    partners[i] = -to[half + i];
    partners[half + i] = to[i];
  }
  for (qf_int i = 0; i < n; i += PANEL) {
    const panel cosine = load_floats(cosines + i, n - i), sine = load_floats(sines + i, n - i);
    const panel partner = load_floats(partners + i, n - i);
    panel y = load_panel(to + i);
    EACH_VECTOR (v) y.v[v] = vf_add(vf_mul(y.v[v], cosine.v[v]), vf_mul(partner.v[v], sine.v[v]));
    store_floats(to + i, n - i, y);
  }
}

#endif
