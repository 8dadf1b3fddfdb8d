/*
 * Checks the flags after instructions that an emulator finds hard: a SETcc that is the first to
 * touch its page, and CMPXCHG16B after the flags were loaded whole. The status is the number of
 * wrong results. What is expected follows from the Intel SDM, volume 2, and from the operands.
 */
#include "runtime.h"

enum { CF = 1, FIXED = 2, PF = 4, SF = 0x80, CPUID_CX16 = 1 << 13 };

static int checked, wrong;

/* A huge page that nothing has touched, so that KVM has had no cause to map it. */
static void *fresh_page(void)
{
    static uint64_t next = 64 << 20;
    return (void *)(next += 2 << 20);
}

static void check(const char *code, uint64_t flags, uint64_t expected)
{
    checked++;
    if (flags == expected)
        return;
    wrong++;
    print(code);
    print(" gives ");
    print_hex(flags);
    print("\n");
}

/* `code` finds 3 in RCX, 0x7700 in RDX, 0 in RAX, and a fresh page at RDI. */
#define CHECK(code, expected)                                                                      \
    do {                                                                                           \
        uint64_t flags;                                                                            \
        __asm__ volatile("mov $3, %%ecx; mov $0x7700, %%edx; xor %%eax, %%eax;" code               \
                         "; pushf; pop %0"                                                         \
                         : "=r"(flags)                                                             \
                         : "D"(fresh_page())                                                       \
                         : "rax", "rbx", "rcx", "rdx", "cc", "memory");                            \
        check(code, flags, expected);                                                              \
    } while (0)

/*
 * 3 - 0x7700 borrows, is negative, and has two bits set in its low byte, as has 3 + 0x7700.
 * After a jump, a translator no longer knows which instruction set the flags.
 */
#define CHECK_SET(condition)                                                                       \
    CHECK("cmp %%rdx, %%rcx; set" condition " (%%rdi)", FIXED | CF | SF | PF);                     \
    CHECK("cmp %%rdx, %%rcx; jmp 1f; 1: set" condition " (%%rdi)", FIXED | CF | SF | PF);          \
    CHECK("add %%rdx, %%rcx; set" condition " (%%rdi)", FIXED | PF)

int main(void)
{
    CHECK_SET("o");
    CHECK_SET("b");
    CHECK_SET("ne");
    CHECK_SET("be");
    CHECK_SET("s");
    CHECK_SET("p");
    CHECK_SET("l");
    CHECK_SET("le");
    /* The page holds zeros, which differ from RDX:RAX, so ZF stays clear. */
    if (cpuid(1, 0).ecx & CPUID_CX16) {
        CHECK("add %%rdx, %%rcx; cmpxchg16b (%%rdi)", FIXED | PF);
        CHECK("pushf; popf; add %%rdx, %%rcx; cmpxchg16b (%%rdi)", FIXED | PF);
    }
    print_u64(checked);
    print(" checked\n");
    return wrong;
}
