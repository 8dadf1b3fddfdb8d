/* Reads a port that has no device 1000 times from poll_port(), and works in two marked phases. */
#include "runtime.h"

__attribute__((noipa)) void poll_port(void)
{
    for (int i = 0; i < 1000; i++)
        inb(0x300);
}

static inline __attribute__((always_inline)) void spin_ms(uint64_t ms)
{
    for (uint64_t end = rdtsc() + ms * tsc_khz(); rdtsc() < end;) {
    }
}

__attribute__((noipa)) void set_up(void)
{
    spin_ms(1000);
}

__attribute__((noipa)) void work(void)
{
    spin_ms(1000);
}

__attribute__((noipa)) void tear_down(void)
{
    spin_ms(1000);
}

int main(void)
{
    poll_port();
#ifdef PHASES
    set_up();
    print("begin\n");
    work();
    print("end\n");
    tear_down();
#endif
    return 0;
}
