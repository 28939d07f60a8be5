/* Clocks that never go back, in seconds. */
#ifndef QF_CLOCK_H
#define QF_CLOCK_H

double qf_seconds(void);

/* Good to some milliseconds, and cheap enough to read after every task. */
double qf_coarse_seconds(void);

#endif
