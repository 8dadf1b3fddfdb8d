/*
 * Each of ROUNDS rounds runs 6 * UNIT instructions in heavy() and 2 * UNIT in light(). A quarter as
 * many rounds follow at EL0.
 */
#include "runtime.h"

#ifndef UNIT
#define UNIT 50000
#endif

/* Two instructions, `count` times. */
#define SPIN(count)                                                             \
    uintptr_t left = (count);                                                   \
    __asm__ volatile("1: subs %0, %0, #1; bne 1b" : "+r"(left) : : "cc")

__attribute__((noipa)) void heavy(void)
{
    SPIN(3 * UNIT);
}

__attribute__((noipa)) void light(void)
{
    SPIN(UNIT);
}

__attribute__((noipa)) void one_round(void)
{
    heavy();
    light();
}

int main(void)
{
    for (int round = 0; round < ROUNDS; round++)
        one_round();
    enter_el0();
    for (int round = 0; round < ROUNDS / 4; round++)
        one_round();
    leave_el0();
    return 0;
}
