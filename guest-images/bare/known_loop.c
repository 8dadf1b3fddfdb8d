/* A guest for `doctor --self-test`: known_loop() runs 2 * TURNS + 3 instructions. */

#include <runtime.h>

void known_loop(uint64_t turns);

__asm__(".text\n"
        ".globl known_loop\n"
        ".type known_loop, %function\n"
        "known_loop:\n"
        "    nop\n"
        "    nop\n"
        "1:\n"
#ifdef __x86_64__
        "    dec %rdi\n"
        "    jnz 1b\n"
#else
        "    subs x0, x0, #1\n"
        "    bne 1b\n"
#endif
        "    ret\n"
        ".size known_loop, . - known_loop\n");

int main(void)
{
    known_loop(TURNS);
    return 0;
}
