/* The little that a program needs from the emulated board. `main`'s result is QEMU's status. */
#ifndef BOARD_H
#define BOARD_H

void print(const char *text);
void print_number(unsigned long number);
/* The most stack that has been in use so far, in bytes. */
unsigned long stack_used(void);
/* Counts instructions under QEMU's `-icount shift=0`. It wraps after 500 million or more. */
unsigned long instructions(void);

#endif
