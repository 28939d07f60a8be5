/* The executor loop: a plan's steps in order, each step's tasks shared among threads. */
#ifndef QF_PROGRAM_H
#define QF_PROGRAM_H

#include "isa.h"

/* Room for any step's arguments. */
typedef struct {
  qf_chain chain;
  struct {
    qf_link link;
    qf_stage_arguments arguments;
  } stages[QF_CHAIN_STAGES];
} qf_arguments;

/* A step's time, which the calling thread takes, and a thread's time in each stage of a chain. */
typedef struct {
  double step, stages[QF_CHAIN_STAGES];
} qf_seconds_taken;

/* The pointer `field` bytes into a step's arguments holds an offset into the call's `slot`. */
typedef struct {
  int32_t field, slot;
} qf_relocation;

typedef struct {
  qf_kernel *kernel;
  qf_int tasks, rounds, argument_bytes, relocation_count;
  const qf_relocation *relocations;
  const void *arguments;
  qf_streams streams;
} qf_step;

typedef struct {
  const qf_step *steps;
  qf_int step_count;
  char *const *slots;
  char *scratch; /* `scratch_bytes` for each thread */
  qf_int scratch_bytes;
  int threads, beside_torch;
  qf_seconds_taken *seconds; /* If given, zeros for each thread, and in it each step. */
  /* If given, the calling thread asks this every so often whether to give up. */
  int (*interrupted)(void *context);
  void *context;
} qf_call;

/* Returns QF_OK, or the status of the step that failed plus QF_STATUS_COUNT times its number. */
qf_int qf_execute(const qf_call *call);

#endif
