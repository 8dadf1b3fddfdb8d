/* The console, descriptor tables and local APIC of a bare-metal guest. See runtime.h. */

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

static void print_digits(uint64_t value, unsigned base)
{
    char text[sizeof "18446744073709551615"];
    char *first = text + sizeof text;
    *--first = '\0';
    do
        *--first = "0123456789abcdef"[value % base];
    while (value /= base);
    print(first);
}

void print_u64(uint64_t value)
{
    print_digits(value, 10);
}

void print_hex(uint64_t value)
{
    print("0x");
    print_digits(value, 16);
}

/* Descriptor layouts: Intel SDM volume 3, "Segment Descriptors" and "64-Bit Mode IDT". */

enum selector { CODE = 0x08, DATA = 0x10, TASK = 0x18 };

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
static uint64_t gdt[5] = {[CODE / 8] = 0x00af9b000000ffff, [DATA / 8] = 0x00cf93000000ffff};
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

static void load_idt(void)
{
    const uint64_t interrupt_gate = 0x8e;
    for (unsigned vector = 0; vector < 256; vector++) {
        uint64_t stub = (uintptr_t)interrupt_stubs[vector];
        idt[vector][0] = (stub & 0xffff) | CODE << 16 | interrupt_gate << 40 | stub >> 16 << 48;
    }
    struct table_pointer pointer = {sizeof idt - 1, idt};
    __asm__ volatile("lidt %0" : : "m"(pointer) : "memory");
}

void set_handler(uint8_t vector, void (*handler)(struct frame *))
{
    handlers[vector] = handler;
    if (!idt[0][0]) {
        load_gdt();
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

void apic_enable(void)
{
    enum { IA32_APIC_BASE = 0x1b, X2APIC_MODE = 3 << 10 };
    enum { SOFTWARE_ENABLE = 1 << 8, SPURIOUS_VECTOR = 0xff };
    outb(0xff, PIC1_MASK);
    outb(0xff, PIC2_MASK);
    wrmsr(IA32_APIC_BASE, rdmsr(IA32_APIC_BASE) | X2APIC_MODE);
    wrmsr(APIC_SPURIOUS, SOFTWARE_ENABLE | SPURIOUS_VECTOR);
}

void apic_timer_start(uint8_t vector, uint32_t period_ns)
{
    /* KVM's APIC bus runs at 1 GHz, so an undivided tick is a nanosecond. */
    enum { DIVIDE_BY_1 = 0xb, PERIODIC = 1 << 17 };
    wrmsr(APIC_TIMER_DIVIDE, DIVIDE_BY_1);
    wrmsr(APIC_LVT_TIMER, PERIODIC | vector);
    wrmsr(APIC_TIMER_INITIAL, period_ns);
}

void apic_timer_stop(void)
{
    wrmsr(APIC_TIMER_INITIAL, 0);
}
