/* Puts return probes on two of its own functions, and a probe on one that it calls very often. */

#define _GNU_SOURCE
#include "spin.h"

extern char __executable_start[];

static __attribute__((noipa)) void probed(void)
{
    FOR_A_WHILE inner_spin(TURNS);
}

static __attribute__((noipa)) void outer_probed(void)
{
    probed();
    sink++;
}

static __attribute__((noipa)) long stepped(long number)
{
    return number + 1;
}

static __attribute__((noipa)) void step_often(void)
{
    FOR_A_WHILE for (int turn = 0; turn < 100; turn++) sink = stepped(turn);
}

static void put(const char *path, const char *text)
{
    FILE *file = fopen(path, "w");
    CHECK(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

int main(void)
{
    char *own = realpath("/proc/self/exe", NULL), *base = __executable_start, *probes;
    CHECK(asprintf(&probes, "r:a %s:%#tx\nr:b %s:%#tx\np:c %s:%#tx\n", own, (char *)probed - base,
                   own, (char *)outer_probed - base, own, (char *)stepped - base) > 0);
    put("/sys/kernel/tracing/uprobe_events", probes);
    put("/sys/kernel/tracing/events/uprobes/enable", "1");
    outer_probed();
    name_task("stepping");
    step_often();
    put("/sys/kernel/tracing/events/uprobes/enable", "0");
    return 0;
}
