/* Does the same work in first() and in second(), in turns, and prints how much after each turn. */
#include "runtime.h"

static inline __attribute__((always_inline)) uint64_t work(uint64_t milliseconds)
{
    uint64_t rounds = 0;
    for (uint64_t end = read_clock() + milliseconds * clock_khz(); read_clock() < end; rounds++) {
        uint64_t left = 200;
        __asm__ volatile(".balign 64; 1: dec %0; jnz 1b" : "+r"(left));
    }
    return rounds;
}

__attribute__((noipa, aligned(4096))) uint64_t first(void)
{
    return work(1000);
}

__attribute__((noipa, aligned(4096))) uint64_t second(void)
{
    return work(2500);
}

int main(void)
{
    for (int turn = 0; turn < 2 * TURNS; turn++) {
        print_u64(turn % 2 ? second() : first());
        print("\n");
    }
    return 0;
}
