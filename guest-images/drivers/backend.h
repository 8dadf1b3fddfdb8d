/*
 * What a PMU driver must do, in the shape of a backend of NetBSD's tprof: the backend knows the
 * registers, and the core (core.c) knows periods and 64-bit totals.
 *
 * A counter counts up and interrupts as it wraps to zero, so its value is taken as signed: -N has
 * N events to go, and +N overflowed N events ago. That hides the counter's width from the core.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum event { CYCLES, INSTRUCTIONS, BRANCHES, EVENTS };

/* A set of counters, with bit n for counter n. */
typedef uint32_t counters_t;

enum { MAX_COUNTERS = 32 };

#define FOR_EACH_COUNTER(n, set) \
    for (counters_t left_ = (set), n; left_ && (n = __builtin_ctz(left_), true); left_ &= left_ - 1)

struct backend {
    const char *name;

    /* NULL if the PMU can be driven, or else the reason why not. It comes before all the others. */
    const char *(*identify)(void);

    /* The counters that exist and that nobody else is using. Only these may be touched. */
    counters_t (*free_counters)(void);

    /* The farthest from its overflow that write() can put a counter. */
    int64_t max_period;

    /* Readies a counter to count and interrupt, and leaves it stopped. False: no such event. */
    bool (*configure)(unsigned counter, enum event event);

    /* Gives back a stopped counter. */
    void (*release)(unsigned counter);

    void (*start)(counters_t set);
    void (*stop)(counters_t set);

    int64_t (*read)(unsigned counter);
    void (*write)(unsigned counter, int64_t value);

    /*
     * Called for each interrupt, with `ours` stopped. Returns those of them that have overflowed,
     * which may be several or none, and leaves the PMU ready to interrupt again.
     */
    counters_t (*handle_overflow)(counters_t ours);
};

static inline counters_t first_counters(unsigned count)
{
    return count < MAX_COUNTERS ? (1u << count) - 1 : ~0u;
}

static inline int64_t sign_extend(uint64_t value, unsigned width)
{
    return (int64_t)(value << (64 - width)) >> (64 - width);
}

/* Each architecture has a file with these three. */

/* The backend for this CPU's maker, or NULL. */
const struct backend *find_backend(void);

/* Has the PMU's interrupt call `handler`. */
void route_overflows(void (*handler)(void));

/* A workload of known size: each turn adds two instructions, of which one is a branch. */
void spin(uint64_t turns);
