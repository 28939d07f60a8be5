/* AMX's instructions in plain C, after their descriptions in Intel's manual. What would fault on a
 * CPU aborts here: a bad configuration, a tile without one, or shapes that do not match. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
  uint8_t palette, start_row, reserved[14];
  uint16_t bytes[16];
  uint8_t rows[16];
} emulated_shapes;

static _Thread_local struct {
  emulated_shapes shapes;
  uint8_t data[8][16][64];
} emulated;

static inline void fault_unless(int condition) {
  if (!condition) abort();
}

static inline void emulated_release(void) { memset(&emulated, 0, sizeof emulated); }

static inline void emulated_configure(const void *from) {
  emulated_release();
  const emulated_shapes *s = memcpy(&emulated.shapes, from, 64);
  fault_unless(s->palette == 1 && !s->start_row);
  for (int i = 0; i < 14; i++) fault_unless(!s->reserved[i]);
  for (int i = 0; i < 16; i++)
    fault_unless(s->bytes[i] <= 64 * (i < 8) && s->rows[i] <= 16 && !s->bytes[i] == !s->rows[i]);
}

static inline int emulated_rows(int tile) {
  fault_unless(tile < 8 && emulated.shapes.rows[tile] && emulated.shapes.bytes[tile] % 4 == 0);
  return emulated.shapes.rows[tile];
}

static inline void emulated_zero(int tile) {
  memset(emulated.data[tile], 0, 64 * emulated_rows(tile));
}

static inline void emulated_load(int tile, const void *from, long stride) {
  for (int i = 0; i < emulated_rows(tile); i++)
    memcpy(emulated.data[tile][i], (const char *)from + i * stride, emulated.shapes.bytes[tile]);
}

static inline void emulated_store(int tile, void *to, long stride) {
  for (int i = 0; i < emulated_rows(tile); i++)
    memcpy((char *)to + i * stride, emulated.data[tile][i], emulated.shapes.bytes[tile]);
}

/* Unsigned bytes of `a` by signed ones of `b`. The sums wrap. */
static inline void emulated_product(int c, int a, int b) {
  const uint16_t *bytes = emulated.shapes.bytes;
  fault_unless(c != a && c != b && a != b && emulated_rows(c) == emulated_rows(a));
  fault_unless(bytes[a] == 4 * emulated_rows(b) && bytes[c] == bytes[b]);
  for (int m = 0; m < emulated_rows(c); m++)
    for (int n = 0; n < bytes[c]; n += 4) {
      uint32_t sum;
      memcpy(&sum, &emulated.data[c][m][n], 4);
      for (int k = 0; k < bytes[a]; k++)
        sum += emulated.data[a][m][k] * (int8_t)emulated.data[b][k / 4][n + k % 4];
      memcpy(&emulated.data[c][m][n], &sum, 4);
    }
}

#undef _tile_zero
#undef _tile_loadd
#undef _tile_stored
#undef _tile_dpbusd
#undef _tile_loadconfig
#undef _tile_release
#define _tile_zero emulated_zero
#define _tile_loadd emulated_load
#define _tile_stored emulated_store
#define _tile_dpbusd emulated_product
#define _tile_loadconfig emulated_configure
#define _tile_release emulated_release
