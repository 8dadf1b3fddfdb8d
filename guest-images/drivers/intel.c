/*
 * The general counters of Intel's architectural PMU, versions 1 to 5 (SDM volume 3B,
 * "Architectural Performance Monitoring"). Version 2 adds the global registers, which start several
 * counters at once and say which have overflowed. Other agents have bits in them too.
 */

#include <stddef.h>

#include "x86.h"

enum msr {
    IA32_PMC0 = 0xc1,
    IA32_PERFEVTSEL0 = 0x186,
    IA32_PERF_GLOBAL_STATUS = 0x38e,
    IA32_PERF_GLOBAL_CTRL = 0x38f,
    IA32_PERF_GLOBAL_OVF_CTRL = 0x390,
};

/* Only this many counters have addresses in the blocks above. */
enum { PERFMON_LEAF = 0xa, ADDRESSABLE = 8 };

static const struct {
    uint16_t code;
    uint8_t cpuid_bit;
} events[EVENTS] = {
    [CYCLES] = {0x003c, 0},
    [INSTRUCTIONS] = {0x00c0, 1},
    [BRANCHES] = {0x00c4, 5},
};

static bool has_globals;
static uint8_t count, width, known_events;
static uint32_t missing_events;

static const char *intel_identify(void)
{
    /* A leaf past the last does not fault: it answers with another leaf's values. */
    if (cpuid(0, 0).eax < PERFMON_LEAF)
        return "CPUID has no leaf 0xA";
    struct cpuid leaf = cpuid(PERFMON_LEAF, 0);
    uint8_t version = leaf.eax;
    has_globals = version >= 2;
    count = leaf.eax >> 8;
    width = leaf.eax >> 16;
    known_events = leaf.eax >> 24;
    missing_events = leaf.ebx;
    if (!version || !count)
        return "CPUID shows no counters";
    return is_readable(IA32_PERFEVTSEL0) ? NULL : "its registers fault";
}

static counters_t intel_free_counters(void)
{
    counters_t free = first_counters(count) & first_counters(ADDRESSABLE);
    FOR_EACH_COUNTER(n, free)
        if (rdmsr(IA32_PERFEVTSEL0 + n) & SELECT_ENABLE)
            free &= ~(1u << n);
    return free;
}

static void intel_start(counters_t set)
{
    if (has_globals)
        wrmsr(IA32_PERF_GLOBAL_CTRL, rdmsr(IA32_PERF_GLOBAL_CTRL) | set);
    else
        FOR_EACH_COUNTER(n, set)
            wrmsr(IA32_PERFEVTSEL0 + n, rdmsr(IA32_PERFEVTSEL0 + n) | SELECT_ENABLE);
}

static void intel_stop(counters_t set)
{
    if (has_globals)
        wrmsr(IA32_PERF_GLOBAL_CTRL, rdmsr(IA32_PERF_GLOBAL_CTRL) & ~(uint64_t)set);
    else
        FOR_EACH_COUNTER(n, set)
            wrmsr(IA32_PERFEVTSEL0 + n, rdmsr(IA32_PERFEVTSEL0 + n) & ~SELECT_ENABLE);
}

static bool intel_configure(unsigned n, enum event event)
{
    unsigned bit = events[event].cpuid_bit;
    if (bit >= known_events || missing_events >> bit & 1)
        return false;
    uint64_t select = events[event].code | SELECT_USER | SELECT_KERNEL | SELECT_INTERRUPT;
    if (has_globals) {
        /* Reset leaves the global bit set, and earlier software may have left an overflow. */
        intel_stop(1u << n);
        wrmsr(IA32_PERF_GLOBAL_OVF_CTRL, 1u << n);
        select |= SELECT_ENABLE;
    }
    wrmsr(IA32_PERFEVTSEL0 + n, select);
    return true;
}

static void intel_release(unsigned n)
{
    wrmsr(IA32_PERFEVTSEL0 + n, 0);
}

static int64_t intel_read(unsigned n)
{
    return sign_extend(rdmsr(IA32_PMC0 + n), width);
}

static void intel_write(unsigned n, int64_t value)
{
    wrmsr(IA32_PMC0 + n, value);
}

static counters_t intel_handle_overflow(counters_t ours)
{
    /* Each interrupt masks LVTPC, whoever's counter it was for. */
    unmask_lvtpc();
    counters_t overflowed = 0;
    if (has_globals) {
        overflowed = rdmsr(IA32_PERF_GLOBAL_STATUS) & ours;
        wrmsr(IA32_PERF_GLOBAL_OVF_CTRL, overflowed);
    } else {
        FOR_EACH_COUNTER(n, ours)
            overflowed |= (counters_t)(intel_read(n) >= 0) << n;
    }
    return overflowed;
}

const struct backend intel_backend = {
    .name = "intel",
    .identify = intel_identify,
    .free_counters = intel_free_counters,
    /* A write to IA32_PMCx takes 32 bits and extends their sign, however wide the counter is. */
    .max_period = INT32_MAX,
    .configure = intel_configure,
    .release = intel_release,
    .start = intel_start,
    .stop = intel_stop,
    .read = intel_read,
    .write = intel_write,
    .handle_overflow = intel_handle_overflow,
};
