/* The scan of a call's float inputs, for NaN and for values far from those of calibration. */
#include "panel.h"

/* The lowest and the highest value. Both are NaN if any is, and zero if there is none. */
static void extremes(const float *values, qf_int count, float found[2]) {
  float first[PANEL], lows[PANEL], highs[PANEL], checks[PANEL];
  for (qf_int i = 0; i < PANEL; i++) first[i] = count ? values[min(i, count - 1)] : 0;
  const vf zero = vf_set(0);
  panel low = load_panel(first), high = low, check = panel_of(zero), x = low;
  for (qf_int next = PANEL;; next += PANEL) {
    EACH_VECTOR (v) {
      low.v[v] = vf_min(low.v[v], x.v[v]);
      high.v[v] = vf_max(high.v[v], x.v[v]);
      /* Collects the bits of numbers from -1 to 1, which never fill the exponent, and of NaN. */
      const vf bounded = vf_min(vf_set(1), vf_max(vf_set(-1), x.v[v]));
      check.v[v] = vf_from_bits(vi_or(vf_bits(check.v[v]), vf_bits(bounded)));
    }
    if (next >= count) break;
    x = load_panel(values + min(next, count - PANEL));
  }
  store_panel(lows, low);
  store_panel(highs, high);
  store_panel(checks, check);
  found[0] = lows[0];
  found[1] = highs[0];
  for (qf_int i = 0; i < PANEL; i++) {
    if (checks[i] != checks[i]) found[0] = found[1] = checks[i];
    if (lows[i] < found[0]) found[0] = lows[i];
    if (highs[i] > found[1]) found[1] = highs[i];
  }
}
