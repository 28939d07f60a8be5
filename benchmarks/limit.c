/* AVX2's int8 inner loop with nothing around it and its data in the first-level cache:
 * vpmaddubsw, vpmaddwd, vpaddd, on a tile of 5 rows by 16 columns. */
#include <immintrin.h>

enum { ROWS = 5, DEPTH = 256 };

/* Returns the multiply-adds done. */
long multiply(long repeats) {
  static int codes[ROWS][DEPTH + 16];
  static __m256i weights[DEPTH][2];
  const __m256i ones = _mm256_set1_epi16(1);
  __m256i sums[ROWS][2] = {{{0}}}, product;
  __asm__ volatile("" : : "r"(codes), "r"(weights) : "memory");
  for (long repeat = 0; repeat < repeats; repeat++)
#pragma GCC unroll 4
    for (int k = 0; k < DEPTH; k++)
      for (int row = 0; row < ROWS; row++)
        for (int v = 0; v < 2; v++)
          __asm__ volatile("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
                           : "+x"(sums[row][v]), "=&x"(product)
                           : "x"(_mm256_set1_epi32(codes[row][k])), "x"(weights[k][v]), "x"(ones));
  return repeats * DEPTH * ROWS * 64;
}
