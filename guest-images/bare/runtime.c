/* The console, descriptor tables, APIC and second vCPU of a bare-metal guest. See runtime.h. */

#include "runtime.h"

enum port {
    PIC1_MASK = 0x21,
    PIC2_MASK = 0xa1,
    EXIT_PORT = 0xf4,
    UART_DATA = 0x3f8,
    UART_LINE_STATUS = 0x3fd,
};

void exit_guest(int status)
{
    outb(status, EXIT_PORT);
    for (;;)
        __asm__ volatile("cli; hlt");
}

uint32_t tsc_khz(void)
{
    enum { HIGHEST_LEAF = 0x40000000, TIMING_LEAF = 0x40000010 };
    return cpuid(HIGHEST_LEAF, 0).eax >= TIMING_LEAF ? cpuid(TIMING_LEAF, 0).eax : 0;
}

void print(const char *text)
{
    enum { TRANSMITTER_EMPTY = 1 << 5 };
    for (; *text; text++) {
        while (!(inb(UART_LINE_STATUS) & TRANSMITTER_EMPTY)) {
        }
        outb(*text, UART_DATA);
    }
}

#include "numbers.inc"

/* Descriptor layouts: Intel SDM volume 3, "Segment Descriptors" and "64-Bit Mode IDT". */

enum selector { CODE = 0x08, DATA = 0x10, TASK = 0x18, USER_CODE = 0x2b, USER_DATA = 0x33 };

/* The one gate that is open to ring 3. */
enum { LEAVE_RING3 = 0x80 };

struct __attribute__((packed)) table_pointer {
    uint16_t limit;
    const void *base;
};

static struct __attribute__((packed)) {
    uint32_t reserved;
    uint64_t rsp[3];
    uint64_t unused[10];
    uint16_t reserved_too, io_map;
} tss;

/* Everything is linked below 4 GiB, so the upper word of a 16-byte descriptor stays zero. */
uint64_t gdt[] = {
    [CODE / 8] = 0x00af9b000000ffff,
    [DATA / 8] = 0x00cf93000000ffff,
    [USER_CODE / 8] = 0x00affb000000ffff,
    [USER_DATA / 8] = 0x00cff3000000ffff,
};
static uint64_t idt[256][2];
static void (*handlers[256])(struct frame *);

extern const char interrupt_stubs[256][16];

static void load_gdt(void)
{
    static _Alignas(16) char stack_from_ring3[8192];
    const uint64_t available_tss = 0x89, base = (uintptr_t)&tss;
    tss.rsp[0] = (uintptr_t)stack_from_ring3 + sizeof stack_from_ring3;
    tss.io_map = sizeof tss;
    gdt[TASK / 8] =
        (sizeof tss - 1) | (base & 0xffffff) << 16 | available_tss << 40 | base >> 24 << 56;

    struct table_pointer pointer = {sizeof gdt - 1, gdt};
    __asm__ volatile("lgdt %0\n"
                     "pushq %1; pushq $1f; lretq\n"
                     "1: mov %2, %%ss; mov %2, %%ds; mov %2, %%es\n"
                     "ltr %w3"
                     :
                     : "m"(pointer), "i"(CODE), "r"(DATA), "r"(TASK)
                     : "memory");
}

static void fill_idt(void)
{
    const uint64_t interrupt_gate = 0x8e, dpl_3 = 0x60;
    for (unsigned vector = 0; vector < 256; vector++) {
        uint64_t stub = (uintptr_t)interrupt_stubs[vector];
        idt[vector][0] = (stub & 0xffff) | CODE << 16 | interrupt_gate << 40 | stub >> 16 << 48;
    }
    idt[LEAVE_RING3][0] |= dpl_3 << 40;
}

static void load_idt(void)
{
    struct table_pointer pointer = {sizeof idt - 1, idt};
    __asm__ volatile("lidt %0" : : "m"(pointer) : "memory");
}

void set_handler(uint8_t vector, void (*handler)(struct frame *))
{
    handlers[vector] = handler;
    if (!idt[0][0]) {
        load_gdt();
        fill_idt();
        load_idt();
    }
}

/* Called by entry.S. */
void dispatch_interrupt(struct frame *frame)
{
    if (handlers[frame->vector]) {
        handlers[frame->vector](frame);
        return;
    }
    print("unhandled vector ");
    print_u64(frame->vector);
    print(" at ");
    print_hex(frame->rip);
    print("\n");
    exit_guest(UNHANDLED_STATUS);
}

static uint64_t read_cr3(void)
{
    uint64_t cr3;
    __asm__ volatile("mov %%cr3, %0" : "=r"(cr3));
    return cr3;
}

static void open_low_memory_to_ring3(void)
{
    enum { USER = 1 << 2, LARGE = 1 << 7, FLAGS = 0xfff };
    uint64_t entry = read_cr3();
    for (int level = 3; level >= 0 && !(entry & LARGE); level--) {
        uint64_t *table = (uint64_t *)(entry & ~(uint64_t)FLAGS);
        for (unsigned i = 0; i < (level ? 1 : 512); i++)
            table[i] |= USER;
        entry = table[0];
    }
    __asm__ volatile("mov %0, %%cr3" : : "r"(read_cr3()) : "memory");
}

static void return_to_ring0(struct frame *frame)
{
    frame->cs = CODE;
    frame->ss = DATA;
}

void enter_ring3(void)
{
    set_handler(LEAVE_RING3, return_to_ring0);
    open_low_memory_to_ring3();
    __asm__ volatile("mov %%rsp, %%rax\n"
                     "pushq %0; push %%rax; pushfq; pushq %1; pushq $1f; iretq\n"
                     "1:"
                     :
                     : "i"(USER_DATA), "i"(USER_CODE)
                     : "rax", "memory");
}

void leave_ring3(void)
{
    __asm__ volatile("int %0" : : "i"(LEAVE_RING3) : "memory");
}

static enum apic_mode apic_mode;

static volatile uint32_t *xapic_register(unsigned reg)
{
    return (uint32_t *)(0xfee00000ul + 16 * (reg & 0xff));
}

uint32_t apic_read(enum apic_register reg)
{
    return apic_mode == X2APIC ? rdmsr(reg) : *xapic_register(reg);
}

void apic_write(enum apic_register reg, uint32_t value)
{
    if (apic_mode == X2APIC)
        wrmsr(reg, value);
    else
        *xapic_register(reg) = value;
}

void apic_enable(enum apic_mode mode)
{
    enum { IA32_APIC_BASE = 0x1b, X2APIC_MODE = 3 << 10 };
    enum { SOFTWARE_ENABLE = 1 << 8, SPURIOUS_VECTOR = 0xff };
    outb(0xff, PIC1_MASK);
    outb(0xff, PIC2_MASK);
    apic_mode = mode;
    if (mode == X2APIC)
        wrmsr(IA32_APIC_BASE, rdmsr(IA32_APIC_BASE) | X2APIC_MODE);
    apic_write(APIC_SPURIOUS, SOFTWARE_ENABLE | SPURIOUS_VECTOR);
}

void apic_send(uint8_t cpu, uint32_t command)
{
    if (apic_mode == X2APIC) {
        wrmsr(APIC_ICR, (uint64_t)cpu << 32 | command);
    } else {
        *xapic_register(APIC_ICR + 1) = (uint32_t)cpu << 24;
        *xapic_register(APIC_ICR) = command;
    }
}

static void arm_timer(uint32_t lvt, uint32_t nanoseconds)
{
    /* KVM's APIC bus runs at 1 GHz, so an undivided tick is a nanosecond. */
    enum { DIVIDE_BY_1 = 0xb };
    apic_write(APIC_TIMER_DIVIDE, DIVIDE_BY_1);
    apic_write(APIC_LVT_TIMER, lvt);
    apic_write(APIC_TIMER_INITIAL, nanoseconds);
}

void apic_timer_start(uint8_t vector, uint32_t period_ns)
{
    enum { PERIODIC = 1 << 17 };
    arm_timer(PERIODIC | vector, period_ns);
}

void apic_timer_stop(void)
{
    apic_write(APIC_TIMER_INITIAL, 0);
}

void apic_timer_once(uint8_t vector, uint32_t delay_ns)
{
    arm_timer(vector, delay_ns);
}

/* What entry.S needs to bring the second vCPU from real mode to second_cpu_main(). */
extern const char trampoline[], trampoline_end[];
extern uint32_t trampoline_cr3;

static void (*volatile second_cpu_work)(void);

void start_second_cpu(void (*work)(void))
{
    enum { INIT = 0x4500, STARTUP = 0x4600, FREE_LOW_PAGE = 0x90 };
    second_cpu_work = work;
    trampoline_cr3 = read_cr3();
    volatile char *copy = (char *)(FREE_LOW_PAGE << 12);
    for (const char *byte = trampoline; byte < trampoline_end; byte++)
        *copy++ = *byte;
    apic_send(1, INIT);
    apic_send(1, STARTUP | FREE_LOW_PAGE);
}

/* Called by entry.S. */
void second_cpu_main(void)
{
    load_idt();
    apic_enable(apic_mode);
    second_cpu_work();
    for (;;)
        __asm__ volatile("cli; hlt");
}
