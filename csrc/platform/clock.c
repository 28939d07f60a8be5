#define _GNU_SOURCE
#include "clock.h"

#ifdef _WIN32
#include <windows.h>

double qf_seconds(void) {
  LARGE_INTEGER ticks, frequency;
  QueryPerformanceCounter(&ticks);
  QueryPerformanceFrequency(&frequency);
  return (double)ticks.QuadPart / (double)frequency.QuadPart;
}

double qf_coarse_seconds(void) { return 1e-3 * (double)GetTickCount64(); }
#else
#include <time.h>

#ifndef CLOCK_MONOTONIC_COARSE
#define CLOCK_MONOTONIC_COARSE CLOCK_MONOTONIC
#endif

static double read_clock(clockid_t clock) {
  struct timespec now;
  clock_gettime(clock, &now);
  return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

double qf_seconds(void) { return read_clock(CLOCK_MONOTONIC); }

double qf_coarse_seconds(void) { return read_clock(CLOCK_MONOTONIC_COARSE); }
#endif
