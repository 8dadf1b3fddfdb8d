/*
 * Does a known number of things that the kernel counts, each kind under a name of its own. It needs
 * two CPUs, and prints at most how often it was switched out as "sleeper".
 */
#define _GNU_SOURCE
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

enum { PAGE = 4096, PAGES = 50, HOPS = 10, NAPS = 5 };

static void move_to(int cpu)
{
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(cpu, &set);
    if (sched_setaffinity(0, sizeof set, &set))
        exit(1);
}

static void ask(int cpu, int times)
{
    move_to(cpu);
    while (times--)
        getppid();
}

__attribute__((noipa)) void touch(volatile char *pages)
{
    for (int page = 0; page < PAGES; page++)
        pages[page * PAGE + 8] = 1;
}

static long switches(void)
{
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_nvcsw + usage.ru_nivcsw;
}

int main(void)
{
    ask(0, 300);
    ask(1, 700);

    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
    touch(mmap((void *)0x70000000, PAGES * PAGE, PROT_READ | PROT_WRITE, flags, -1, 0));

    prctl(PR_SET_NAME, "hopper");
    for (int hop = 0; hop < HOPS; hop++)
        move_to(hop % 2);

    long before = switches();
    prctl(PR_SET_NAME, "sleeper");
    for (long enough = switches() + NAPS; switches() < enough;)
        usleep(1000);
    prctl(PR_SET_NAME, "done");
    printf("%ld\n", switches() - before);
    return 0;
}
