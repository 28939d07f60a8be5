/* Spreads the inputs of a depthwise convolution into 32-bit lanes, a panel for every `spacing`-th
 * pixel of a line. A lane holds a float, or a channel's code with those of the next taps, so that
 * one multiplication serves them all: two as int16, or four as bytes. 16-bit codes are made signed,
 * by subtracting 32768. */
#ifndef QF_SPREAD_H
#define QF_SPREAD_H

#include "depthwise_arm.h"

/* What multiplies 8-bit codes. Depthwise weights need not keep the pair limit. */
#ifdef ZIPS_CODES
#define DEPTHWISE_CODES QF_U8S8
#else
#define DEPTHWISE_CODES QF_S16
#endif

/* `lines` by `pixels` panels, from the corner (y, x) and the `channel` on. */
typedef struct {
  qf_int image, y, lines, x, pixels, channel, width;
} region;

/* One line of the input. It ends after `bytes`, and `width` channels of it may be read. */
typedef struct {
  const char *start, *padding;
  qf_int bytes, width;
} code_line;

/* The panel of the pixel at the byte `at`, which may lie outside the line. `size` is the bytes of a
 * code, here and below. */
INLINE const char *pixel_at(const code_line *line, qf_int size, qf_int at, float spare[PANEL]) {
  if ((size_t)at >= (size_t)line->bytes) return line->padding;
  return whole(line->start + at, line->width, size, spare);
}

#ifndef PARTS_PAIRS
INLINE void spread_pair(qf_int size, char *to, const char *first, const char *second) {
  if (size == 2) {
    EACH_VECTOR (v) {
      const vi high = vi_left(vi_load_u16(second + 2 * v * LANES), 16);
      const vi pair = vi_or(vi_load_u16(first + 2 * v * LANES), high);
      vi_store(to + v * VECTOR_BYTES, vi_xor(pair, vi_set(SIGNS_OF_HALVES)));
    }
    return;
  }
#ifdef PAIRS_CODES
  vi_pair_codes(to, first, second);
#else
  EACH_VECTOR (v) {
    const vi high = vi_left(vi_load_u8(second + v * LANES), 16);
    vi_store(to + v * VECTOR_BYTES, vi_or(vi_load_u8(first + v * LANES), high));
  }
#endif
}
#endif

/* From the byte `at` on, `step` apart. Taps are `gap` apart. */
INLINE void spread_pairs(const code_line *line, qf_int size, qf_int at, qf_int step, qf_int gap,
                         char *to, const char *end) {
  float spare[2][PANEL];
  for (; to != end; to += PANEL_BYTES, at += step) {
    if (LANES > 1 && line->width == PANEL && at >= 0) /* Most pairs need no check of their own. */
      for (; at < line->bytes - gap; at += step) {
        spread_pair(size, to, line->start + at, line->start + at + gap);
        if ((to += PANEL_BYTES) == end) return;
      }
    spread_pair(size, to, pixel_at(line, size, at, spare[0]),
                pixel_at(line, size, at + gap, spare[1]));
  }
}

#ifdef ZIPS_CODES
INLINE zipped_codes zip_pixels(const code_line *line, qf_int at, qf_int gap) {
  float spare[2][PANEL];
  return vi_zip_codes(pixel_at(line, 1, at, spare[0]), pixel_at(line, 1, at + gap, spare[1]));
}

INLINE void spread_quads(const code_line *line, qf_int at, qf_int step, qf_int gap, char *to,
                         const char *end) {
  if (step != 2 * gap) {
    for (; to != end; to += PANEL_BYTES, at += step)
      vi_store_quads(to, zip_pixels(line, at, gap), zip_pixels(line, at + 2 * gap, gap));
    return;
  }
  /* Each lane's last two codes are the next one's first. */
  for (zipped_codes first = zip_pixels(line, at, gap); to != end; to += PANEL_BYTES) {
    const zipped_codes last = zip_pixels(line, at += step, gap);
    vi_store_quads(to, first, last);
    first = last;
  }
}
#endif

INLINE void spread_lines(const qf_depthwise *p, int type, qf_int size, qf_int width, const region r,
                         char *to) {
  const qf_int pitch = p->x.pitch * size, bytes = p->window.width * pitch;
  const qf_int step = p->spacing * pitch, gap = p->window.dilation_x * pitch;
  const qf_int height = p->window.height;
  const char *const image = (const char *)p->x.data + r.image * height * bytes + r.channel * size;
  float zeros[PANEL];
  const vi zero = vi_set((int32_t)((uint32_t)p->x.zero_point * (size == 1 ? 0x01010101 : 0x10001)));
  store_panel(zeros, panel_of(vf_from_bits(zero)));
  for (qf_int y = r.y; y < r.y + r.lines; y++, to += r.pixels * PANEL_BYTES) {
    const int inside = y >= 0 && y < height;
    const code_line line = {.start = image + inside * y * bytes,
                            .padding = (const char *)zeros,
                            .bytes = inside * bytes,
                            .width = width};
    const char *const end = to + r.pixels * PANEL_BYTES;
#ifdef ZIPS_CODES
    if (type == QF_U8S8) spread_quads(&line, r.x * pitch, step, gap, to, end);
#endif
    if (type == QF_S16) spread_pairs(&line, size, r.x * pitch, step, gap, to, end);
  }
}

INLINE void spread_sized(const qf_depthwise *p, int type, qf_int size, region r, char *to) {
  const qf_window *w = &p->window;
  const qf_int end = r.y + r.lines;
  if (LANES > 1) {
    /* A narrow panel may be read whole where the image goes on far enough. The rest is ignored. */
    const qf_int missing = PANEL - r.width, line = w->width * p->x.pitch;
    const qf_int last = !missing ? 0 : missing <= line ? 1 : w->height;
    r.lines = last ? max(min(end, w->height - last) - r.y, 0) : r.lines;
    spread_lines(p, type, size, PANEL, r, to);
    to += r.lines * r.pixels * PANEL_BYTES;
    r.y += r.lines;
    r.lines = end - r.y;
  }
  if (r.lines) spread_lines(p, type, size, r.width, r, to);
}

OUTLINED void spread_codes(const qf_depthwise *p, const region *r, char *to) {
  if (p->x.type == QF_UINT16)
    spread_sized(p, QF_S16, 2, *r, to);
  else
    spread_sized(p, DEPTHWISE_CODES, 1, *r, to);
}

INLINE void spread_real_lines(const qf_depthwise *p, const qf_tensor t, const region r,
                              qf_int width, char *to) {
  const qf_int lines = p->window.height, pixels = p->window.width, spacing = p->spacing;
  for (qf_int y = r.y; y < r.y + r.lines; y++) {
    const qf_int start = (r.image * lines + y) * pixels * t.pitch + r.channel;
    const size_t inside = y >= 0 && y < lines ? (size_t)pixels : 0;
    for (qf_int j = 0, x = r.x; j < r.pixels; j++, x += spacing, to += PANEL_BYTES)
      if ((size_t)x < inside)
        store_panel(to, load_reals(&t, start + x * t.pitch, width));
      else
        store_panel(to, panel_of(vf_set(0)));
  }
}

OUTLINED void spread_reals(const qf_depthwise *p, const region *r, char *to) {
  if (LANES > 1 && p->x.type == QF_FLOAT32 && r->width == PANEL)
    spread_real_lines(p, p->x, *r, PANEL, to);
  else if (LANES > 1 && p->x.type == QF_FLOAT32 && r->width == PANEL / 2)
    spread_real_lines(p, p->x, *r, PANEL / 2, to);
  else
    spread_real_lines(p, p->x, *r, r->width, to);
}

#endif
