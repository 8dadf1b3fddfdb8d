/* Periods and 64-bit totals on top of any backend, for one CPU. */
#pragma once

#include "backend.h"

struct tally {
    uint64_t events;
    uint64_t samples;
    /* Periods that ran out while an interrupt was on its way, and so have no sample. */
    uint64_t missed;
};

struct interrupts {
    unsigned all;
    /* Those with no overflow of ours behind them: someone else's, or late. */
    unsigned stray;
    /* The limit was reached, and the counters were left stopped. */
    bool throttled;
};

/* These two return NULL, or the reason why they failed. */
const char *pmu_attach(const struct backend *backend);
const char *pmu_open(unsigned counter, enum event event, int64_t period);

/* These act on all the open counters. */
void pmu_start(void);
void pmu_stop(void);
void pmu_close(void);

struct tally pmu_read(unsigned counter);

/* Since pmu_start(). */
struct interrupts pmu_interrupts(void);
