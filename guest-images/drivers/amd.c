/*
 * AMD's core counters, from family 10h on (APM volume 2, "Performance Monitoring Counters").
 * There are four at the legacy addresses, or six at the extended ones. PerfMonV2 states their
 * number and adds global registers; before it, only a counter's value shows an overflow.
 */

#include <stddef.h>

#include "x86.h"

#define PERF_LEGACY_CTL0 0xc0010000
#define PERF_LEGACY_CTR0 0xc0010004
#define PERF_CTL0 0xc0010200
#define PERF_CTR0 0xc0010201
#define PERF_GLOBAL_STATUS 0xc0000300
#define PERF_GLOBAL_CTL 0xc0000301
#define PERF_GLOBAL_STATUS_CLR 0xc0000302

#define HIGHEST_LEAF 0x80000000
#define FEATURES_LEAF 0x80000001
#define PERFMON_LEAF 0x80000022

enum { PERF_CTR_EXT_CORE = 1 << 23, PERFMON_V2 = 1 << 0, WIDTH = 48 };

/* CPUID says nothing of events. These have the same codes in every family. */
static const uint8_t codes[EVENTS] = {[CYCLES] = 0x76, [INSTRUCTIONS] = 0xc0, [BRANCHES] = 0xc2};

static bool is_extended, has_globals;
static unsigned count;

static uint32_t select_msr(unsigned n)
{
    return is_extended ? PERF_CTL0 + 2 * n : PERF_LEGACY_CTL0 + n;
}

static uint32_t count_msr(unsigned n)
{
    return is_extended ? PERF_CTR0 + 2 * n : PERF_LEGACY_CTR0 + n;
}

static const char *amd_identify(void)
{
    is_extended = cpuid(FEATURES_LEAF, 0).ecx & PERF_CTR_EXT_CORE;
    count = is_extended ? 6 : 4;
    if (cpuid(HIGHEST_LEAF, 0).eax >= PERFMON_LEAF) {
        struct cpuid leaf = cpuid(PERFMON_LEAF, 0);
        has_globals = leaf.eax & PERFMON_V2;
        if (has_globals)
            count = leaf.ebx & 0xf;
    }
    if (!count)
        return "CPUID shows no counters";
    return is_readable(select_msr(0)) ? NULL : "its registers fault";
}

static counters_t amd_free_counters(void)
{
    counters_t free = first_counters(count);
    FOR_EACH_COUNTER(n, free)
        if (rdmsr(select_msr(n)) & SELECT_ENABLE)
            free &= ~(1u << n);
    return free;
}

static bool amd_configure(unsigned n, enum event event)
{
    wrmsr(select_msr(n), codes[event] | SELECT_USER | SELECT_KERNEL | SELECT_INTERRUPT);
    if (has_globals) {
        /* Earlier software may have left the global bit clear, or an overflow. */
        wrmsr(PERF_GLOBAL_CTL, rdmsr(PERF_GLOBAL_CTL) | 1u << n);
        wrmsr(PERF_GLOBAL_STATUS_CLR, 1u << n);
    }
    return true;
}

static void amd_release(unsigned n)
{
    wrmsr(select_msr(n), 0);
}

static void amd_start(counters_t set)
{
    FOR_EACH_COUNTER(n, set)
        wrmsr(select_msr(n), rdmsr(select_msr(n)) | SELECT_ENABLE);
}

static void amd_stop(counters_t set)
{
    FOR_EACH_COUNTER(n, set)
        wrmsr(select_msr(n), rdmsr(select_msr(n)) & ~SELECT_ENABLE);
}

static int64_t amd_read(unsigned n)
{
    return sign_extend(rdmsr(count_msr(n)), WIDTH);
}

static void amd_write(unsigned n, int64_t value)
{
    wrmsr(count_msr(n), value & ((1ull << WIDTH) - 1));
}

/* AMD's APIC does not mask LVTPC. An NMI may come after its overflow has been dealt with. */
static counters_t amd_handle_overflow(counters_t ours)
{
    counters_t overflowed = 0;
    if (has_globals) {
        overflowed = rdmsr(PERF_GLOBAL_STATUS) & ours;
        wrmsr(PERF_GLOBAL_STATUS_CLR, overflowed);
    } else {
        FOR_EACH_COUNTER(n, ours)
            overflowed |= (counters_t)(amd_read(n) >= 0) << n;
    }
    return overflowed;
}

const struct backend amd_backend = {
    .name = "amd",
    .identify = amd_identify,
    .free_counters = amd_free_counters,
    .max_period = (1ll << (WIDTH - 1)) - 1,
    .configure = amd_configure,
    .release = amd_release,
    .start = amd_start,
    .stop = amd_stop,
    .read = amd_read,
    .write = amd_write,
    .handle_overflow = amd_handle_overflow,
};
