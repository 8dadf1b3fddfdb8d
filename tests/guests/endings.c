/* Ends in the way that -DEND=FUNCTION names. */
#include "runtime.h"

__attribute__((noipa)) void exit_with_42(void)
{
    exit_guest(42);
}

__attribute__((noipa)) void power_off(void)
{
    outb(5 << 2 | 1 << 5, 0x500);
}

__attribute__((noipa)) void reset(void)
{
    outb(0xfe, 0x64);
}

__attribute__((noipa)) void halt_for_good(void)
{
    for (;;)
        __asm__ volatile("cli; hlt");
}

__attribute__((noipa)) void spin_for_good(void)
{
    for (;;)
        __asm__ volatile("");
}

__attribute__((noipa)) void fault_with_no_idt(void)
{
    *(volatile char *)0x7000000000 = 1;
}

__attribute__((noipa)) void jump_out_of_ram(void)
{
    ((void (*)(void))0xd0000000)();
}

/* KVM must emulate an access to a device, and does not know this instruction. */
__attribute__((noipa)) void checksum_a_device(void)
{
    __asm__ volatile("crc32l (%0), %%eax" : : "r"(0xd0000000ul) : "rax");
}

__attribute__((noipa)) void flood(void)
{
    for (;;)
        print("more and more\n");
}

/* Sends back what it is sent, in upper case, up to a full stop. */
__attribute__((noipa)) void shout(void)
{
    for (char c = 0; c != '.';) {
        while (!(inb(0x3f8 + 5) & 1)) {
        }
        c = inb(0x3f8);
        outb(c >= 'a' && c <= 'z' ? c - 32 : c, 0x3f8);
    }
    exit_guest(0);
}

int main(void)
{
    print("last words\n");
    END();
    return 1;
}
