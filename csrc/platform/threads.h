/* One pool of threads for the process. They spin briefly after a job, then sleep, and are made
 * anew in a forked child. */
#ifndef QF_THREADS_H
#define QF_THREADS_H

#define QF_MAX_THREADS 64

/* Calls `work(job, 0)` here, and `work(job, i)` on as many of the threads 1 to `threads` - 1 as
 * turn up before that returns. None does while the pool serves another caller, so the work must
 * never wait for a thread to start. With `beside_torch`, PyTorch's threads serve if they can. */
void qf_share(void (*work)(void *job, int thread), void *job, int threads, int beside_torch);

/* One turn of a waiting loop. `spins` counts them, from zero. */
void qf_relax(unsigned *spins);

#endif
