/* Touches every cache line of some memory, as so many streams at once. */
#include <stddef.h>

int read_lines(const char *memory, size_t bytes, size_t streams) {
  const size_t length = bytes / streams;
  int sum = 0;
  for (size_t i = 0; i < length; i += 64)
    for (size_t stream = 0; stream < streams; stream++) sum += memory[stream * length + i];
  return sum;
}
