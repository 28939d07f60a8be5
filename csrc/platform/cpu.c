/* This file is compiled for the baseline, since it runs before anything is known of the CPU. */
#define _GNU_SOURCE
#include "cpu.h"

#if defined(__x86_64__)
#include <cpuid.h>

/* The built-in also asks whether the operating system saves the registers. */
unsigned qf_cpu_features(void) {
  unsigned features = 0, a, b, c, d;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) features |= QF_CPU_AVX2;
  /* Not every compiler's built-in knows this one. */
  if (__get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1) features |= QF_CPU_AVX_VNNI;
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512vnni"))
    features |= QF_CPU_AVX512_VNNI;
  return features;
}
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

unsigned qf_cpu_features(void) {
  return getauxval(AT_HWCAP) >> 20 & 1 /* HWCAP_ASIMDDP */ ? QF_CPU_DOT_PRODUCT : 0;
}
#elif defined(__aarch64__) && defined(__APPLE__)
unsigned qf_cpu_features(void) { return QF_CPU_DOT_PRODUCT; /* Every such Mac has it. */ }
#else
unsigned qf_cpu_features(void) { return 0; }
#endif

#ifdef __linux__
#include <dlfcn.h>
#include <sched.h>

/* OMP_PROC_BIND and its kin make OpenMP bind the main thread to one of its places. The others are
 * the process's too. Returns whether there are any. */
static int add_openmp_places(cpu_set_t *allowed) {
  int (*places)(void), (*size)(int), cpus[QF_MAX_CPUS];
  void (*list)(int, int *);
  *(void **)&places = dlsym(RTLD_DEFAULT, "omp_get_num_places");
  *(void **)&size = dlsym(RTLD_DEFAULT, "omp_get_place_num_procs");
  *(void **)&list = dlsym(RTLD_DEFAULT, "omp_get_place_proc_ids");
  const int count = places && size && list ? places() : 0;
  for (int place = 0; place < count && size(place) <= QF_MAX_CPUS; place++) {
    list(place, cpus);
    for (int i = 0; i < size(place); i++) CPU_SET(cpus[i], allowed);
  }
  return count > 0;
}

int qf_allowed_cpus(int cpus[QF_MAX_CPUS]) {
  cpu_set_t allowed;
  int count = 0;
  if (sched_getaffinity(0, sizeof allowed, &allowed)) return 0;
  add_openmp_places(&allowed);
  for (int cpu = 0; cpu < QF_MAX_CPUS; cpu++)
    if (CPU_ISSET(cpu, &allowed)) cpus[count++] = cpu;
  return count;
}

void qf_unbind_thread(void) {
  cpu_set_t allowed;
  if (!sched_getaffinity(0, sizeof allowed, &allowed) && add_openmp_places(&allowed))
    sched_setaffinity(0, sizeof allowed, &allowed);
}
#else
int qf_allowed_cpus(int cpus[QF_MAX_CPUS]) {
  (void)cpus;
  return 0;
}

void qf_unbind_thread(void) {}
#endif
