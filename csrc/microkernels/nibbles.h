/* 4-bit weights. A block is 32 neighbouring weights of one output channel, in 16 bytes: byte `i`
 * has weights `i` and `16 + i`, as positions in the codebook that the block's selector names.
 * Blocks and selectors both lie as [strip, block, channel], where a strip is `strip` channels.
 * For products a strip is LANES channels, and so four vectors of blocks. Vector `j` has the
 * channels `j`, `4 + j` and so on, which one transposition of 128-bit quads puts in order. */
#ifndef QF_NIBBLES_H
#define QF_NIBBLES_H

#include "panel.h"

#define BLOCK_WEIGHTS 32
#define BLOCK_BYTES 16

/* Pointers are not yet set when a step is prepared, so they cannot tell. */
INLINE int has_nibbles(const qf_nibbles *w) { return w->terms != 0; }

INLINE qf_int blocks_in_row(const qf_nibbles *w) { return ceil_div(w->terms, BLOCK_WEIGHTS); }

/* The number of a channel's first block. Its later ones follow `strip` apart. */
INLINE qf_int first_block(const qf_nibbles *w, qf_int channel) {
  const qf_int within = channel % w->strip;
  return (channel - within) * blocks_in_row(w) + within % 4 * (w->strip / 4) + within / 4;
}

INLINE void expand_block(const qf_nibbles *w, qf_int index, int8_t *restrict to) {
  const uint8_t *codes = (const uint8_t *)w->codes + index * BLOCK_BYTES;
  const qf_int selector = ((const uint8_t *)w->selectors)[index];
  const int8_t *levels = (const int8_t *)w->codebooks + selector * BLOCK_BYTES;
  for (int i = 0; i < BLOCK_BYTES; i++) {
    to[i] = levels[codes[i] & 15];
    to[BLOCK_BYTES + i] = levels[codes[i] >> 4];
  }
}

/* The scratch that `expanded_row` needs for so many columns. */
INLINE qf_int expanded_row_bytes(const qf_nibbles *w, qf_int columns) {
  return has_nibbles(w) ? round_up(columns, BLOCK_WEIGHTS) : 0;
}

/* Part of a table's row as int8, in `scratch`. `first` is where a block starts. */
INLINE int8_t *expanded_row(const qf_nibbles *w, qf_int row, qf_int first, qf_int n,
                            char *scratch) {
  qf_int index = first_block(w, row) + first / BLOCK_WEIGHTS * w->strip;
  for (qf_int i = 0; i < n; i += BLOCK_WEIGHTS, index += w->strip)
    expand_block(w, index, (int8_t *)scratch + i);
  return (int8_t *)scratch;
}

/* Blocks read them in no order, and would wait for each line in turn. */
INLINE void fetch_codebooks(const qf_nibbles *w) {
  for (qf_int i = 0; i < 256 * BLOCK_BYTES; i += 64) PREFETCH((uintptr_t)w->codebooks + i);
}

/* Starts to load that part of a table whose strips are single rows. */
INLINE void fetch_nibbles(const qf_nibbles *w, qf_int row, qf_int first, qf_int n) {
  const qf_int index = first_block(w, row) + first / BLOCK_WEIGHTS;
  for (qf_int i = 0; i < n / 2; i += 64) PREFETCH((const char *)w->codes + index * BLOCK_BYTES + i);
  PREFETCH((const char *)w->selectors + index);
}

#endif
