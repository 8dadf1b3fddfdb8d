/* Calls whose numbers are known, on two vCPUs. The guest then ends as -DENDING says. */

#include "runtime.h"

enum { SYSTEM_OFF = 0x84000008, SYSTEM_RESET };

static volatile int is_done;

__attribute__((noipa)) unsigned fib(unsigned n)
{
    return n < 2 ? n : fib(n - 1) + fib(n - 2);
}

__attribute__((noipa)) void probed(void)
{
    __asm__ volatile("nop");
}

static void second(void)
{
    for (int i = 0; i < 70; i++)
        probed();
    is_done = 1;
}

int with_status(void)
{
    return 42;
}

int powering_off(void)
{
    return call_psci(SYSTEM_OFF, 0, 0, 0);
}

__attribute__((noipa)) int halting(void)
{
    __asm__ volatile("1: wfi; b 1b");
    return 0;
}

int without_vectors(void)
{
    __asm__ volatile("msr vbar_el1, xzr; isb; udf #0");
    return 0;
}

int main(void)
{
    start_second_cpu(second);
    for (int i = 0; i < 30; i++)
        probed();
    while (!is_done)
        __asm__ volatile("wfe");
    print_u64(fib(10));
    return ENDING();
}
