/*
 * Arm's PMU: PMUv3 when built for arm64, and PMUv2 or later when built for 32-bit Arm (Arm ARM,
 * "The Performance Monitors Extension"). The two have the same registers under other encodings.
 *
 * There are PMCR.N event counters, which may be none, and always the cycle counter. It is counter
 * 31 here, as it is in the registers with a bit for each. The interrupt is a level, which stands
 * until every flag behind it is cleared.
 *
 * From the top of the repository (for 32 bits: arm-linux-gnueabihf-gcc, flags32 and entry32.S):
 *
 *     B=guest-images/bare/arm D=guest-images/drivers
 *     aarch64-linux-gnu-gcc @$B/flags64 -I $B -T $B/link.ld $B/entry64.S $B/runtime.c \
 *         $D/main.c $D/core.c $D/arm/arm.c -o driver
 *     tprof-vmm run --kernel driver --pmu armv8,clock=exact --pmu-check=deny
 */

#include <stddef.h>

#include "../backend.h"
#include "runtime.h"

#define PMCR SYSTEM_REGISTER(pmcr_el0, 0, c9, c12, 0)
#define PMCNTENSET SYSTEM_REGISTER(pmcntenset_el0, 0, c9, c12, 1)
#define PMCNTENCLR SYSTEM_REGISTER(pmcntenclr_el0, 0, c9, c12, 2)
#define PMOVSCLR SYSTEM_REGISTER(pmovsclr_el0, 0, c9, c12, 3)
#define PMSELR SYSTEM_REGISTER(pmselr_el0, 0, c9, c12, 5)
#define PMCEID0 SYSTEM_REGISTER(pmceid0_el0, 0, c9, c12, 6)
#define PMCEID1 SYSTEM_REGISTER(pmceid1_el0, 0, c9, c12, 7)
#define PMCCNTR SYSTEM_REGISTER(pmccntr_el0, 0, c9, c13, 0)
#define PMXEVTYPER SYSTEM_REGISTER(pmxevtyper_el0, 0, c9, c13, 1)
#define PMXEVCNTR SYSTEM_REGISTER(pmxevcntr_el0, 0, c9, c13, 2)
#define PMINTENSET SYSTEM_REGISTER(pmintenset_el1, 0, c9, c14, 1)
#define PMINTENCLR SYSTEM_REGISTER(pmintenclr_el1, 0, c9, c14, 2)
#define ID_DFR0 SYSTEM_REGISTER(id_aa64dfr0_el1, 0, c0, c1, 2)

enum { PMCR_E = 1 << 0, PMCR_D = 1 << 3, PMCR_LC = 1 << 6, PMCR_N_SHIFT = 11 };
enum { CYCLE_COUNTER = 31, WIDTH = 32 };
enum { INST_RETIRED = 0x08, PC_WRITE_RETIRED = 0x0c, CPU_CYCLES = 0x11, BR_RETIRED = 0x21 };

/* The cycle counter is as wide as a register. A CPU without AArch32 has no 32-bit mode for it. */
#ifdef __aarch64__
#define NAME "armv8"
enum { VERSION_SHIFT = 8, FIRST_VERSION = 1, CYCLE_MODE = PMCR_LC, BRANCH_EVENT = BR_RETIRED };
#else
#define NAME "armv7"
enum { VERSION_SHIFT = 24, FIRST_VERSION = 2, CYCLE_MODE = 0, BRANCH_EVENT = PC_WRITE_RETIRED };
#endif

static const uint8_t codes[EVENTS] = {
    [CYCLES] = CPU_CYCLES, [INSTRUCTIONS] = INST_RETIRED, [BRANCHES] = BRANCH_EVENT};

static counters_t present;
static volatile bool faulted;

static void skip_instruction(struct frame *frame)
{
#ifndef __aarch64__
    /* QEMU 7.2 loses the saved status of an exception that KVM injects into 32-bit code. */
    enum { SUPERVISOR_WITH_IRQS_MASKED = 0x93 };
    frame->status = SUPERVISOR_WITH_IRQS_MASKED;
#endif
    frame->pc += 4;
    faulted = true;
}

static const char *arm_identify(void)
{
    enum { NOT_ARCHITECTED = 0xf };
    unsigned version = read_register(ID_DFR0) >> VERSION_SHIFT & 0xf;
    if (version < FIRST_VERSION || version == NOT_ARCHITECTED)
        return "the ID register shows no PMU";

    /* A hypervisor may pass on the ID of a PMU that it lacks. */
    set_handler(UNDEFINED_INSTRUCTION, skip_instruction);
    unsigned count = read_register(PMCR) >> PMCR_N_SHIFT & 0x1f;
    set_handler(UNDEFINED_INSTRUCTION, NULL);
    present = first_counters(count) | 1u << CYCLE_COUNTER;
    return faulted ? "its registers fault" : NULL;
}

/* While PMCR.E is clear nobody is counting, and the enable bits are whatever reset left. */
static counters_t arm_free_counters(void)
{
    return read_register(PMCR) & PMCR_E ? present & ~read_register(PMCNTENSET) : present;
}

/* PMCR.E then stays set, since others may come to depend on it. */
static void turn_on(void)
{
    if (read_register(PMCR) & PMCR_E)
        return;
    write_register(PMCNTENCLR, present);
    write_register(PMINTENCLR, present);
    write_register(PMCR, PMCR_E);
}

static void select_counter(unsigned n)
{
    write_register(PMSELR, n);
    isb();
}

static bool is_listed(unsigned code)
{
    return (code < 32 ? read_register(PMCEID0) : read_register(PMCEID1)) >> code % 32 & 1;
}

static bool arm_configure(unsigned n, enum event event)
{
    bool is_cycle_counter = n == CYCLE_COUNTER;
    if (is_cycle_counter ? event != CYCLES : !is_listed(codes[event]))
        return false;
    turn_on();
    if (is_cycle_counter)
        write_register(PMCR, (read_register(PMCR) & ~(PMCR_D | PMCR_LC)) | CYCLE_MODE);
    /* With its filter bits clear, a counter counts at EL0 and EL1. */
    select_counter(n);
    write_register(PMXEVTYPER, is_cycle_counter ? 0 : codes[event]);
    write_register(PMOVSCLR, 1u << n);
    write_register(PMINTENSET, 1u << n);
    return true;
}

static void arm_release(unsigned n)
{
    write_register(PMINTENCLR, 1u << n);
    write_register(PMOVSCLR, 1u << n);
}

static void arm_start(counters_t set)
{
    write_register(PMCNTENSET, set);
    isb();
}

static void arm_stop(counters_t set)
{
    write_register(PMCNTENCLR, set);
    isb();
}

/* PMXEVCNTR cannot reach the cycle counter, though PMXEVTYPER reaches its filter. */
static int64_t arm_read(unsigned n)
{
    if (n == CYCLE_COUNTER)
        return sign_extend(read_register(PMCCNTR), WIDTH);
    select_counter(n);
    return sign_extend(read_register(PMXEVCNTR), WIDTH);
}

static void arm_write(unsigned n, int64_t value)
{
    if (n == CYCLE_COUNTER) {
        write_register(PMCCNTR, value);
    } else {
        select_counter(n);
        write_register(PMXEVCNTR, value);
    }
}

/* Someone else's flag is cleared too if it interrupts, or the line would never fall. */
static counters_t arm_handle_overflow(counters_t ours)
{
    counters_t flags = read_register(PMOVSCLR) & read_register(PMINTENSET);
    write_register(PMOVSCLR, flags);
    return flags & ours;
}

static const struct backend arm_backend = {
    .name = NAME,
    .identify = arm_identify,
    .free_counters = arm_free_counters,
    .max_period = INT32_MAX,
    .configure = arm_configure,
    .release = arm_release,
    .start = arm_start,
    .stop = arm_stop,
    .read = arm_read,
    .write = arm_write,
    .handle_overflow = arm_handle_overflow,
};

const struct backend *find_backend(void)
{
    return &arm_backend;
}

static void (*overflow_handler)(void);

/* A profiler would record frame->pc. That code may have just selected a counter. */
static void on_interrupt(__attribute__((unused)) struct frame *frame)
{
    unsigned selected = read_register(PMSELR);
    overflow_handler();
    select_counter(selected);
}

void route_overflows(void (*handler)(void))
{
    overflow_handler = handler;
    set_handler(PMU_INTERRUPT, on_interrupt);
    enable_interrupts();
}

void spin(uint64_t turns)
{
    uintptr_t left = turns;
    __asm__ volatile("1: subs %0, %0, #1; bcs 1b" : "+r"(left) : : "cc");
}
