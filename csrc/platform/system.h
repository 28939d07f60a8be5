/* What the pool needs of the operating system: POSIX threads, or those of Windows. */
#ifndef QF_SYSTEM_H
#define QF_SYSTEM_H

/* The process has one such lock. */
void qf_lock(void);
void qf_unlock(void);

/* Gives the lock up until woken, which may be for no reason. */
void qf_sleep(void);
void qf_wake_one(void);
void qf_wake_all(void);

/* Starts a thread that is never joined and takes no signals. Returns whether it could. */
int qf_start_thread(void *(*body)(void *), void *argument);

/* Asks that this thread be kept on the performance cores, where a CPU has two kinds. */
void qf_prefer_fast_cores(void);

/* Lets another thread have the core. */
void qf_yield(void);

/* Stops this thread for good. */
void qf_hang(void);

/* Has every forked child call `forget`, with a new lock. Call it once, before taking the lock. */
void qf_after_fork(void (*forget)(void));

#endif
