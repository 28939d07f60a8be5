/* Runs programs that arrive on standard input, on the real executor. It first lists the instruction
 * sets on one line. A request is a header, the steps and the slots; the reply is the status and the
 * slots. Each slot ends at a page that may not be touched. */
#include "executor/program.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

typedef struct {
  char *mapping;
  size_t mapped, size;
} allocation;

static void receive(void *to, size_t size) {
  if (fread(to, 1, size, stdin) != size) exit(0);
}

static qf_int number(void) {
  qf_int value;
  receive(&value, sizeof value);
  return value;
}

static void receive_step(const qf_isa *isa, qf_step *step) {
  step->kernel = isa->kernels[number()];
  step->tasks = number();
  step->argument_bytes = number();
  step->relocation_count = number();
  if (step->relocation_count > QF_MAX_RELOCATIONS) abort();
  receive(step->relocations, (size_t)step->relocation_count * sizeof(qf_relocation));
  receive(&step->arguments, (size_t)step->argument_bytes);
}

static char *receive_slot(allocation *a) {
  const size_t page = (size_t)sysconf(_SC_PAGESIZE);
  a->size = (size_t)number();
  a->mapped = (a->size + page - 1) / page * page + page;
  a->mapping = mmap(0, a->mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  char *const guard = a->mapping + a->mapped - page;
  if (a->mapping == MAP_FAILED || mprotect(guard, page, PROT_NONE)) abort();
  receive(guard - a->size, a->size);
  return guard - a->size;
}

static void serve(const qf_isa *isa) {
  const qf_int step_count = number(), slot_count = number();
  const qf_int scratch_bytes = number(), threads = number();
  qf_step steps[step_count + 1];
  allocation allocations[slot_count];
  char *slots[slot_count];
  for (qf_int i = 0; i < step_count; i++) receive_step(isa, &steps[i]);
  for (qf_int i = 0; i < slot_count; i++) slots[i] = receive_slot(&allocations[i]);
  const qf_call call = {.steps = steps,
                        .step_count = step_count,
                        .slots = slots,
                        .scratch = slots[0],
                        .scratch_bytes = scratch_bytes,
                        .threads = (int)threads};
  const qf_int status = qf_execute(&call);
  fwrite(&status, sizeof status, 1, stdout);
  for (qf_int i = 0; i < slot_count; i++) {
    fwrite(slots[i], 1, allocations[i].size, stdout);
    munmap(allocations[i].mapping, allocations[i].mapped);
  }
}

int main(void) {
  const qf_isa *isas[QF_MAX_ISAS];
  const int count = qf_supported_isas(isas);
  for (int i = 0; i < count; i++)
    printf("%s %d %d %d %d %d %d %d %d;", isas[i]->name, isas[i]->lanes, isas[i]->panel,
           isas[i]->tile_rows, isas[i]->tile_panels, isas[i]->code_offset, isas[i]->pair_limited,
           isas[i]->runs, isas[i]->winograd);
  puts("");
  for (;;) {
    fflush(stdout);
    serve(isas[number()]);
  }
}
