/* What the CPU can do, and which of its cores the process may use. */
#ifndef QF_CPU_H
#define QF_CPU_H

enum {
  QF_CPU_AVX2 = 1 << 0, /* With FMA. */
  QF_CPU_AVX_VNNI = 1 << 1,
  QF_CPU_AVX512_VNNI = 1 << 2,
  QF_CPU_DOT_PRODUCT = 1 << 3,
};

unsigned qf_cpu_features(void);

#define QF_MAX_CPUS 1024

/* Lists the numbers of the CPUs that the process may use, and returns how many, or 0 if unknown. */
int qf_allowed_cpus(int cpus[QF_MAX_CPUS]);

/* Lets a new thread run on all of those, even if the one that started it is bound to one. */
void qf_unbind_thread(void);

#endif
