/* Makes a number of calls, and runs a number of instructions, that arithmetic can tell. */
#include "runtime.h"

#ifndef SPINS
#define SPINS 2000
#endif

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

#ifdef DETOURS
/*
 * Each of the n rounds of detours(n) enters leaf() five times: by a tail call, by a conditional
 * one, by a call and by a jump through a retpoline, and by a call from a cold part. leaf() leaves
 * through a return thunk that makes a call, as Linux's does against SRSO.
 */
void detours(unsigned n);
#define FUNCTION(name, code) \
    ".type " name ", @function\n" name ":\n" code "\n.size " name ", . - " name "\n"
__asm__(".text\n"
        FUNCTION("leaf", "jmp srso_return_thunk")
        FUNCTION("srso_return_thunk", "call srso_safe_ret; ud2")
        FUNCTION("srso_safe_ret", "lea 8(%rsp), %rsp; ret")
        FUNCTION("__x86_indirect_thunk_rax", "call 1f; int3; 1: mov %rax, (%rsp); ret")
        FUNCTION("tail", "jmp leaf")
        FUNCTION("tail_if", "test %edi, %edi; jz tail; jnz leaf; ud2")
        FUNCTION("tail_indirect", "jmp __x86_indirect_thunk_rax")
        FUNCTION("detours",
                 "lea leaf(%rip), %rax\n"
                 "call tail\n"
                 "call tail_if\n"
                 "call tail_indirect\n"
                 "call __x86_indirect_thunk_rax\n"
                 "jmp detours.cold\n"
                 "2: ret")
        FUNCTION("detours.cold", "call leaf; dec %edi; jnz detours; jmp 2b"));
#endif

int main(void)
{
#ifdef DETOURS
    detours(DETOURS);
#endif
    spin_twice(SPINS);
    return fib(10) != 55 || !is_even(10);
}
