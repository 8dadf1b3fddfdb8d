/*
 * Uses an Intel PMU in a known order, and exits with -DSTATUS. -DROUNDS more writes follow the
 * overflow. With -DMISTAKE it then sets a reserved bit, twice.
 */
#include "runtime.h"

enum { PMC0 = 0xc1, PERFEVTSEL0 = 0x186, GLOBAL_STATUS = 0x38e, GLOBAL_CTRL, GLOBAL_STATUS_RESET };
enum { CYCLES = 0x3c, OS = 1 << 17, INT = 1 << 20, EN = 1 << 22 };
enum { GENERAL_PROTECTION = 13, OVERFLOW = 0x50 };

static volatile int overflows;

__attribute__((noipa)) void write_register(uint32_t msr, uint64_t value)
{
    wrmsr(msr, value);
}

__attribute__((noipa)) void on_overflow(struct frame *frame)
{
    (void)frame;
    wrmsr(PERFEVTSEL0, 0);
    wrmsr(GLOBAL_STATUS_RESET, rdmsr(GLOBAL_STATUS));
    apic_write(APIC_LVT_PERF, OVERFLOW);
    apic_eoi();
    overflows++;
}

__attribute__((noipa)) void skip_wrmsr(struct frame *frame)
{
    frame->rip += 2;
}

__attribute__((noipa)) void set_reserved_bit(void)
{
    write_register(PERFEVTSEL0, 1ull << 60);
    write_register(PERFEVTSEL0, 1ull << 60);
    overflows = 0;
}

int main(void)
{
    set_handler(OVERFLOW, on_overflow);
    set_handler(GENERAL_PROTECTION, skip_wrmsr);
    apic_enable(X2APIC);
    apic_write(APIC_LVT_PERF, OVERFLOW);
    write_register(PERFEVTSEL0, 0);
    write_register(GLOBAL_STATUS_RESET, 1);
    write_register(GLOBAL_CTRL, 1);
    write_register(PMC0, (uint32_t)-100000);
    write_register(PERFEVTSEL0, CYCLES | OS | INT | EN);
    enable_interrupts();
    while (!overflows) {
    }
    for (int round = 0; round < ROUNDS; round++)
        write_register(PMC0, round);
    if (MISTAKE)
        set_reserved_bit();
    return STATUS;
}
