/* Makes a number of calls, and runs a number of instructions, that arithmetic can tell. */
#include "runtime.h"

#define SPINS 2000

/* Entered 2 F(n + 1) - 1 times. */
__attribute__((noipa)) static unsigned fib(unsigned n)
{
    return n < 2 ? n : fib(n - 1) + fib(n - 2);
}

static int is_odd(unsigned n);

__attribute__((noipa)) static int is_even(unsigned n)
{
    return n == 0 ? 1 : is_odd(n - 1);
}

__attribute__((noipa)) static int is_odd(unsigned n)
{
    return n == 0 ? 0 : is_even(n - 1);
}

/*
 * spin(n) is 2 n + 1 instructions, and has no frame. It ends at an odd address, so that its return
 * and the first instruction of spin_twice() share one of gprof's bins.
 */
void spin_twice(unsigned n);
__asm__(".text\n"
        ".balign 2\n"
        ".type spin, @function\n"
        "spin:\n"
        "    dec %edi\n"
        "    jnz spin\n"
        "    ret\n"
        ".size spin, . - spin\n"
        ".type spin_twice, @function\n"
        "spin_twice:\n"
        "    push %rdi\n"
        "    call spin\n"
        "    pop %rdi\n"
        "    call spin\n"
        "    ret\n"
        ".size spin_twice, . - spin_twice\n");

int main(void)
{
    spin_twice(SPINS);
    return fib(10) != 55 || !is_even(10);
}
