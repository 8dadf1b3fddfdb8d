/* Spins in first() and then in second(), each for so many milliseconds, and says when. */
#include "runtime.h"

static inline __attribute__((always_inline)) void spin(uint64_t milliseconds)
{
    uint64_t end = read_clock() + milliseconds * clock_khz();
    while (read_clock() < end) {
    }
}

__attribute__((noipa)) void first(void)
{
    spin(FIRST_MS);
}

__attribute__((noipa)) void second(void)
{
    spin(SECOND_MS);
}

int main(void)
{
    print("1\n");
    first();
    print("2\n");
    second();
    print("3\n");
    /* The test reads this process's CPU time, and then ends it. */
    for (;;) {
    }
}
