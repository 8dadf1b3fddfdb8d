/* The same as narrow.c for x86, whose 32-bit C library is not installed. It calls the vDSO. */

enum { GETPPID = 64, AT_SYSINFO = 32 };

static volatile unsigned sink;

static __attribute__((noipa)) void inner_spin(int turns)
{
    while (turns--)
        sink += turns;
}

static __attribute__((noipa)) void ask_kernel(void *entry)
{
    int number = GETPPID;
    __asm__ volatile("call *%1" : "+a"(number) : "r"(entry));
    /* With a call of its own, it has the frame of any function that makes one. */
    inner_spin(0);
    sink++;
}

static __attribute__((noipa)) void middle(void *entry)
{
    inner_spin(40000000);
    for (int turn = 0; turn < 100000; turn++)
        ask_kernel(entry);
}

__attribute__((noipa, used)) void begin(long *stack)
{
    long *next = stack + stack[0] + 2;
    while (*next++) {
    }
    while (*next != AT_SYSINFO)
        next += 2;
    middle((void *)next[1]);
    sink++;
}

__asm__(".globl _start; _start: push %esp; call begin; mov $1, %eax; xor %ebx, %ebx; int $0x80\n"
        ".size _start, . - _start");
