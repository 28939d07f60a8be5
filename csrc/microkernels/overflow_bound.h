/* Proves, on AVX2, which sums of products fit in 16 bits. docs/arithmetic.md derives the bound.
 *
 * A step of K has two 16-bit lanes for each column, which each take two of its four terms. Four
 * steps are a quad, and four quads a segment. A lane's sum is at most the norm of its inputs times
 * that of its weights. For each segment, a vector holds 16 such bounds: those of the even and the
 * odd lanes over each quad, then the first half, the whole, the second half, and the whole again.
 */
#ifndef QF_OVERFLOW_BOUND_H
#define QF_OVERFLOW_BOUND_H

#include "panel.h"

/* For each pair of codes, at least a quarter of the sum of their squares. With a `centre`, those of
 * their distances from it. */
INLINE vi quarter_squares(const char *row, qf_int steps, const vi *centre) {
  const vi zero = vi_set(0);
  const vi present =
      _mm256_cmpgt_epi32(vi_set((int32_t)steps), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
  vi x = steps >= 8 ? vi_load(row) : _mm256_maskload_epi32((const int *)row, present);
  if (centre) x = vi_or(_mm256_subs_epu8(x, *centre), _mm256_subs_epu8(*centre, x));
  if (centre && steps < 8) x = vi_and(x, present);
  return _mm256_maddubs_epi16(x, _mm256_avg_epu8(_mm256_avg_epu8(x, zero), zero));
}

/* In each half of the vectors, the saturating sums of neighbouring steps: `a`'s, then `b`'s. */
INLINE vi add_neighbours(vi a, vi b) {
  const vf x = vf_from_bits(a), y = vf_from_bits(b);
  return _mm256_adds_epu16(vf_bits(_mm256_shuffle_ps(x, y, 0x88)),
                           vf_bits(_mm256_shuffle_ps(x, y, 0xDD)));
}

/* The largest norms among a tile's rows, over the `steps` that are left of a segment. */
INLINE vi segment_norms(const char *const rows[QF_SPAN_MR], qf_int at, qf_int steps,
                        const vi *centre) {
  vi quads = vi_set(0), longer = quads;
  UNROLLED (pair, QF_SPAN_MR / 2) {
    vi sums[2];
    UNROLLED (r, 2) {
      const char *row = rows[2 * pair + r] + at;
      const vi second = steps > 8 ? quarter_squares(row + 32, steps - 8, centre) : vi_set(0);
      sums[r] = add_neighbours(quarter_squares(row, steps, centre), second);
    }
    /* Quads 0 and 2 of both rows, then quads 1 and 3. */
    const vi q = add_neighbours(sums[0], sums[1]);
    const vi halves = _mm256_adds_epu16(q, _mm256_permute2x128_si256(q, q, 1));
    const vi whole = _mm256_adds_epu16(halves, _mm256_shuffle_epi32(halves, 0xB1));
    quads = _mm256_max_epu16(quads, q);
    longer = _mm256_max_epu16(longer, _mm256_blend_epi32(halves, whole, 0xF0));
  }
  const vi both =
      _mm256_max_epu16(_mm256_unpacklo_epi64(quads, longer), _mm256_unpackhi_epi64(quads, longer));
  return _mm256_permutevar8x32_epi32(both, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

INLINE void measure_tiles(const char *first, qf_int count, qf_int pitch, qf_int k, const vi *centre,
                          char *norms) {
  for (qf_int row = 0; row < count; row += QF_SPAN_MR) {
    const char *rows[QF_SPAN_MR];
    UNROLLED (r, QF_SPAN_MR) rows[r] = first + min(row + r, count - 1) * pitch;
    qf_int step = 0;
    for (; step + QF_SEGMENT_STEPS <= k; step += QF_SEGMENT_STEPS, norms += VECTOR_BYTES)
      vi_store(norms, segment_norms(rows, 4 * step, QF_SEGMENT_STEPS, centre));
    if (step == k) continue;
    vi_store(norms, segment_norms(rows, 4 * step, k - step, centre));
    norms += VECTOR_BYTES;
  }
}

/* Writes a vector of norms for each segment of each tile. They serve every column. */
OUTLINED void measure_rows(const char *first, qf_int count, qf_int pitch, qf_int k,
                           qf_int zero_point, char *norms) {
  const vi centre = _mm256_set1_epi8((char)zero_point);
  if (zero_point)
    measure_tiles(first, count, pitch, k, &centre, norms);
  else
    measure_tiles(first, count, pitch, k, 0, norms);
}

/* Limits that hold for all of some panels, which each have `bytes` of them. */
INLINE void least_limits(const char *limits, qf_int panels, qf_int bytes, vi *least) {
  for (qf_int i = 0; i < bytes; i += VECTOR_BYTES, least++) {
    *least = vi_load(limits + i);
    for (qf_int j = 1; j < panels; j++)
      *least = _mm256_min_epu16(*least, vi_load(limits + j * bytes + i));
  }
}

/* The longest span that is sure to fit at every place in a tile: 16, 8 or 4 steps, or else 0. */
INLINE uint8_t common_length(const char *norms, const char *limits, qf_int bytes) {
  vi excess = vi_set(0);
  for (qf_int i = 0; i < bytes; i += VECTOR_BYTES)
    excess = vi_or(excess, _mm256_subs_epu16(vi_load(norms + i), vi_load(limits + i)));
  const int fails = ~_mm256_movemask_ps(vf_from_bits(_mm256_cmpeq_epi32(excess, vi_set(0))));
  return (uint8_t)max(max(16 * !(fails & 0x20), 8 * !(fails & 0x50)), 4 * !(fails & 0x0F));
}

/* A bit for each bound of four segments that holds: 16 for the quads, then 16 for longer spans. */
INLINE uint32_t within_limits(const char *norms, const char *limits) {
  vi excess[4];
  UNROLLED (i, 4)
    excess[i] =
        _mm256_subs_epu16(vi_load(norms + i * VECTOR_BYTES), vi_load(limits + i * VECTOR_BYTES));
  const vi bytes = _mm256_packs_epi16(_mm256_packs_epi32(excess[0], excess[1]),
                                      _mm256_packs_epi32(excess[2], excess[3]));
  return (uint32_t)_mm256_movemask_epi8(_mm256_cmpeq_epi8(bytes, vi_set(0)));
}

/* Covers a chunk of `steps` with the longest spans that are sure to fit, for each of `tiles`. It
 * reads up to three vectors past the chunk's norms and limits, and ignores them. */
INLINE void prove(const char *norms, qf_int norm_pitch, const char *limits, qf_int steps,
                  qf_int tiles, spans *to, qf_int to_pitch) {
  const uint64_t begun = UINT64_MAX >> (64 - (steps + 3) / 4),
                 full = steps % 4 ? begun >> 1 : begun;
  const uint64_t wholes = full >> 3 & 0x1111111111111111, halves = full >> 1 & 0x5555555555555555;
  for (; tiles--; norms += norm_pitch, to += to_pitch) {
    uint64_t quads = 0, longer = 0;
    for (qf_int quad = 0; 4 * quad < steps; quad += 16) {
      const uint64_t fits = within_limits(norms + 8 * quad, limits + 8 * quad);
      quads |= (fits & 0xFFFF) << quad;
      longer |= fits >> 16 << quad;
    }
    spans s;
    s.wholes = longer >> 1 & wholes;
    s.halves = longer & halves & ~(s.wholes * 15);
    const uint64_t left = begun & ~(s.wholes * 15 | s.halves * 3);
    s.quads = left & quads & full;
    s.rest = left & ~s.quads;
    *to = s;
  }
}

#endif
