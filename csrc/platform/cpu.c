/* This file is compiled for the baseline, since it runs before anything is known of the CPU. */
#define _GNU_SOURCE
#include "cpu.h"

#if defined(__x86_64__)
#include <cpuid.h>
#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif

#define BIT(n) (1u << (n))

static int has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

#ifndef SAVED_REGISTERS /* An emulation claims its own. */
#define SAVED_REGISTERS(low, high) __asm__("xgetbv" : "=a"(low), "=d"(high) : "c"(0))
#endif

/* Linux saves the tiles only for a process that has asked. */
static int may_use_tiles(void) {
#if defined(__linux__) && !defined(EMULATED_TILES)
  enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
  return !syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA);
#else
  return 1;
#endif
}

unsigned qf_cpu_features(void) {
  const unsigned fma = BIT(12), osxsave = BIT(27), avx = BIT(28), f16c = BIT(29), avx2 = BIT(5);
  const unsigned avx512 = BIT(16) | BIT(30) | BIT(31), avx512_vnni = BIT(11), avx_vnni = BIT(4);
  const unsigned amx = BIT(24) | BIT(25), ymm = 0x6, zmm = 0xE0, tiles = 0x60000;
  unsigned a, b, c, d, saved, features = QF_CPU_AVX2;
  if (!__get_cpuid_count(1, 0, &a, &b, &c, &d) || !has_all(c, fma | osxsave | avx | f16c)) return 0;
  SAVED_REGISTERS(saved, d);
  if (!has_all(saved, ymm) || !__get_cpuid_count(7, 0, &a, &b, &c, &d) || !(b & avx2)) return 0;
  if (has_all(saved, zmm) && has_all(b, avx512) && c & avx512_vnni) features |= QF_CPU_AVX512_VNNI;
  if (has_all(saved, tiles) && has_all(d, amx) && may_use_tiles()) features |= QF_CPU_AMX;
  if (a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && a & avx_vnni)
    features |= QF_CPU_AVX_VNNI;
  if (__get_cpuid_count(0, 0, &a, &b, &c, &d) && b == signature_AMD_ebx) features |= QF_CPU_ZEN;
  return features;
}
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

unsigned qf_cpu_features(void) {
  const unsigned long asimddp = 1ul << 20, i8mm = 1ul << 13;
  return (getauxval(AT_HWCAP) & asimddp ? QF_CPU_DOT_PRODUCT : 0) |
         (getauxval(AT_HWCAP2) & i8mm ? QF_CPU_I8MM : 0);
}
#elif defined(__aarch64__) && defined(__APPLE__)
#include "hardware.h"

/* Every such Mac has dot products. */
unsigned qf_cpu_features(void) {
  return QF_CPU_DOT_PRODUCT | (qf_sysctl("hw.optional.arm.FEAT_I8MM") ? QF_CPU_I8MM : 0);
}
#else
unsigned qf_cpu_features(void) { return 0; }
#endif
