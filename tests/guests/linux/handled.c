/* Spins in a signal's handler, and then asks the vDSO for the time. */
#include <signal.h>
#include <time.h>

__attribute__((noipa)) void in_handler(void)
{
    for (long i = 0; i < 10000000; i++)
        __asm__ volatile("nop");
}

__attribute__((noipa)) void handler(int number)
{
    in_handler();
    __asm__ volatile("" : : "r"(number));
}

__attribute__((noipa)) void watch_clock(void)
{
    struct timespec now;
    for (int i = 0; i < 1000000; i++)
        clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
}

int main(void)
{
    signal(SIGUSR1, handler);
    raise(SIGUSR1);
    watch_clock();
    return 0;
}
