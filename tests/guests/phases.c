/* Does the same work in first() and in second(), by turns, and prints how much after each. */
#include "runtime.h"

static inline __attribute__((always_inline)) uint64_t work(uint64_t milliseconds)
{
    uint64_t rounds = 0;
    for (uint64_t end = read_clock() + milliseconds * clock_khz(); read_clock() < end; rounds++) {
        /* Each step waits for the last, so a busy sibling of the host's core hardly slows them. */
        uint64_t left = 50, product = 3;
        __asm__ volatile("1: .rept 8; imul %1, %1; .endr; dec %0; jnz 1b" : "+r"(left), "+r"(product));
    }
    return rounds;
}

__attribute__((noipa, aligned(4096))) uint64_t first(void)
{
    return work(600);
}

__attribute__((noipa, aligned(4096))) uint64_t second(void)
{
    return work(1500);
}

int main(void)
{
    for (int turn = 0; turn < 5; turn++) {
        print_u64(first());
        print("\n");
        print_u64(second());
        print("\n");
    }
    return 0;
}
