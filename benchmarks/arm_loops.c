/* Just the GEMM microkernels of 64-bit Arm, for arm_loops.py to read their assembly. */
#include "../csrc/microkernels/isa/neon.h"

#include "../csrc/microkernels/gemm_nibbles.h"
#include "../csrc/microkernels/table.h"

const void *const kept[] = {microkernels, multiply_nibbles};
