/* PyTorch's OpenMP threads spin for milliseconds after each of its operators, and would fight ours
 * for the cores. With glibc they can do the work instead. */
#ifndef QF_OPENMP_H
#define QF_OPENMP_H

/* Whether there is a team of so many threads. In a forked child it no longer exists. */
int qf_has_team(int threads);

/* Calls `work` on each thread of that team, of which the caller is number 0. */
void qf_borrow_team(void (*work)(void *context, int thread), void *context);

#endif
