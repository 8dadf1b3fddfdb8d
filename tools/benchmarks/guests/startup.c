/* Says that it runs, and waits to be killed. It is our guest's command, and the init of QEMU's. */

#include <sys/syscall.h>

static void call(long number, long first, const void *second, long third)
{
    __asm__ volatile("syscall"
                     : "+a"(number)
                     : "D"(first), "S"(second), "d"(third)
                     : "rcx", "r11", "memory");
}

void _start(void)
{
    static const char line[] = GREETING "\n";
    call(SYS_write, 1, line, sizeof line - 1);
    for (;;)
        call(SYS_pause, 0, 0, 0);
}
