/*
 * Tries this CPU's backend on a workload of known size, and reports. It counts each event, and then
 * samples the first that works on two counters at once. The last line is the verdict.
 *
 * For x86, from the top of the repository (arm/arm.c has the commands for Arm):
 *
 *     B=guest-images/bare D=guest-images/drivers
 *     cc @$B/flags -I $B -T $B/link.ld $B/entry.S $B/runtime.c \
 *         $D/main.c $D/core.c $D/x86.c $D/intel.c $D/amd.c -o driver
 *     tprof-vmm run --kernel driver --pmu intel,clock=exact --pmu-check=deny
 */

#include <stddef.h>

#include "core.h"
#include "runtime.h"

/* This suits clock=exact. With the other clocks, a period should last a millisecond or so. */
#ifndef TURNS
#define TURNS 500
#endif

/* The sampled workload is this many times the counted one, whose count is the period. */
enum { PERIODS = 8 };

static const char *const event_names[EVENTS] = {"cycles", "instructions", "branches"};

static const struct backend *backend;

static void print_field(const char *label, uint64_t value)
{
    print(" ");
    print(label);
    print("=");
    print_u64(value);
}

/* Never inlined, so that what surrounds the workload is the same each time. */
__attribute__((noipa)) static void run(uint64_t turns)
{
    pmu_start();
    spin(turns);
    pmu_stop();
}

/* Gives the count in `events`, or says why there is none. */
static const char *count(unsigned n, enum event event, uint64_t *events)
{
    const char *failure = pmu_open(n, event, backend->max_period);
    if (failure)
        return failure;
    run(0);
    uint64_t overhead = pmu_read(n).events;
    run(TURNS);
    *events = pmu_read(n).events - overhead;
    pmu_close();
    if (!*events)
        return "the counter stands still";
    print_field("turns", TURNS);
    print_field("events", *events);
    print_field("overhead", overhead);
    return NULL;
}

/* The two periods differ, so that the overflows come now together and now apart. */
static const char *sample(counters_t set, enum event event, int64_t period)
{
    int64_t periods[MAX_COUNTERS];
    FOR_EACH_COUNTER(n, set) {
        periods[n] = period;
        period += period / 2;
        const char *failure = pmu_open(n, event, periods[n]);
        if (failure) {
            pmu_close();
            return failure;
        }
    }
    run(PERIODS * TURNS);

    bool is_short = false;
    FOR_EACH_COUNTER(n, set) {
        struct tally tally = pmu_read(n);
        print("sample ");
        print(event_names[event]);
        print(":");
        print_field("counter", n);
        print_field("period", periods[n]);
        print_field("events", tally.events);
        print_field("samples", tally.samples);
        print_field("missed", tally.missed);
        print("\n");
        /* The last overflow's interrupt may still be on its way. */
        is_short |= tally.samples + tally.missed + 1 < tally.events / periods[n];
    }
    struct interrupts interrupts = pmu_interrupts();
    pmu_close();
    print("interrupts:");
    print_field("all", interrupts.all);
    print_field("stray", interrupts.stray);
    print("\n");

    if (interrupts.throttled)
        return "interrupts come faster than they are handled";
    return is_short ? "overflows go without an interrupt" : NULL;
}

static counters_t lowest(counters_t set)
{
    return set & -set;
}

static const char *exercise(void)
{
    backend = find_backend();
    if (!backend)
        return "no backend knows this CPU";
    const char *failure = pmu_attach(backend);
    if (failure)
        return failure;

    counters_t free = backend->free_counters();
    print(backend->name);
    print(" counters: free=");
    print_hex(free);
    print("\n");
    if (!free)
        return "every counter is in use";

    enum event sampled = EVENTS;
    uint64_t period = 0;
    for (enum event event = 0; event < EVENTS; event++) {
        print("count ");
        print(event_names[event]);
        print(":");
        uint64_t events;
        failure = count(__builtin_ctz(free), event, &events);
        if (failure) {
            print(" ");
            print(failure);
        } else if (sampled == EVENTS) {
            sampled = event;
            period = events;
        }
        print("\n");
    }
    if (sampled == EVENTS)
        return "no event counts";
    return sample(lowest(free) | lowest(free - lowest(free)), sampled, period);
}

int main(void)
{
    const char *failure = exercise();
    print(failure ? "verdict: unusable: " : "verdict: works");
    print(failure ? failure : "");
    print("\n");
    return failure != NULL;
}
