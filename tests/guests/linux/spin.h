/* Work that takes the same time on any host, and names for the tasks that do it. */
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <time.h>

/* Repeats the statement that follows for SPIN_MS of the process's own time. */
#define FOR_A_WHILE for (clock_t end = clock() + SPIN_MS * (CLOCKS_PER_SEC / 1000); clock() < end;)
#define TURNS 500000

#define CHECK(condition) ((condition) ? (void)0 : (perror(#condition), exit(1)))

static volatile unsigned long sink;

static inline void name_task(const char *name)
{
    prctl(PR_SET_NAME, name);
}

static __attribute__((noipa, unused)) void inner_spin(long turns)
{
    while (turns--)
        sink += turns;
}
