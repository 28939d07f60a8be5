/* What all kernels share: panels, a few vectors side by side, which are the unit of work.
 * A header from isa/ comes first. No kernel reads or writes past a tensor's last element. */
#ifndef QF_PANEL_H
#define QF_PANEL_H

#include "../arguments.h"

#ifdef __clang__
#pragma STDC FP_CONTRACT OFF
#endif

#define PANEL (LANES * VECTORS)
#define VECTOR_BYTES (4 * LANES)
#define PANEL_BYTES (4 * PANEL)

#if LANES > 1
#ifdef QF_SANITIZED
/* Unrolled, with a check at every step, the tiles take Clang many minutes to compile. */
#define UNROLLED(i, count) for (int i = 0; i < (count); i++)
#elif defined(__clang__)
/* Given a number, Clang unrolls before it knows the count, and a tile's sums stay in memory. */
#define UNROLLED(i, count) _Pragma("clang loop unroll(full)") for (int i = 0; i < (count); i++)
#else
#define UNROLLED(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); i++)
#endif
#define OUTLINED static __attribute__((noinline))
#define PREFETCH(address) __builtin_prefetch((const void *)(address), 0, 2)
#else
#if defined(__arm__) && __GNUC__ >= 8 && !defined(__OPTIMIZE_SIZE__)
/* Keeps a panel in registers, which halves a Cortex-M4's work. */
#define UNROLLED(i, count) _Pragma("GCC unroll 4") for (int i = 0; i < (count); i++)
#else
#define UNROLLED(i, count) for (int i = 0; i < (count); i++)
#endif
#define OUTLINED static inline
#define PREFETCH(address) (void)(address)
#endif
#define EACH_VECTOR(v) UNROLLED (v, VECTORS)

#define SIGNS_OF_HALVES (-0x7FFF8000) /* The top bit of each half of a lane. */
#define INFINITE vf_from_bits(vi_set(0x7F800000))
#define MINUS_INFINITE vf_from_bits(vi_set(-0x800000))

typedef struct {
  vf v[VECTORS];
} panel;

INLINE qf_int min(qf_int a, qf_int b) { return a < b ? a : b; }
INLINE qf_int max(qf_int a, qf_int b) { return a > b ? a : b; }
INLINE qf_int ceil_div(qf_int size, qf_int piece) { return (size + piece - 1) / piece; }
INLINE qf_int round_up(qf_int size, qf_int piece) { return ceil_div(size, piece) * piece; }

INLINE qf_int size_of(qf_int type) {
  if (type == QF_FLOAT32 || type == QF_INT32) return 4;
  return type == QF_INT64 ? 8 : type == QF_UINT16 ? 2 : 1;
}
INLINE char *element(const qf_tensor *t, qf_int index) {
  return (char *)t->data + index * size_of(t->type);
}

/* These are for memory that will soon be used, and may name some that does not exist. */
INLINE uintptr_t address_of(const qf_tensor *t, qf_int index) {
  return (uintptr_t)t->data + (uintptr_t)(index * size_of(t->type));
}
INLINE void fetch_bytes(uintptr_t from, qf_int bytes) {
  for (qf_int i = 0; i < bytes; i += 64) PREFETCH(from + (uintptr_t)i);
}
INLINE void fetch_elements(const qf_tensor *t, qf_int index, qf_int n) {
  fetch_bytes(address_of(t, index), n * size_of(t->type));
}

INLINE vf vf_load(const void *p) { return vf_from_bits(vi_load(p)); }
INLINE void vf_store(void *p, vf a) { vi_store(p, vf_bits(a)); }
/* The larger, or NaN if either is. */
INLINE vf vf_larger(vf a, vf b) {
  return vf_select(vf_less(MINUS_INFINITE, vf_max(vf_set(0), a)), vf_max(a, b), a);
}

#if LANES > 1
/* Short copies are the common case, so they are two moves that overlap, not a call. */
#define COPY_ENDS(size) (memcpy(d, s, size), (void)memcpy(d + n - size, s + n - size, size))
INLINE void copy_bytes(void *to, const void *from, qf_int n) {
  char *d = to;
  const char *s = from;
  if (n > 32) {
    for (qf_int i = 0; i < n - 32; i += 32) memcpy(d + i, s + i, 32);
    memcpy(d + n - 32, s + n - 32, 32);
  } else if (n >= 16) {
    COPY_ENDS(16);
  } else if (n >= 8) {
    COPY_ENDS(8);
  } else if (n >= 4) {
    COPY_ENDS(4);
  } else if (n > 0) {
    d[0] = s[0];
    d[n / 2] = s[n / 2];
    d[(n - 1) & 3] = s[(n - 1) & 3];
  }
}
#else
INLINE void copy_bytes(void *to, const void *from, qf_int n) {
  for (qf_int i = 0; i < n; i++) ((char *)to)[i] = ((const char *)from)[i];
}
#endif

INLINE void fill_bytes(void *to, qf_int value, qf_int n) {
  for (qf_int i = 0; i < n; i++) ((uint8_t *)to)[i] = (uint8_t)value;
}

/* Fills `bytes` with what zero is in a tensor: its zero point. */
INLINE void fill_zeros(void *to, const qf_tensor *t, qf_int bytes) {
  if (t->type != QF_UINT16) {
    fill_bytes(to, t->zero_point, bytes);
    return;
  }
  const uint16_t code = (uint16_t)t->zero_point;
  for (qf_int i = 0; i < bytes / 2; i++) ((uint16_t *)to)[i] = code;
}

INLINE panel panel_of(vf a) {
  panel p;
  EACH_VECTOR (v) p.v[v] = a;
  return p;
}
INLINE panel load_panel(const void *from) {
  panel p;
  EACH_VECTOR (v) p.v[v] = vf_load((const char *)from + v * VECTOR_BYTES);
  return p;
}
INLINE void store_panel(void *to, panel p) {
  EACH_VECTOR (v) vf_store((char *)to + v * VECTOR_BYTES, p.v[v]);
}

/* `from` if it holds a whole panel, else `spare` with the first `n` elements and then zeros. */
INLINE const char *whole(const void *from, qf_int n, qf_int size, float spare[PANEL]) {
  if (n >= PANEL) return (const char *)from;
#ifdef MASKS
  for (qf_int i = 0; i < PANEL * size; i += VECTOR_BYTES)
    vi_store((char *)spare + i, vi_load_part((const char *)from + i, max(n * size - i, 0)));
#else
#ifdef WORD_MASKS
  if (n * size % 4 == 0) {
    for (qf_int i = 0; i < PANEL * size; i += VECTOR_BYTES)
      vi_store((char *)spare + i, vi_load_words((const char *)from + i, (n * size - i) / 4));
    return (const char *)spare;
  }
#endif
  store_panel(spare, panel_of(vf_set(0)));
  copy_bytes(spare, from, n * size);
#endif
  return (const char *)spare;
}

/* Copies what was just stored in pieces of this size. A load across two would wait for both. */
INLINE void copy_pieces(void *to, const void *from, qf_int n, qf_int piece) {
  qf_int done = 0;
  for (; LANES > 1 && n - done > piece; done += piece)
    copy_bytes((char *)to + done, (const char *)from + done, piece);
  copy_bytes((char *)to + done, (const char *)from + done, n - done);
}

INLINE panel load_floats(const void *from, qf_int n) {
#ifdef MASKS
  panel p;
  if (n >= PANEL) return load_panel(from);
  EACH_VECTOR (v) p.v[v] = vf_from_bits(vi_load_lanes(from, 4, n, v));
  return p;
#else
  float spare[PANEL];
  return load_panel(whole(from, n, 4, spare));
#endif
}
INLINE void store_floats(void *to, qf_int n, panel p) {
#ifdef MASKS
  if (n >= PANEL)
    store_panel(to, p);
  else
    EACH_VECTOR (v) vi_store_lanes(to, n, v, vf_bits(p.v[v]));
#else
  float spare[PANEL];
  store_panel(n >= PANEL ? to : spare, p);
  if (n < PANEL) copy_pieces(to, spare, 4 * n, VECTOR_BYTES);
#endif
}

/* Codes of `size` bytes. */
INLINE panel load_sized(const void *from, qf_int size, qf_int n, qf_int zero_point, float scale) {
  vi codes[VECTORS];
#ifdef MASKS
  EACH_VECTOR (v) codes[v] = vi_load_lanes(from, size, min(n, PANEL), v);
#else
  float spare[PANEL];
  const char *all = whole(from, n, size, spare);
  EACH_VECTOR (v)
    codes[v] = size == 1 ? vi_load_u8(all + v * LANES) : vi_load_u16(all + 2 * v * LANES);
#endif
  panel p;
  EACH_VECTOR (v)
    p.v[v] = vf_mul(vf_from_int(vi_sub(codes[v], vi_set((int32_t)zero_point))), vf_set(scale));
  return p;
}

INLINE panel load_codes(const void *from, qf_int n, qf_int zero_point, float scale) {
  return load_sized(from, 1, n, zero_point, scale);
}
/* `steps` are already in units of the output's scale. */
INLINE void store_codes(void *to, qf_int n, panel steps, qf_int zero_point) {
  vi rounded[VECTORS];
  EACH_VECTOR (v) rounded[v] = vf_round(vf_min(steps.v[v], vf_set(255)));
#ifdef MASKS
  vi_store_part(to, min(n, PANEL), rounded, (int32_t)zero_point);
#else
  uint8_t spare[PANEL];
  vi_store_codes(n >= PANEL ? to : spare, rounded, (int32_t)zero_point);
  if (n < PANEL) copy_bytes(to, spare, n);
#endif
}

/* The same two for 16-bit codes. */
INLINE panel load_codes16(const void *from, qf_int n, qf_int zero_point, float scale) {
  return load_sized(from, 2, n, zero_point, scale);
}
INLINE void store_codes16(void *to, qf_int n, panel steps, qf_int zero_point) {
  const vf low = vf_set((float)-zero_point);
  const vf high = vf_set((float)(UINT16_MAX - zero_point));
  vi codes[VECTORS];
  EACH_VECTOR (v)
    codes[v] = vi_add(vf_round(vf_max(vf_min(steps.v[v], high), low)), vi_set((int32_t)zero_point));
#ifdef MASKS
  vi_store_part16(to, min(n, PANEL), codes);
#else
  uint16_t spare[PANEL];
  EACH_VECTOR (v) vi_store_u16((n >= PANEL ? (uint16_t *)to : spare) + v * LANES, codes[v]);
  if (n < PANEL) copy_pieces(to, spare, 2 * n, 2 * LANES);
#endif
}

/* Writes numbers that are already in the units of a tensor of this `type`. */
INLINE void store_steps(const qf_tensor *t, qf_int type, qf_int index, qf_int n, panel p) {
  if (type == QF_FLOAT32)
    store_floats((float *)t->data + index, n, p);
  else if (type == QF_UINT16)
    store_codes16((uint16_t *)t->data + index, n, p, t->zero_point);
  else
    store_codes((char *)t->data + index, n, p, t->zero_point);
}

/* Up to a panel of a tensor of floats or codes, from the element `index` on. */
INLINE panel load_reals(const qf_tensor *t, qf_int index, qf_int n) {
  if (t->type == QF_FLOAT32) return load_floats((const float *)t->data + index, n);
  if (t->type == QF_UINT16)
    return load_codes16((const uint16_t *)t->data + index, n, t->zero_point, t->scale);
  return load_codes((const char *)t->data + index, n, t->zero_point, t->scale);
}
/* `load_reals`, with zeros after the first `n` also where the tensor holds codes. */
INLINE panel load_channels(const qf_tensor *t, qf_int index, qf_int n) {
  const panel x = load_reals(t, index, n);
  if (n >= PANEL || t->type == QF_FLOAT32) return x;
  float channels[PANEL];
  store_panel(channels, x);
  return load_floats(channels, n);
}
INLINE void store_reals(const qf_tensor *t, qf_int index, qf_int n, panel p) {
  if (t->type != QF_FLOAT32)
    EACH_VECTOR (v) p.v[v] = vf_mul(p.v[v], vf_set(t->scale));
  store_steps(t, t->type, index, n, p);
}

#endif
