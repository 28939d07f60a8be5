/* The U8S8 microkernel on AMX. A tile register is 16 lines of 64 bytes: 16 steps of 16 rows, of
 * half a plain panel, or the sums of the two. Tiles are always whole. The last along the rows or
 * along K overlaps the one before it, so nothing is read past an operand. */
#ifndef QF_GEMM_AMX_H
#define QF_GEMM_AMX_H

#include "gemm.h"

#ifdef MATRIX_TILES

#define TILE_LINES 16
#define TILE_ROWS_AT_ONCE 4 /* On their way to the epilogue. */

/* GCC's tile intrinsics do not say which memory they read or write. */
INLINE void settle_memory(void) { __asm__ volatile("" ::: "memory"); }

/* Other code on this thread may use the tiles too, so every block sets their shapes. */
INLINE void configure_tiles(void) {
  static const struct {
    uint8_t palette, reserved[15];
    uint16_t bytes[16];
    uint8_t lines[16];
  } shapes = {.palette = 1,
              .bytes = {64, 64, 64, 64, 64, 64, 64, 64},
              .lines = {16, 16, 16, 16, 16, 16, 16, 16}};
  const void *address = &shapes;
  __asm__("" : "+r"(address)); /* Else GCC 12 takes the first 8 bytes for all that is read. */
  _tile_loadconfig(address);
}

/* Tiles 0 to 3 hold sums, 4 and 5 rows, and 6 and 7 weights. The second 16 rows start `lower` rows
 * after the first, unless that is 0. */
INLINE void multiply_tiles(const char *a, qf_int pitch, qf_int lower, const char *b) {
  _tile_loadd(4, a, pitch);
  _tile_loadd(6, b, PANEL_BYTES);
  _tile_dpbusd(0, 4, 6);
  _tile_loadd(7, b + VECTOR_BYTES, PANEL_BYTES);
  _tile_dpbusd(1, 4, 7);
  if (!lower) return;
  _tile_loadd(5, a + lower * pitch, pitch);
  _tile_dpbusd(2, 5, 6);
  _tile_dpbusd(3, 5, 7);
}

/* `tail` stands for the weights of the last 16 steps, if K is no multiple of that. */
INLINE void sum_tiles(const gemm_block *p, const char *a, qf_int lower, const char *weights,
                      const char *tail, char *sums) {
  const qf_int pitch = p->pitch_bytes, k = p->k;
  settle_memory();
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
  for (qf_int step = 0; step + TILE_LINES <= k; step += TILE_LINES)
    multiply_tiles(a + 4 * step, pitch, lower, weights + step * PANEL_BYTES);
  if (k % TILE_LINES) multiply_tiles(a + 4 * (k - TILE_LINES), pitch, lower, tail);
  _tile_stored(0, sums, PANEL_BYTES);
  _tile_stored(1, sums + VECTOR_BYTES, PANEL_BYTES);
  if (lower) {
    _tile_stored(2, sums + lower * PANEL_BYTES, PANEL_BYTES);
    _tile_stored(3, sums + lower * PANEL_BYTES + VECTOR_BYTES, PANEL_BYTES);
  }
  settle_memory();
}

INLINE void end_rows(const target *to, const char *from, qf_int first, int rows) {
  vi sums[TILE_ROWS_AT_ONCE][VECTORS];
  UNROLLED (r, rows)
    EACH_VECTOR (v)
      sums[r][v] = vi_add(to->start[v], vi_load(from + r * PANEL_BYTES + v * VECTOR_BYTES));
  end_tile(to, QF_U8S8, first, rows, sums);
}

INLINE void tile_panel(const gemm_block *p, const char *weights, const target *to) {
  _Alignas(64) char tail[TILE_LINES * PANEL_BYTES], sums[2 * TILE_LINES * PANEL_BYTES];
  /* The steps that the last tile shares with the one before it meet zeros. */
  const qf_int rest = p->k % TILE_LINES * PANEL_BYTES, last = p->count - TILE_LINES;
  if (rest) {
    memset(tail, 0, sizeof tail);
    memcpy(tail + sizeof tail - rest, weights + p->k * PANEL_BYTES - rest, (size_t)rest);
  }
  for (qf_int row = 0; row < p->count;) {
    const qf_int top = min(row, last), end = min(row + 2 * TILE_LINES, p->count);
    if (to == p->to) fetch_cold_rows(p, (int)p->panels, row, (int)(end - row));
    sum_tiles(p, p->rows + top * p->pitch_bytes, end - TILE_LINES - top, weights, tail, sums);
    for (; row + TILE_ROWS_AT_ONCE <= end; row += TILE_ROWS_AT_ONCE)
      end_rows(to, sums + (row - top) * PANEL_BYTES, row, TILE_ROWS_AT_ONCE);
    for (; row < end; row++) end_rows(to, sums + (row - top) * PANEL_BYTES, row, 1);
  }
}

OUTLINED void gemm_u8s8_tiles(const gemm_block *p) {
  if (p->count < TILE_LINES || p->k < TILE_LINES) {
    gemm_u8s8(p);
    return;
  }
  configure_tiles();
  for (qf_int j = 0; j < p->panels; j++)
    tile_panel(p, p->weights + j * p->k * PANEL_BYTES, &p->to[j]);
  _tile_release(); /* Tiles in use make each switch of threads save 8 KB. */
}

#undef TILE_ROWS_AT_ONCE

#endif

#endif
