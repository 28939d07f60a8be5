#define _GNU_SOURCE
#include "hardware.h"

#if defined(_WIN32)
#include <stdlib.h>
#include <windows.h>

typedef SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX relation;

#define FOR_EACH(r, all, bytes, kind)                                    \
  for (const relation *r = all; (const char *)r < (char *)(all) + bytes; \
       r = (const relation *)((const char *)r + r->Size))                \
    if (r->Relationship == kind)

static int overlap(GROUP_AFFINITY a, GROUP_AFFINITY b) {
  return a.Group == b.Group && a.Mask & b.Mask;
}

/* A process has a mask only within one group of 64 processors, and seldom one of its own. */
static int is_allowed(GROUP_AFFINITY core) {
  DWORD_PTR process, system;
  GROUP_AFFINITY ours;
  if (!GetProcessAffinityMask(GetCurrentProcess(), &process, &system) || process == system ||
      !GetThreadGroupAffinity(GetCurrentThread(), &ours))
    return 1;
  ours.Mask = process;
  return overlap(ours, core);
}

static void find_cores_and_caches(const relation *all, DWORD bytes, qf_hardware *found) {
  int fastest = -1;
  GROUP_AFFINITY example = {0};
  FOR_EACH(r, all, bytes, RelationProcessorCore) {
    /* EfficiencyClass, for which older headers have no name. */
    const int speed = ((const BYTE *)&r->Processor)[1];
    if (!is_allowed(r->Processor.GroupMask[0]) || speed < fastest) continue;
    if (speed > fastest) found->cores = 0;
    fastest = speed;
    example = r->Processor.GroupMask[0];
    found->cores++;
  }
  FOR_EACH(r, all, bytes, RelationCache) {
    const CACHE_RELATIONSHIP *cache = &r->Cache;
    if (cache->Level > 2 || cache->Type == CacheInstruction || !overlap(cache->GroupMask, example))
      continue;
    int sharing = 0;
    FOR_EACH(core, all, bytes, RelationProcessorCore) {
      sharing += overlap(core->Processor.GroupMask[0], cache->GroupMask);
    }
    *(cache->Level == 1 ? &found->l1 : &found->l2) = cache->CacheSize / sharing;
  }
}

/* A container is a job, which may have less than the machine. */
static int64_t find_memory(void) {
  MEMORYSTATUSEX status = {.dwLength = sizeof status};
  JOBOBJECT_EXTENDED_LIMIT_INFORMATION job;
  uint64_t memory = GlobalMemoryStatusEx(&status) ? status.ullTotalPhys : 0;
  if (QueryInformationJobObject(0, JobObjectExtendedLimitInformation, &job, sizeof job, 0)) {
    const DWORD limits = job.BasicLimitInformation.LimitFlags;
    if (limits & JOB_OBJECT_LIMIT_JOB_MEMORY) memory = min(memory, job.JobMemoryLimit);
    if (limits & JOB_OBJECT_LIMIT_PROCESS_MEMORY) memory = min(memory, job.ProcessMemoryLimit);
  }
  return (int64_t)memory;
}

qf_hardware qf_find_hardware(void) {
  qf_hardware found = {.memory = find_memory()};
  DWORD bytes = 0;
  GetLogicalProcessorInformationEx(RelationAll, 0, &bytes);
  relation *all = malloc(bytes);
  if (all && GetLogicalProcessorInformationEx(RelationAll, all, &bytes))
    find_cores_and_caches(all, bytes, &found);
  free(all);
  return found;
}
#elif defined(__APPLE__)
#include <stddef.h>
#include <sys/sysctl.h>

/* A number of 32 bits fills the low half. */
int64_t qf_sysctl(const char *name) {
  int64_t value = 0;
  size_t size = sizeof value;
  return sysctlbyname(name, &value, &size, 0, 0) ? 0 : value;
}

/* Level 0 is the fastest kind of core. macOS 11 knows of no levels. */
qf_hardware qf_find_hardware(void) {
  const int64_t cores = qf_sysctl("hw.perflevel0.physicalcpu");
  const int64_t sharing = qf_sysctl("hw.perflevel0.cpusperl2");
  return (qf_hardware){.cores = cores ? cores : qf_sysctl("hw.physicalcpu"),
                       .l1 = qf_sysctl("hw.perflevel0.l1dcachesize"),
                       .l2 = sharing ? qf_sysctl("hw.perflevel0.l2cachesize") / sharing : 0,
                       .memory = qf_sysctl("hw.memsize")};
}
#else
#include <unistd.h>

static int64_t setting(int name) {
  const int64_t value = sysconf(name);
  return value > 0 ? value : 0;
}

qf_hardware qf_find_hardware(void) {
  qf_hardware found = {.memory = setting(_SC_PHYS_PAGES) * setting(_SC_PAGESIZE)};
#ifdef _SC_LEVEL2_CACHE_SIZE
  found.l1 = setting(_SC_LEVEL1_DCACHE_SIZE);
  found.l2 = setting(_SC_LEVEL2_CACHE_SIZE);
#endif
  return found;
}
#endif

#ifdef __linux__
#include <dlfcn.h>
#include <sched.h>

/* OMP_PROC_BIND and its kin make OpenMP bind the main thread to one of its places. The others are
 * the process's too. Returns whether there are any. */
static int add_openmp_places(cpu_set_t *allowed) {
  int (*places)(void), (*size)(int), cpus[QF_MAX_CPUS];
  void (*list)(int, int *);
  *(void **)&places = dlsym(RTLD_DEFAULT, "omp_get_num_places");
  *(void **)&size = dlsym(RTLD_DEFAULT, "omp_get_place_num_procs");
  *(void **)&list = dlsym(RTLD_DEFAULT, "omp_get_place_proc_ids");
  const int count = places && size && list ? places() : 0;
  for (int place = 0; place < count && size(place) <= QF_MAX_CPUS; place++) {
    list(place, cpus);
    for (int i = 0; i < size(place); i++) CPU_SET(cpus[i], allowed);
  }
  return count > 0;
}

int qf_allowed_cpus(int cpus[QF_MAX_CPUS]) {
  cpu_set_t allowed;
  int count = 0;
  if (sched_getaffinity(0, sizeof allowed, &allowed)) return 0;
  add_openmp_places(&allowed);
  for (int cpu = 0; cpu < QF_MAX_CPUS; cpu++)
    if (CPU_ISSET(cpu, &allowed)) cpus[count++] = cpu;
  return count;
}

void qf_unbind_thread(void) {
  cpu_set_t allowed;
  if (!sched_getaffinity(0, sizeof allowed, &allowed) && add_openmp_places(&allowed))
    sched_setaffinity(0, sizeof allowed, &allowed);
}

int qf_current_cpu(void) { return sched_getcpu(); }

void qf_leave_cpu(int cpu) {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed)) return;
  cpu_set_t others = allowed;
  CPU_CLR(cpu, &others);
  if (!sched_setaffinity(0, sizeof others, &others)) sched_setaffinity(0, sizeof allowed, &allowed);
}
#else
int qf_allowed_cpus(int cpus[QF_MAX_CPUS]) {
  (void)cpus;
  return 0;
}

void qf_unbind_thread(void) {}

int qf_current_cpu(void) { return -1; }

void qf_leave_cpu(int cpu) { (void)cpu; }
#endif
