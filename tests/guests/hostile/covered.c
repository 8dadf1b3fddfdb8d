/* The second vCPU spends nearly all its time on the second byte of a function. */
#include "runtime.h"

/* It gives what is left of the count, which is 0 unless the REP was skipped. */
uint64_t dawdle(uint64_t, const void *from, uint64_t, uint64_t count);
__asm__(".text; .globl dawdle; .type dawdle, @function\n"
        "dawdle: push %rbx; rep lodsb; pop %rbx; mov %rcx, %rax; ret\n"
        ".size dawdle, . - dawdle");

static volatile unsigned calls;

static void second(void)
{
    static char bytes[20000];
    for (;; calls++)
        if (dawdle(0, bytes, 0, sizeof bytes))
            exit_guest(1);
}

static void await_calls(unsigned count)
{
    for (unsigned before = calls; calls - before < count;) {
    }
}

__attribute__((noipa)) void begin(void)
{
    __asm__ volatile("nopl 0(%rax)");
}

int main(void)
{
    apic_enable(XAPIC);
    start_second_cpu(second);
    await_calls(1);
    for (volatile unsigned i = 0; i < 100; i++) {
    }
    begin();
    await_calls(3);
    return 0;
}
