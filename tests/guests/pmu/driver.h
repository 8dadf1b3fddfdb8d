/*
 * A small PMU driver for either vendor, shared by the guests that check a PMU from inside.
 *
 * A guest is driver.c and one file of steps, built with -DSTEPS=first,second,... It runs those in
 * order, and the first CHECK that fails prints its line and ends the run with status 1.
 *
 * Registers are those of the Intel SDM, volume 3, "Architectural Performance Monitoring", and the
 * AMD APM, volume 2, "Performance Monitoring Counters".
 */
#pragma once

#include <stdbool.h>

#include "runtime.h"

enum msr {
    IA32_PMC0 = 0xc1,
    IA32_PERFEVTSEL0 = 0x186,
    IA32_FIXED_CTR0 = 0x309,
    IA32_PERF_CAPABILITIES = 0x345,
    IA32_FIXED_CTR_CTRL = 0x38d,
    IA32_PERF_GLOBAL_STATUS = 0x38e,
    IA32_PERF_GLOBAL_CTRL = 0x38f,
    IA32_PERF_GLOBAL_STATUS_RESET = 0x390,
    IA32_PERF_GLOBAL_INUSE = 0x392,
    IA32_A_PMC0 = 0x4c1,
    AMD_GLOBAL_STATUS = 0xc0000300,
    AMD_GLOBAL_CTL = 0xc0000301,
    AMD_GLOBAL_STATUS_CLR = 0xc0000302,
    AMD_LEGACY_CTL0 = 0xc0010000,
    AMD_LEGACY_CTR0 = 0xc0010004,
    AMD_CTL0 = 0xc0010200,
    AMD_CTR0 = 0xc0010201,
};

/* An event select register. Its low 16 bits are the unit mask and the event. */
enum { USR = 1 << 16, OS = 1 << 17, INT = 1 << 20, EN = 1 << 22 };
enum { INTEL_CYCLES = 0x3c, AMD_CYCLES = 0x76, INSTRUCTIONS = 0xc0 };

enum { LVT_NMI = 4 << 8, LVT_MASKED = 1 << 16 };
enum vector { NMI = 2, GENERAL_PROTECTION = 13, TIMER = 0x30, IPI = 0x40, OVERFLOW = 0x50 };

/* What CPUID says. AMD's version is 2 with PerfMonV2, else 1, which has no global registers. */
extern struct pmu {
    bool intel, amd_extended;
    unsigned version, counters, width;
    /* A bit for each fixed counter. */
    unsigned fixed;
    uint64_t mask;
    uint32_t cycles;
} pmu;

enum { MAX_FIXED = 5, RDPMC_FIXED = 1 << 30 };

#define FOR_EACH_FIXED_COUNTER(i) \
    for (unsigned i = 0; i < MAX_FIXED; i++) \
        if (pmu.fixed >> i & 1)

uint32_t counter_msr(unsigned index);
uint32_t select_msr(unsigned index);

/* Counter 0. `select` is an event with its USR, OS and INT bits. */

void start_counter(uint32_t select);
void stop_counter(void);
uint64_t read_counter(void);
void write_counter(uint64_t value);

/* What counter 0 counts, from zero, during a spin. */
uint64_t count_while_spinning(uint32_t select, uint64_t ticks);

/* Starts counter 0 so that it overflows, with an interrupt, in `period` cycles. */
void overflow_in(uint64_t period);

/* Whether a counter that was given a negative value has passed zero. */
static inline bool has_wrapped(uint64_t count)
{
    return count <= pmu.mask / 2;
}

/* Overflow interrupts. The steps xapic, x2apic, nmi and fixed_vector choose how they come. */

/* Sets the handler, and unmasks this vCPU's LVTPC. */
void on_overflow(void (*handler)(struct frame *));
void unmask_lvtpc(void);
void clear_status(void);

/* What every handler must do: counts the interrupt, clears the status and signals its end. */
void acknowledge_overflow(void);

/* A handler that has the next overflow come a millisecond later. */
void keep_sampling(struct frame *frame);

/* For each vCPU. */
extern volatile uint64_t overflows[2];

/* Faults. One is expected only inside FAULTS(), of an instruction two bytes long. */

struct fault {
    bool expected, seen;
    uint64_t error_code, rax, rip;
};

/* For each vCPU. Ring 3 may use it too. */
extern volatile struct fault faults[2];

#define FAULTS(action) \
    ({ \
        volatile struct fault *fault_ = &faults[this_cpu()]; \
        fault_->seen = false; \
        fault_->expected = true; \
        (void)(action); \
        fault_->expected = false; \
        fault_->seen; \
    })

/* Time, in TSC ticks */

extern uint64_t millisecond;

static inline __attribute__((always_inline)) void spin(uint64_t ticks)
{
    for (uint64_t start = rdtsc(); rdtsc() - start < ticks;) {
    }
}

/* Checks. `value` is printed with a failure. */

_Noreturn void fail(const char *function, unsigned line, const char *condition, uint64_t value);

#define CHECK(condition, value) \
    ((condition) ? (void)0 : fail(__func__, __LINE__, #condition, value))

#define CHECK_EQUAL(actual, expected) \
    do { \
        uint64_t actual_ = (actual); \
        if (actual_ != (uint64_t)(expected)) \
            fail(__func__, __LINE__, #actual " == " #expected, actual_); \
    } while (0)

/* Spins until `condition` holds. The limit is only there to name what never happened. */
#define AWAIT(condition) \
    for (uint64_t start_ = rdtsc(); !(condition);) \
        if (rdtsc() - start_ > 20000 * millisecond) \
            fail(__func__, __LINE__, "at last " #condition, 0)

static inline uint64_t rdpmc(uint32_t index)
{
    uint32_t low, high;
    __asm__ volatile("rdpmc" : "=a"(low), "=d"(high) : "c"(index) : "memory");
    return (uint64_t)high << 32 | low;
}

/* Raises #GP, with the selector as its error code, by loading one that is past the GDT's end. */
enum { BAD_SELECTOR = 0x1230 };

static inline void load_bad_selector(void)
{
    __asm__ volatile("mov %0, %%ds" : : "a"(BAD_SELECTOR) : "memory");
}
