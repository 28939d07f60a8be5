/* Touches every cache line of some memory, as four streams, which is how a core reads fastest. */
#include <stddef.h>

#define STREAMS 4

int read_lines(const char *memory, size_t bytes) {
  const size_t length = bytes / STREAMS;
  int sum = 0;
  for (size_t i = 0; i < length; i += 64)
    for (size_t stream = 0; stream < STREAMS; stream++) sum += memory[stream * length + i];
  return sum;
}
