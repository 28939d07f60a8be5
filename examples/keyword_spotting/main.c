/* The firmware: checks the model, then names the keyword in each clip. */
#include "board.h"
#include "clips.h"
#include "kws.h"

static int keyword_in(const uint8_t *spectrogram) {
  float scores[KWS_OUTPUT_SIZE];
  int best = 0;
  kws_run_quantized(spectrogram, scores);
  for (int i = 1; i < KWS_OUTPUT_SIZE; i++)
    if (scores[i] > scores[best]) best = i;
  return best;
}

int main(void) {
  const unsigned long start = instructions();
  keyword_in(clips[0]);
  const unsigned long spent = instructions() - start;

  if (kws_self_test() != 0) {
    print("The self-test failed.\n");
    return 1;
  }
  print("The self-test passed: the bits are qfuse's.\nHeard:");
  for (unsigned i = 0; i < sizeof clips / sizeof *clips; i++)
    print(" "), print(keywords[keyword_in(clips[i])]);
  print("\nInstructions for a clip: "), print_number(spent);
  print("\nBytes of stack: "), print_number(stack_used()), print("\n");
  return 0;
}
