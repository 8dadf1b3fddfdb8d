/*
 * The runtime of the bare-metal Arm guests. A guest is one C file that defines main(). With B as
 * this folder, it is built for arm64 or for 32-bit Arm (A32) by
 *
 *     aarch64-linux-gnu-gcc @$B/flags64 -I $B -T $B/link.ld $B/entry64.S $B/runtime.c guest.c
 *     arm-linux-gnueabihf-gcc @$B/flags32 -I $B -T $B/link.ld $B/entry32.S $B/runtime.c guest.c
 *
 * main() runs at EL1 or in Supervisor mode, with the GIC set up, interrupts masked, and the low
 * 4 GiB identity-mapped with caches on. Its result becomes the exit status.
 */
#pragma once

#include <stdint.h>

int main(void);

/* Ends the run with the low byte of `status`. */
_Noreturn void exit_guest(int status);

extern const void *device_tree;

/* Instructions */

/* A system register, by its AArch64 name and its AArch32 encoding. */
#ifdef __aarch64__
#define SYSTEM_REGISTER(name, opc1, crn, crm, opc2) #name
#define READ_INSTRUCTION(reg) "mrs %0, " reg
#define WRITE_INSTRUCTION(reg) "msr " reg ", %0"
#define MASK_INTERRUPTS "msr daifset, #2"
#define UNMASK_INTERRUPTS "msr daifclr, #2"
#else
#define SYSTEM_REGISTER(name, opc1, crn, crm, opc2) "p15, " #opc1 ", %0, " #crn ", " #crm ", " #opc2
#define READ_INSTRUCTION(reg) "mrc " reg
#define WRITE_INSTRUCTION(reg) "mcr " reg
#define MASK_INTERRUPTS "cpsid i"
#define UNMASK_INTERRUPTS "cpsie i"
#endif

/* On arm64 `reg` may be any register's name, as a string. */
#define read_register(reg)                                                   \
    ({                                                                       \
        uintptr_t value_;                                                    \
        __asm__ volatile(READ_INSTRUCTION(reg) : "=r"(value_) : : "memory"); \
        value_;                                                              \
    })

#define write_register(reg, value) \
    __asm__ volatile(WRITE_INSTRUCTION(reg) : : "r"((uintptr_t)(value)) : "memory")

/* Makes the instructions that follow see the writes to system registers before it. */
static inline void isb(void)
{
    __asm__ volatile("isb" : : : "memory");
}

static inline void enable_interrupts(void)
{
    __asm__ volatile(UNMASK_INTERRUPTS : : : "memory");
}

static inline void disable_interrupts(void)
{
    __asm__ volatile(MASK_INTERRUPTS : : : "memory");
}

/* Sleeps until an interrupt has been handled. A masked one ends WFI, so none is missed. */
static inline void wait_for_interrupt(void)
{
    __asm__ volatile("wfi; " UNMASK_INTERRUPTS "; isb; " MASK_INTERRUPTS : : : "memory");
}

/* The virtual count of the generic timer. */
static inline uint64_t read_clock(void)
{
    uint64_t count;
#ifdef __aarch64__
    __asm__ volatile("isb; mrs %0, cntvct_el0" : "=r"(count));
#else
    __asm__ volatile("isb; mrrc p15, 1, %Q0, %R0, c14" : "=r"(count));
#endif
    return count;
}

static inline uint32_t clock_khz(void)
{
    return read_register(SYSTEM_REGISTER(cntfrq_el0, 0, c14, c0, 0)) / 1000;
}

/* The serial console */

void print(const char *text);
void print_u64(uint64_t value);
void print_hex(uint64_t value);

/* Interrupts and exceptions */

/* The interrupted state. What a handler changes here takes effect when it returns. */
struct frame {
#ifdef __aarch64__
    uintptr_t r[31], syndrome;
#else
    uintptr_t r[13], lr;
#endif
    /* The instruction that was undefined or a breakpoint; else the next one to run. */
    uintptr_t pc, status;
};

/* Below 32, the GIC's number for an interrupt that is private to each vCPU. */
enum vector {
    PMU_INTERRUPT = 23,
    TIMER_INTERRUPT = 27,
    UNDEFINED_INSTRUCTION = 32,
    BREAKPOINT,
    SUPERVISOR_CALL,
    OTHER_EXCEPTION,
};

/*
 * An interrupt is enabled on this vCPU, and on a second one that is started later. The runtime
 * acknowledges and ends it. A vector with no handler is printed and ends the run with
 * UNHANDLED_STATUS.
 */
void set_handler(enum vector vector, void (*handler)(struct frame *));

enum { UNHANDLED_STATUS = 99 };

/* Raises TIMER_INTERRUPT on this vCPU: again `period_ns` after each, or once. */
void timer_start(uint32_t period_ns);
void timer_once(uint32_t delay_ns);
void timer_stop(void);

#ifdef __aarch64__
/*
 * The first vCPU goes on at EL0, on the same stack, and comes back. EL0 can print. From the first
 * call on, code cannot be written and data cannot be executed at EL1.
 */
void enter_el0(void);
void leave_el0(void);
#endif

/* Firmware, and a second vCPU */

intptr_t call_psci(uintptr_t function, uintptr_t first, uintptr_t second, uintptr_t third);

/* Has vCPU 1 run `work` and then halt. It shares the map and the handlers, and starts as main(). */
void start_second_cpu(void (*work)(void));

static inline unsigned this_cpu(void)
{
    return read_register(SYSTEM_REGISTER(mpidr_el1, 0, c0, c0, 5)) & 0xff;
}
