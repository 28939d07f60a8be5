/* Start-up and console for the emulated Cortex-M boards, with no C library. */
#include "board.h"

#define REGISTER(address) (*(volatile unsigned long *)(address))
#define FPU_ACCESS REGISTER(0xE000ED88)
#define TICK_CONTROL REGISTER(0xE000E010)
#define TICK_RELOAD REGISTER(0xE000E014)
#define TICKS_LEFT REGISTER(0xE000E018)
#define UNTOUCHED 0xA5
#ifndef TIMER_MHZ
#define TIMER_MHZ 25
#endif

extern volatile unsigned char data_image[], data_start[], data_end[], bss_end[], stack_top[];
int main(void);

static void semihost(int operation, const void *argument) {
  register int r0 __asm__("r0") = operation;
  register const void *r1 __asm__("r1") = argument;
  __asm__ volatile("bkpt 0xAB" : "+r"(r0) : "r"(r1) : "memory");
}

static void leave(int status) {
  const int reason[2] = {0x20026, status};
  semihost(0x20, reason);
}

void print(const char *text) { semihost(4, text); }

void print_number(unsigned long number) {
  const char digit[2] = {(char)('0' + number % 10), 0};
  if (number > 9) print_number(number / 10);
  print(digit);
}

unsigned long stack_used(void) {
  volatile unsigned char *deepest = bss_end;
  while (*deepest == UNTOUCHED) deepest++;
  return (unsigned long)(stack_top - deepest);
}

/* An instruction takes a nanosecond. */
unsigned long instructions(void) {
  return (unsigned long)((0xFFFFFF - TICKS_LEFT) * 1000ull / TIMER_MHZ);
}

void reset(void) {
  volatile unsigned char *at = data_start;
  FPU_ACCESS |= 0xFul << 20;
  __asm__ volatile("dsb\nisb" ::: "memory");
  TICK_RELOAD = 0xFFFFFF, TICK_CONTROL = 5;
  for (; at != data_end; at++) *at = data_image[at - data_start];
  for (; at != bss_end; at++) *at = 0;
  for (; stack_top - at > 128; at++) *at = UNTOUCHED;
  leave(main());
}

static void fault(void) {
  print("The processor faulted.\n");
  leave(99);
}

__attribute__((used, section(".vectors"))) static void (*const vectors[])(void) = {reset, fault,
                                                                                   fault};
