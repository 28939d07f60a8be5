/* An instruction set's int8 inner loop with nothing around it, and its data in the first-level
 * cache. The set's header from csrc/microkernels/isa comes first. */
enum { DEPTH = 64, PITCH = DEPTH + 16, WIDTH = TILE_PANELS * VECTORS, STEPS_A_TURN = LANES == 8 ? 4 : 1 };

#define UNROLLED(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); i++)

int32_t codes[MR][PITCH];
vi weights[DEPTH][WIDTH], results[MR][WIDTH];

/* Returns the multiply-adds done. */
long multiply(long repeats) {
  vi sums[MR][WIDTH];
  UNROLLED (r, MR)
    UNROLLED (v, WIDTH) sums[r][v] = vi_set(0);
  for (long step = 0; step < repeats * DEPTH; step += STEPS_A_TURN) {
    const int32_t *a = codes[0] + (step & (DEPTH - 1));
    const vi *b = weights[step & (DEPTH - 1)];
    __asm__("" : "+r"(a), "+r"(b)); /* Or each load gets an address of its own. */
    UNROLLED (k, STEPS_A_TURN) {
      vi w[WIDTH];
      UNROLLED (v, WIDTH) w[v] = vi_load(b + k * WIDTH + v);
      UNROLLED (r, MR) {
        const vi x = vi_splat(a + r * PITCH + k);
        UNROLLED (v, WIDTH) sums[r][v] = vi_dot8(sums[r][v], x, w[v]);
      }
    }
  }
  UNROLLED (r, MR)
    UNROLLED (v, WIDTH) results[r][v] = sums[r][v];
  return repeats * DEPTH * MR * WIDTH * 4 * LANES;
}
