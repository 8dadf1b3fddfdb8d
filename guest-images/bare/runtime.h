/*
 * The runtime of the bare-metal x86 guests. A guest is one C file that defines main(). With B
 * as this folder, it is built by
 *
 *     cc @$B/flags -I $B -T $B/link.ld $B/entry.S $B/runtime.c guest.c -o guest
 *
 * main() runs in long mode, in ring 0, with interrupts off and the low 4 GiB identity-mapped.
 * Its result becomes the exit status. Some KVMs interpret ring 0 and know neither SSE nor int3,
 * so the flags keep the compiler to the general registers.
 */
#pragma once

#include <stdint.h>

int main(void);

/* Ends the run with the low byte of `status`. */
_Noreturn void exit_guest(int status);

/* Instructions */

static inline void outb(uint8_t value, uint16_t port)
{
    __asm__ volatile("outb %0, %1" : : "a"(value), "Nd"(port) : "memory");
}

static inline void outw(uint16_t value, uint16_t port)
{
    __asm__ volatile("outw %0, %1" : : "a"(value), "Nd"(port) : "memory");
}

static inline void outl(uint32_t value, uint16_t port)
{
    __asm__ volatile("outl %0, %1" : : "a"(value), "Nd"(port) : "memory");
}

static inline uint8_t inb(uint16_t port)
{
    uint8_t value;
    __asm__ volatile("inb %1, %0" : "=a"(value) : "Nd"(port) : "memory");
    return value;
}

static inline uint32_t inl(uint16_t port)
{
    uint32_t value;
    __asm__ volatile("inl %1, %0" : "=a"(value) : "Nd"(port) : "memory");
    return value;
}

static inline uint64_t rdmsr(uint32_t msr)
{
    uint32_t low, high;
    __asm__ volatile("rdmsr" : "=a"(low), "=d"(high) : "c"(msr) : "memory");
    return (uint64_t)high << 32 | low;
}

static inline void wrmsr(uint32_t msr, uint64_t value)
{
    uint32_t low = value, high = value >> 32;
    __asm__ volatile("wrmsr" : : "c"(msr), "a"(low), "d"(high) : "memory");
}

static inline uint64_t rdtsc(void)
{
    uint32_t low, high;
    __asm__ volatile("rdtsc" : "=a"(low), "=d"(high));
    return (uint64_t)high << 32 | low;
}

struct cpuid {
    uint32_t eax, ebx, ecx, edx;
};

static inline struct cpuid cpuid(uint32_t leaf, uint32_t subleaf)
{
    struct cpuid r;
    __asm__ volatile("cpuid"
                     : "=a"(r.eax), "=b"(r.ebx), "=c"(r.ecx), "=d"(r.edx)
                     : "a"(leaf), "c"(subleaf));
    return r;
}

static inline void enable_interrupts(void)
{
    __asm__ volatile("sti" : : : "memory");
}

static inline void disable_interrupts(void)
{
    __asm__ volatile("cli" : : : "memory");
}

/* Halts until an interrupt has been handled. STI takes effect after HLT, so none is missed. */
static inline void wait_for_interrupt(void)
{
    __asm__ volatile("sti; hlt; cli" : : : "memory");
}

/* TSC ticks in a millisecond, or 0 if the hypervisor does not say. */
uint32_t tsc_khz(void);

/* The same clock, by the names that it has on every architecture. */
static inline uint64_t read_clock(void)
{
    return rdtsc();
}

static inline uint32_t clock_khz(void)
{
    return tsc_khz();
}

/* The serial console */

void print(const char *text);
void print_u64(uint64_t value);
void print_hex(uint64_t value);

/* Interrupts and exceptions */

/* The interrupted state. What a handler changes here takes effect when it returns. */
struct frame {
    uint64_t r15, r14, r13, r12, r11, r10, r9, r8, rdi, rsi, rbp, rbx, rdx, rcx, rax;
    uint64_t vector, error_code;
    uint64_t rip, cs, rflags, rsp, ss;
};

/*
 * The first call loads the runtime's GDT, TSS and IDT. From then on a vector with no handler is
 * printed and ends the run with UNHANDLED_STATUS; before, any exception is a triple fault.
 */
void set_handler(uint8_t vector, void (*handler)(struct frame *));

enum { UNHANDLED_STATUS = 99 };

/*
 * The first vCPU goes on in ring 3, on the same stack, and comes back. It needs an IDT. Ring 3 may
 * use the low 2 MiB and no port, so it cannot print.
 */
void enter_ring3(void);
void leave_ring3(void);

/* The local APIC, by MSR in either mode (Intel SDM volume 3, "x2APIC Register Address Space") */

enum apic_register {
    APIC_ID = 0x802,
    APIC_EOI = 0x80b,
    APIC_SPURIOUS = 0x80f,
    APIC_ICR = 0x830,
    APIC_LVT_TIMER = 0x832,
    APIC_LVT_PERF = 0x834,
    APIC_TIMER_INITIAL = 0x838,
    APIC_TIMER_DIVIDE = 0x83e,
};

/* Every vCPU is in the same mode. It may go from XAPIC to X2APIC, but not back. */
enum apic_mode { XAPIC, X2APIC };

/* Turns the local APIC on, and masks the PICs so that it is the only source of interrupts. */
void apic_enable(enum apic_mode mode);

uint32_t apic_read(enum apic_register reg);
void apic_write(enum apic_register reg, uint32_t value);

static inline void apic_eoi(void)
{
    apic_write(APIC_EOI, 0);
}

/* `command` is the low half of the ICR: for an ordinary interrupt, just its vector. */
void apic_send(uint8_t cpu, uint32_t command);

/* Raises `vector` every `period_ns`, after apic_enable(). Its handler must call apic_eoi(). */
void apic_timer_start(uint8_t vector, uint32_t period_ns);
void apic_timer_stop(void);

/* Raises `vector` once. */
void apic_timer_once(uint8_t vector, uint32_t delay_ns);

/* A second vCPU */

/*
 * Has vCPU 1 run `work` and then halt; call it once, after apic_enable(). That vCPU shares the page
 * tables and the IDT, and starts with its APIC on and interrupts off.
 */
void start_second_cpu(void (*work)(void));

static inline unsigned this_cpu(void)
{
    return cpuid(1, 0).ebx >> 24;
}
