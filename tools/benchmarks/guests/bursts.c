/* Works for 2 ms in every 40, at the end of one of eight chains of calls, and halts in between. */
#include "runtime.h"

enum { TIMER = 32, WORK_MS = 2, REST_NS = 38000000, CHAINS = 8 };

static void on_tick(struct frame *frame)
{
    (void)frame;
    apic_eoi();
}

__attribute__((noipa)) void work(unsigned depth, uint64_t end)
{
    if (depth > 0)
        work(depth - 1, end);
    while (rdtsc() < end) {
    }
}

int main(void)
{
    uint64_t millisecond = tsc_khz();
    set_handler(TIMER, on_tick);
    apic_enable(X2APIC);
    for (unsigned burst = 0;; burst++) {
        work(14 + burst % CHAINS, rdtsc() + WORK_MS * millisecond);
        apic_timer_once(TIMER, REST_NS);
        wait_for_interrupt();
    }
}
