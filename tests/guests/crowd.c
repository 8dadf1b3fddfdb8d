/* Spins on -DCPUS vCPUs for -DRUN_MS. All but the first stay in real mode, where they need no stack. */
#include "runtime.h"

int main(void)
{
    enum { INIT = 0x4500, STARTUP = 0x4600, FREE_LOW_PAGE = 0x90, JUMP_TO_SELF = 0xfeeb };
    *(volatile uint16_t *)(FREE_LOW_PAGE << 12) = JUMP_TO_SELF;
    apic_enable(X2APIC);
    for (int cpu = 1; cpu < CPUS; cpu++) {
        apic_send(cpu, INIT);
        apic_send(cpu, STARTUP | FREE_LOW_PAGE);
    }
    const uint64_t end = rdtsc() + (uint64_t)RUN_MS * tsc_khz();
    while (rdtsc() < end) {
    }
    return 0;
}
