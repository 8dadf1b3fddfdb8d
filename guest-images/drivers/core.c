/* See core.h. The overflow handler may run between any two instructions of the other functions. */

#include "core.h"

#include <stddef.h>

/* A period that is shorter than the way out of the handler would starve everything else. */
enum { MAX_INTERRUPTS = 1000 };

static const struct backend *backend;
static volatile counters_t opened, running;
static volatile struct interrupts interrupts;

static volatile struct {
    int64_t period;
    uint64_t samples, missed;
} counters[MAX_COUNTERS];

/* An interrupt comes late, so the next period is shortened by what has been counted since. */
static void take_sample(unsigned n)
{
    int64_t late = backend->read(n), period = counters[n].period;
    counters[n].samples++;
    counters[n].missed += late / period;
    backend->write(n, late % period - period);
}

/* The counters stand still meanwhile, or events between a read and its write would be lost. */
static void on_interrupt(void)
{
    backend->stop(opened);
    counters_t overflowed = backend->handle_overflow(opened);
    FOR_EACH_COUNTER(n, overflowed)
        take_sample(n);
    interrupts.stray += !overflowed;
    interrupts.throttled = ++interrupts.all >= MAX_INTERRUPTS;
    if (!interrupts.throttled)
        backend->start(running);
}

const char *pmu_attach(const struct backend *chosen)
{
    const char *failure = chosen->identify();
    if (failure)
        return failure;
    backend = chosen;
    route_overflows(on_interrupt);
    return NULL;
}

const char *pmu_open(unsigned n, enum event event, int64_t period)
{
    if (period < 1 || period > backend->max_period)
        return "the period is out of range";
    if (!backend->configure(n, event))
        return "the CPU lacks this event";
    backend->write(n, -period);
    /* Some hypervisors advertise a PMU, drop every write, and answer every read with 0. */
    if (backend->read(n) != -period) {
        backend->release(n);
        return "the counter does not hold what is written";
    }
    counters[n].period = period;
    counters[n].samples = counters[n].missed = 0;
    opened |= 1u << n;
    return NULL;
}

void pmu_start(void)
{
    interrupts = (struct interrupts){0};
    running = opened;
    backend->start(opened);
}

void pmu_stop(void)
{
    running = 0;
    backend->stop(opened);
}

void pmu_close(void)
{
    counters_t closed = opened;
    opened = 0;
    FOR_EACH_COUNTER(n, closed)
        backend->release(n);
}

struct tally pmu_read(unsigned n)
{
    struct tally tally;
    do {
        tally.samples = counters[n].samples;
        tally.missed = counters[n].missed;
        /* The value is relative to the end of the period that is under way. */
        tally.events = (tally.samples + tally.missed + 1) * counters[n].period + backend->read(n);
    } while (tally.samples != counters[n].samples);
    return tally;
}

struct interrupts pmu_interrupts(void)
{
    return interrupts;
}
