/* A thread's floating-point mode: its rounding, and whether it flushes subnormal numbers. */
#ifndef QF_ROUNDING_H
#define QF_ROUNDING_H

#if defined(_WIN32) && defined(__x86_64__)
/* MinGW's default environment resets only the x87 unit, which the kernels do not use. */
#include <xmmintrin.h>

typedef unsigned qf_float_mode;

static inline void qf_use_default_floats(qf_float_mode *previous) {
  *previous = _mm_getcsr();
  _mm_setcsr(_MM_MASK_MASK);
}

static inline void qf_restore_floats(const qf_float_mode *previous) { _mm_setcsr(*previous); }
#else
#include <fenv.h>

typedef fenv_t qf_float_mode;

static inline void qf_use_default_floats(qf_float_mode *previous) {
  fegetenv(previous);
  fesetenv(FE_DFL_ENV);
}

static inline void qf_restore_floats(const qf_float_mode *previous) { fesetenv(previous); }
#endif

#endif
