/* Tries out whatever PMU it is given, at either width, and prints what it finds. */

#include "runtime.h"

#define PMCR SYSTEM_REGISTER(pmcr_el0, 0, c9, c12, 0)
#define PMCNTENSET SYSTEM_REGISTER(pmcntenset_el0, 0, c9, c12, 1)
#define PMCNTENCLR SYSTEM_REGISTER(pmcntenclr_el0, 0, c9, c12, 2)
#define PMOVSCLR SYSTEM_REGISTER(pmovsclr_el0, 0, c9, c12, 3)
#define PMSELR SYSTEM_REGISTER(pmselr_el0, 0, c9, c12, 5)
#define PMCCNTR SYSTEM_REGISTER(pmccntr_el0, 0, c9, c13, 0)
#define PMXEVTYPER SYSTEM_REGISTER(pmxevtyper_el0, 0, c9, c13, 1)
#define PMXEVCNTR SYSTEM_REGISTER(pmxevcntr_el0, 0, c9, c13, 2)
#define PMUSERENR SYSTEM_REGISTER(pmuserenr_el0, 0, c9, c14, 0)
#define PMINTENSET SYSTEM_REGISTER(pmintenset_el1, 0, c9, c14, 1)
#define PMINTENCLR SYSTEM_REGISTER(pmintenclr_el1, 0, c9, c14, 2)

#define CYCLE_COUNTER (1u << 31)

enum { ENABLE = 1, CYCLE_FILTER = 31, INST_RETIRED = 0x08, OVERFLOWS = 5, TURNS = 100 };

#ifndef PERIOD
#define PERIOD 1000000
#endif

static volatile unsigned undefined, breakpoints, overflows, second_has_ended;

static void show(const char *name, uint64_t value)
{
    print(name);
    print(": ");
    print_u64(value);
    print("\n");
}

static void skip(struct frame *frame)
{
    frame->pc += 4;
#ifndef __aarch64__
    /* QEMU loses the SPSR of an injected exception: see docs/reference/pmu.md. */
    enum { SUPERVISOR_WITH_INTERRUPTS_MASKED = 0x93 };
    frame->status = SUPERVISOR_WITH_INTERRUPTS_MASKED;
#endif
}

static void on_undefined(struct frame *frame)
{
    undefined++;
    skip(frame);
}

static void on_breakpoint(struct frame *frame)
{
    breakpoints++;
    skip(frame);
}

static void on_overflow(struct frame *frame)
{
    (void)frame;
    write_register(PMCCNTR, (uint32_t)-PERIOD);
    write_register(PMOVSCLR, CYCLE_COUNTER);
    if (++overflows == OVERFLOWS)
        write_register(PMCNTENCLR, CYCLE_COUNTER);
}

static unsigned version(void)
{
#ifdef __aarch64__
    return read_register("id_aa64dfr0_el1") >> 8 & 0xf;
#else
    return read_register("p15, 0, %0, c0, c1, 2") >> 24 & 0xf;
#endif
}

static void try_cycle_counter(void)
{
    write_register(PMCNTENCLR, UINT32_MAX);
    write_register(PMINTENCLR, UINT32_MAX);
    write_register(PMOVSCLR, UINT32_MAX);
    write_register(PMSELR, CYCLE_FILTER);
    isb();
    write_register(PMXEVTYPER, 0);
    write_register(PMCR, ENABLE);
    write_register(PMCCNTR, (uint32_t)-PERIOD);
    write_register(PMINTENSET, CYCLE_COUNTER);
    write_register(PMCNTENSET, CYCLE_COUNTER);
    overflows = 0;
    enable_interrupts();
    while (overflows < OVERFLOWS) {
    }
    disable_interrupts();
    print(this_cpu() ? "second " : "first ");
    show("overflows", overflows);
}

/* Between the two writes lie 2 * TURNS instructions. */
static void try_event_counter(void)
{
    uintptr_t turns = TURNS;
    write_register(PMSELR, 0);
    isb();
    undefined = 0;
    write_register(PMXEVCNTR, 0);
    if (undefined) {
        print("counter 0 is undefined\n");
        return;
    }
    write_register(PMXEVTYPER, INST_RETIRED);
    __asm__ volatile(WRITE_INSTRUCTION(PMCNTENSET) "\n"
                     "1: subs %1, %1, #1; bne 1b\n" WRITE_INSTRUCTION(PMCNTENCLR)
                     : "+r"((uintptr_t){1}), "+r"(turns)
                     :
                     : "cc");
    show("instructions", read_register(PMXEVCNTR));
}

#ifdef __aarch64__

static void try_the_rest(void)
{
    __asm__ volatile("brk #0x800");
    for (unsigned enable = 0; enable <= 1; enable++) {
        write_register(PMUSERENR, enable);
        undefined = 0;
        enter_el0();
        read_register(PMCCNTR);
        __asm__ volatile("brk #1");
        leave_el0();
        show(enable ? "faults with PMUSERENR.EN" : "faults without PMUSERENR.EN", undefined);
    }
}

#else

/* Only the second read happens. It goes to a banked register. */
static void try_the_rest(void)
{
    uintptr_t sum;
    __asm__ volatile("bkpt #0; bkpt #1; bkpt #0x800");
    write_register(PMSELR, CYCLE_FILTER);
    __asm__ volatile("mov %0, #100; cmp %0, #100\n"
                     "mrcne p15, 0, %0, c9, c12, 5\n"
                     "mrceq p15, 0, lr, c9, c12, 5\n"
                     "add %0, %0, lr"
                     : "=r"(sum)
                     :
                     : "lr", "cc");
    show("conditional reads", sum);
}

#endif

static unsigned counters(void)
{
    return read_register(PMCR) >> 11 & 0x1f;
}

static void on_second_cpu(void)
{
    show("second counters", counters());
    try_cycle_counter();
    second_has_ended = 1;
}

int main(void)
{
    set_handler(UNDEFINED_INSTRUCTION, on_undefined);
    set_handler(BREAKPOINT, on_breakpoint);
    set_handler(PMU_INTERRUPT, on_overflow);
    show("version", version());
    if (!version())
        return 0;
    show("first counters", counters());
    try_cycle_counter();
    try_event_counter();
    try_the_rest();
    show("breakpoints", breakpoints);
    start_second_cpu(on_second_cpu);
    while (!second_has_ended)
        __asm__ volatile("yield");
    return 0;
}
