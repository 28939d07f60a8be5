/* Runs programs that arrive on standard input, on the real executor. It first lists the instruction
 * sets on one line. A request is a header, the steps and the slots; the reply is the status and the
 * slots. Each slot ends at a page that may not be touched. */
#include "executor/program.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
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

typedef struct {
  qf_arguments arguments;
  qf_relocation relocations[sizeof(qf_arguments) / sizeof(void *)];
} step_data;

/* Returns the scratch that the step needs. */
static qf_int receive_step(const qf_isa *isa, qf_team team, qf_step *step, step_data *data) {
  const qf_int kernel = number();
  *step = (qf_step){.kernel = isa->run[kernel]};
  step->argument_bytes = number();
  step->relocation_count = number();
  step->arguments = &data->arguments;
  step->relocations = data->relocations;
  receive(data->relocations, (size_t)step->relocation_count * sizeof(qf_relocation));
  receive(&data->arguments, (size_t)step->argument_bytes);
  const qf_work work = isa->prepare[kernel](&data->arguments, team);
  step->tasks = work.tasks;
  step->rounds = work.rounds;
  return work.scratch_bytes;
}

static char *allocate(allocation *a, qf_int size) {
  const size_t page = (size_t)sysconf(_SC_PAGESIZE);
  a->size = (size_t)size;
  a->mapped = (a->size + page - 1) / page * page + page;
  a->mapping = mmap(0, a->mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  char *const guard = a->mapping + a->mapped - page;
  if (a->mapping == MAP_FAILED || mprotect(guard, page, PROT_NONE)) abort();
  return memset(guard - a->size, 0xFF, a->size);
}

static void serve(const qf_isa *isa) {
  const qf_int step_count = number(), slot_count = number();
  const qf_int threads = number(), task_cycles = number();
  const qf_team team = {.threads = threads, .task_cycles = task_cycles};
  qf_step steps[step_count + 1];
  step_data *data = calloc((size_t)step_count + 1, sizeof *data);
  allocation allocations[slot_count], scratch;
  char *slots[slot_count];
  qf_int scratch_bytes = 0;
  for (qf_int i = 0; i < step_count; i++) {
    const qf_int needed = (receive_step(isa, team, &steps[i], &data[i]) + 7) / 8 * 8;
    if (needed > scratch_bytes) scratch_bytes = needed;
  }
  for (qf_int i = 0; i < slot_count; i++) {
    slots[i] = allocate(&allocations[i], number());
    receive(slots[i], allocations[i].size);
  }
  const qf_call call = {.steps = steps,
                        .step_count = step_count,
                        .slots = slots,
                        .scratch = allocate(&scratch, threads * scratch_bytes),
                        .scratch_bytes = scratch_bytes,
                        .threads = (int)threads};
  const qf_int status = qf_execute(&call);
  fwrite(&status, sizeof status, 1, stdout);
  for (qf_int i = 0; i < slot_count; i++) {
    fwrite(slots[i], 1, allocations[i].size, stdout);
    munmap(allocations[i].mapping, allocations[i].mapped);
  }
  munmap(scratch.mapping, scratch.mapped);
  free(data);
}

/* As JSON. Each list starts with a null, so that every item can follow a comma. */
static void describe(const qf_isa *isa) {
  printf("[\"%s\", %d, %d, %d, [null", isa->name, isa->lanes, isa->panel, isa->code_offset);
#define KERNEL(name) \
  if (isa->run[QF_KERNEL_##name]) printf(", \"" #name "\"");
  QF_KERNELS(KERNEL)
  printf("], [null");
  const qf_packing *p;
#define MICROKERNEL(type)                                                                   \
  if ((p = isa->packing(QF_##type)))                                                        \
    printf(", [\"" #type "\", [%d, %d, %d, %d, %f]]", p->mr, p->nr, p->kr, p->pair_limited, \
           p->cycles);
  QF_GEMM_TYPES(MICROKERNEL)
  printf("]];");
}

int main(void) {
  const qf_isa *isas[QF_MAX_ISAS];
  const int count = qf_supported_isas(isas);
  for (int i = 0; i < count; i++) describe(isas[i]);
  puts("");
  for (;;) {
    fflush(stdout);
    serve(isas[number()]);
  }
}
