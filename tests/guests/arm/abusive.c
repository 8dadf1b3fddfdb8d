/* Abuses an arm64 machine's devices, its first disk (Virtio 1.2, 4.2.2) and its PMU at once. */
#include "../hostile/queue.h"

enum { CONSOLE = 0x09000000, RTC = 0x09010000, MAILBOX = 0x09050000, DISK = 0x0a000000 };

#define CYCLE_COUNTER (1u << 31)

/* KVM is told the register and size only of a single store with no write-back. */
static void store(uintptr_t address, uint32_t value)
{
    __asm__ volatile("dsb sy; str %w0, [%1]" : : "r"(value), "r"(address) : "memory");
}

static void start(uint16_t size)
{
    const uint32_t steps[][2] = {
        {0x70, 0},
        {0x24, 1},
        {0x20, 1},
        {0x38, size},
        {0x80, (uintptr_t)table},
        {0x90, (uintptr_t)&available},
        {0xa0, (uintptr_t)used},
        {0x44, 1},
        {0x70, 15},
    };
    for (unsigned i = 0; i < LENGTH(steps); i++)
        store(DISK + steps[i][0], steps[i][1]);
}

static void notify(void)
{
    store(DISK + 0x50, 0);
}

static void abuse_registers(void)
{
    static const uint32_t bases[] = {CONSOLE, RTC, RTC + 0xfe0, MAILBOX, DISK, DISK + 0x10000};
    store(DISK + 0x70, 0);
    for (unsigned i = 0; i < 64; i++) {
        /* An access to a device must be aligned. */
        unsigned log_size = draw() % 4, offset = draw() % (i % 2 ? 0x20 : 0x120);
        poke(ANY_OF(bases) + (offset >> log_size << log_size), log_size, odd_number());
    }
    /* Out of loopback and away from the divisor, for the mark. */
    poke(CONSOLE + 3, 0, 3);
    poke(CONSOLE + 4, 0, 0);
}

static volatile unsigned overflows;

static void on_overflow(struct frame *frame)
{
    (void)frame;
    overflows++;
    write_register("pmovsclr_el0", CYCLE_COUNTER);
    write_register("pmccntr_el0", UINT64_MAX);
}

static void skip(struct frame *frame)
{
    frame->pc += 4;
}

/* The next interrupt is due before the last returns, so nothing else ever runs on this vCPU. */
static void overflow_for_ever(void)
{
    for (unsigned i = 0; i < 64; i++) {
        write_register("pmselr_el0", odd_number());
        write_register("pmxevtyper_el0", odd_number());
        write_register("pmxevcntr_el0", odd_number());
        write_register("pmswinc_el0", odd_number());
    }
    write_register("pmccfiltr_el0", 0);
    write_register("pmccntr_el0", UINT64_MAX);
    write_register("pmintenset_el1", CYCLE_COUNTER);
    write_register("pmcntenset_el0", CYCLE_COUNTER);
    write_register("pmcr_el0", 1);
    enable_interrupts();
    for (;;) {
    }
}

/* It ends the run itself: the emulated host is too slow for any one timeout to be sure. */
int main(void)
{
    set_handler(UNDEFINED_INSTRUCTION, skip);
    set_handler(PMU_INTERRUPT, on_overflow);
    start_second_cpu(overflow_for_ever);
    while (overflows < 100) {
    }
    for (unsigned i = 0; i < 8; i++)
        malformed_requests();
    looping_requests();
    return 42;
}
