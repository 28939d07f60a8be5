/* The cores, caches and memory that the operating system reports. Linux tells most of that in
 * files, which runtime/machine.py reads. */
#ifndef QF_HARDWARE_H
#define QF_HARDWARE_H

#include <stdint.h>

/* Zero stands for unknown. */
typedef struct {
  int64_t cores;  /* The performance cores that the process may use. */
  int64_t l1, l2; /* Bytes of data cache for each of those. */
  int64_t memory;
} qf_hardware;

qf_hardware qf_find_hardware(void);

#define QF_MAX_CPUS 1024

/* Lists the numbers of the CPUs that Linux lets the process use, and returns how many. */
int qf_allowed_cpus(int cpus[QF_MAX_CPUS]);

/* Lets a new thread run on all of those, even if the one that started it is bound to one. */
void qf_unbind_thread(void);

/* The CPU that this thread is on, or -1 where a thread cannot be moved. */
int qf_current_cpu(void);

/* Moves this thread to another CPU, if it has any, and leaves it free to come back. */
void qf_leave_cpu(int cpu);

#ifdef __APPLE__
int64_t qf_sysctl(const char *name);
#endif

#endif
