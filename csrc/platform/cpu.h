/* Which instructions the CPU has, and the operating system allows. */
#ifndef QF_CPU_H
#define QF_CPU_H

enum {
  QF_CPU_AVX2 = 1 << 0, /* With FMA. */
  QF_CPU_AVX_VNNI = 1 << 1,
  QF_CPU_AVX512_VNNI = 1 << 2, /* With F, BW and VL. */
  QF_CPU_DOT_PRODUCT = 1 << 3,
  QF_CPU_I8MM = 1 << 4,
  QF_CPU_AMX = 1 << 5, /* Tiles and their int8 product. */
  QF_CPU_ZEN = 1 << 6, /* AMD's: additions have vector units of their own. */
};

unsigned qf_cpu_features(void);

#endif
