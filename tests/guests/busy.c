/*
 * Spins in hot() on two vCPUs until it is stopped, having left a line unfinished. With -DFINISH it
 * finishes that line after a second, and ends a second later with status 7.
 */
#include "runtime.h"

static uint64_t end;

__attribute__((noipa)) void hot(void)
{
    while (rdtsc() < end) {
    }
}

int main(void)
{
    print("\033[2Jhalf a line");
#ifdef FINISH
    end = rdtsc() + 1000ull * tsc_khz();
    hot();
    print(" and the rest\n");
    end = rdtsc() + 1000ull * tsc_khz();
    hot();
#else
    end = UINT64_MAX;
    apic_enable(X2APIC);
    start_second_cpu(hot);
    hot();
#endif
    return 7;
}
