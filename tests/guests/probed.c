/*
 * Enters Leaf() 5 times before begin(), 300 times from left() and 100 from right() before end(),
 * and 7 times after it. Nothing calls unused().
 */
#include "runtime.h"

static volatile unsigned entries;

__attribute__((noipa)) void Leaf(void)
{
    entries++;
}

static inline __attribute__((always_inline)) void enter(unsigned times)
{
    while (times--)
        Leaf();
}

__attribute__((noipa)) void left(void)
{
    enter(300);
}

__attribute__((noipa)) void right(void)
{
    enter(100);
}

__attribute__((noipa)) void begin(void)
{
    for (uint64_t until = rdtsc() + 100ull * tsc_khz(); rdtsc() < until;) {
    }
}

__attribute__((noipa)) void end(void)
{
    enter(7);
}

__attribute__((noipa)) void unused(void)
{
    entries = 0;
}

int main(void)
{
    enter(5);
    begin();
    left();
    right();
    end();
    return entries != 412;
}
