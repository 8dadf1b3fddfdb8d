/*
 * Work whose shares are set by the clock. Every PERIOD_US it spends 30% in first_part() and 70%
 * in second_part(), for SECONDS in all. With -DIDLE it halts through nine periods in ten.
 */
#include "runtime.h"

enum { TIMER = 32 };

static volatile uint64_t ticks;

static inline __attribute__((always_inline)) void spin_until(uint64_t tsc)
{
    while (rdtsc() < tsc) {
    }
}

__attribute__((noipa)) void first_part(uint64_t end)
{
    spin_until(end);
}

__attribute__((noipa)) void second_part(uint64_t end)
{
    spin_until(end);
}

static void on_tick(struct frame *frame)
{
    (void)frame;
    ticks++;
    apic_eoi();
}

int main(void)
{
    uint64_t period = (uint64_t)tsc_khz() * PERIOD_US / 1000;
    set_handler(TIMER, on_tick);
    apic_enable(X2APIC);
    uint64_t end = rdtsc() + (uint64_t)tsc_khz() * 1000 * SECONDS;
    for (uint64_t start = rdtsc(); start < end; start += period) {
        first_part(start + period * 3 / 10);
        second_part(start + period);
#ifdef IDLE
        apic_timer_start(TIMER, 9 * PERIOD_US * 1000);
        wait_for_interrupt();
        apic_timer_stop();
        start = rdtsc() - period;
#endif
    }
    return 0;
}
