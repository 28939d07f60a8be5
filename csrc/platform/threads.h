/* One pool of threads for the process, which concurrent callers share evenly. The threads spin
 * briefly after a job, then sleep, and are made anew in a forked child. */
#ifndef QF_THREADS_H
#define QF_THREADS_H

#define QF_MAX_THREADS 64

/* The threads of one job, each in a numbered seat. The caller has seat 0. */
typedef struct qf_crew qf_crew;

/* Returns 1 when the job is over, or 0 on giving the seat up. Only seat 0 must stay to the end. */
typedef int qf_worker(void *job, int seat, const qf_crew *crew);

/* Calls `work` here, and on those of `threads` - 1 others that turn up before that returns. None
 * may, so the work must never wait for a thread to start. A seat has one thread at a time. With
 * `beside_torch`, PyTorch's threads serve if they can. */
void qf_share(qf_worker *work, void *job, int threads, int beside_torch);

/* The seats that the job had at its start, over which its work is best spread. */
int qf_first_seats(const qf_crew *crew);

/* Whether a seat is still the job's. If not, its thread should go and help another caller. */
int qf_has_seat(const qf_crew *crew, int seat);

/* Sets how many threads may work at once for all callers, unless a single one asks for more. */
void qf_set_cores(int cores);

/* One turn of a waiting loop. `spins` counts them, from zero. */
void qf_relax(unsigned *spins);

#endif
