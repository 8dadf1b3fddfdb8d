/* Prints what FreeBSD's loader would hand over. It then spins under a trap and under a system call,
 * as two threads, and panics. */
#include <stddef.h>

#include "runtime.h"

#define KERNBASE 0xffffffff80000000
#define NOINLINE __attribute__((noipa))

struct proc {
    long other[11];
    int p_pid;
    char p_comm[20];
};

struct thread {
    void *td_lock;
    struct proc *td_proc;
    void *td_plist[2];
    int td_tid;
};

const int proc_off_p_pid = offsetof(struct proc, p_pid);
const int proc_off_p_comm = offsetof(struct proc, p_comm);
const int thread_off_td_plist = offsetof(struct thread, td_plist);
const int thread_off_td_tid = offsetof(struct thread, td_tid);
const char osrelease[] = "1.0-TEST";
const char *volatile panicstr;

static struct proc procs[] = {{.p_pid = 7, .p_comm = "first"},
                              {.p_pid = 8, .p_comm = "nineteen_characters"}};
static struct thread threads[] = {{.td_proc = procs, .td_tid = 100007},
                                  {.td_proc = procs + 1, .td_tid = 100008}};
static struct thread *volatile curthread = threads;

extern const char Xill[], Xfast_syscall[], user_main[];

void print(const char *text)
{
    while (*text)
        outb(*text++, 0x3f8);
}

void print_hex(uint64_t value)
{
    if (value > 15)
        print_hex(value >> 4);
    outb("0123456789abcdef"[value & 15], 0x3f8);
}

static void print_metadata(const uint32_t *record, uint64_t kernend)
{
    for (int is_disk = 0; record[0]; record += 2 + (record[1] + 7) / 8 * 2) {
        const char *text = (const char *)(record + 2);
        uint64_t number = record[1] == 4 ? record[2] : *(const uint64_t *)text;
        const char *target = (const char *)(KERNBASE + number);
        if (record[0] == 2) {
            print("type "), print(text), print("\n");
            is_disk = text[0] == 'm';
        } else if (record[0] == 3 && is_disk) {
            print("disk "), print(target), print("\n");
        } else if (record[0] == 0x8003) {
            print(*(const uint64_t *)target % 24 ? "odd symbols\n" : "symbols\n");
        } else if (record[0] == 0x8006) {
            for (; *target; target++) {
                print("<"), print(target), print(">\n");
                while (*target)
                    target++;
            }
        } else if (record[0] == 0x8007) {
            print("howto "), print_hex(number), print("\n");
        } else if (record[0] == 0x8008 && number == kernend && KERNBASE + number > (uint64_t)text) {
            print("kernend\n");
        } else if (record[0] == 0x9001) {
            print("last ram "), print_hex(*(const uint64_t *)(text + record[1] - 12)), print("\n");
        }
    }
}

NOINLINE static void spin(void)
{
    for (volatile unsigned turn = 0; turn < 20000000; turn++) {
    }
}

NOINLINE void trap(void)
{
    spin();
}

NOINLINE static void faulting(void)
{
    __asm__ volatile("ud2" : : : "rax", "rcx", "rdx", "rsi", "rdi", "memory");
}

NOINLINE void amd64_syscall(void)
{
    curthread = threads + 1;
    spin();
    print(panicstr = "panic: the test is over\n");
    outb(4, 0xcf9);
}

static void load_tables(void)
{
    static uint64_t gdt[9] = {[4] = 0x00af9b000000ffff, [5] = 0x00cf93000000ffff,
                              [7] = 0x00cff3000000ffff, [8] = 0x00affb000000ffff};
    static uint64_t idt[7][2];
    uint64_t handler = (uint64_t)Xill;
    idt[6][0] = (handler & 0xffff) | 0x20 << 16 | 0x8eull << 40 | handler >> 16 << 48;
    idt[6][1] = handler >> 32;
    struct __attribute__((packed)) {
        uint16_t limit;
        void *base;
    } tables[] = {{sizeof gdt - 1, gdt}, {sizeof idt - 1, idt}};
    __asm__ volatile("lgdt %0; lidt %1; mov %2, %%ss; push $0x20; push $1f; lretq; 1:"
                     :
                     : "m"(tables[0]), "m"(tables[1]), "r"(0x28)
                     : "memory");
}

/* User code runs at its physical address, in the loader's second large page. */
static void enter_user(void)
{
    uint64_t *table;
    __asm__ volatile("mov %%cr3, %0" : "=r"(table));
    for (int level = 0; level < 2; level++)
        table = (uint64_t *)((table[0] |= 4) & ~0xfffull);
    table[1] |= 4;
    wrmsr(0xc0000080, rdmsr(0xc0000080) | 1);
    wrmsr(0xc0000081, 0x0033002000000000);
    wrmsr(0xc0000082, (uint64_t)Xfast_syscall);
    __asm__ volatile("mov %%cr3, %%rax; mov %%rax, %%cr3; mov $2, %%r11; sysretq"
                     :
                     : "c"((uint64_t)user_main - KERNBASE)
                     : "rax", "r11", "memory");
}

NOINLINE void start(uint32_t modulep, uint32_t kernend)
{
    print_metadata((const uint32_t *)(KERNBASE + modulep), kernend);
    load_tables();
    wrmsr(0xc0000101, (uint64_t)&curthread);
    faulting();
    enter_user();
}
