/* The console, map, GIC, timer and second vCPU of a bare-metal Arm guest. See runtime.h. */

#include "runtime.h"

#include <stdbool.h>
#include <stddef.h>

enum address {
    GIC_DISTRIBUTOR = 0x08000000,
    GICV2_CPU_INTERFACE = 0x08010000,
    UART_DATA = 0x09000000,
    UART_LINE_STATUS = 0x09000005,
    EXIT_REGISTER = 0x09060000,
    GICV3_REDISTRIBUTORS = 0x10000000,
    RAM = 0x40000000,
};

enum { CPUS = 2, PRIVATE_INTERRUPTS = 32 };

const void *device_tree;

/* KVM can only emulate an access with no write-back, which C has no way to ask for. */
#ifdef __aarch64__
#define WORD "%w0"
#else
#define WORD "%0"
#endif

static uint32_t read32(uintptr_t address)
{
    uint32_t value;
    __asm__ volatile("ldr " WORD ", [%1]" : "=r"(value) : "r"(address) : "memory");
    return value;
}

static void write32(uintptr_t address, uint32_t value)
{
    __asm__ volatile("str " WORD ", [%1]" : : "r"(value), "r"(address) : "memory");
}

static uint8_t read8(uintptr_t address)
{
    uint32_t value;
    __asm__ volatile("ldrb " WORD ", [%1]" : "=r"(value) : "r"(address) : "memory");
    return value;
}

static void write8(uintptr_t address, uint8_t value)
{
    __asm__ volatile("strb " WORD ", [%1]" : : "r"(value), "r"(address) : "memory");
}

void exit_guest(int status)
{
    for (;;)
        write8(EXIT_REGISTER, status);
}

void print(const char *text)
{
    enum { TRANSMITTER_EMPTY = 1 << 5 };
    for (; *text; text++) {
        while (!(read8(UART_LINE_STATUS) & TRANSMITTER_EMPTY)) {
        }
        write8(UART_DATA, *text);
    }
}

#include "../numbers.inc"

/* The compiler calls these to copy and to clear a structure. */

void *memcpy(void *to, const void *from, size_t size)
{
    while (size--)
        ((char *)to)[size] = ((const char *)from)[size];
    return to;
}

void *memset(void *to, int byte, size_t size)
{
    while (size--)
        ((char *)to)[size] = byte;
    return to;
}

/*
 * The map. AArch64 with a 4 KiB granule and AArch32's long descriptors have the same format. The
 * first gigabyte has the devices. The second is in blocks of 2 MiB, of which the first is code.
 */

enum descriptor {
    BLOCK = 1 | 3 << 8 | 1 << 10, /* inner shareable, and already accessed */
    TABLE = 3,
    CACHED = 1 << 2, /* the second attribute in MAIR */
    OPEN_TO_EL0 = 1 << 6,
    READ_ONLY = 1 << 7,
};

_Alignas(4096) uint64_t gigabytes[4];
static _Alignas(4096) uint64_t blocks[512];

/* Called by the entry code, before it turns the MMU on. */
void fill_map(const void *tree)
{
    const uint64_t never_executed = 3ull << 53;
    device_tree = tree;
    for (uint64_t i = 0; i < 512; i++)
        blocks[i] = (RAM + (i << 21)) | BLOCK | CACHED;
    gigabytes[0] = BLOCK | OPEN_TO_EL0 | never_executed;
    gigabytes[1] = (uintptr_t)blocks | TABLE;
    for (uint64_t i = 2; i < 4; i++)
        gigabytes[i] = i << 30 | BLOCK | CACHED;
}

/* The GIC. Registers have the names of Arm's GIC architecture specification. */

enum gic_register {
    GICD_CTLR = 0x0,
    GICD_PIDR2 = 0xffe8,
    GICC_CTLR = 0x0,
    GICC_PMR = 0x4,
    GICC_IAR = 0xc,
    GICC_EOIR = 0x10,
    GICR_WAKER = 0x14,
    /* These are in a GICv2's distributor, and in the second frame of a GICv3's redistributor. */
    IGROUPR0 = 0x80,
    ISENABLER0 = 0x100,
};

#define ICC_PMR SYSTEM_REGISTER(icc_pmr_el1, 0, c4, c6, 0)
#define ICC_IAR1 SYSTEM_REGISTER(icc_iar1_el1, 0, c12, c12, 0)
#define ICC_EOIR1 SYSTEM_REGISTER(icc_eoir1_el1, 0, c12, c12, 1)
#define ICC_SRE SYSTEM_REGISTER(icc_sre_el1, 0, c12, c12, 5)
#define ICC_IGRPEN1 SYSTEM_REGISTER(icc_igrpen1_el1, 0, c12, c12, 7)

enum { GIC_FRAME = 0x10000 };

static bool is_gicv3;
static void (*handlers[OTHER_EXCEPTION + 1])(struct frame *);

static uintptr_t redistributor(void)
{
    return GICV3_REDISTRIBUTORS + this_cpu() * 2 * GIC_FRAME;
}

static void enable_at_gic(unsigned interrupt)
{
    uintptr_t base = is_gicv3 ? redistributor() + GIC_FRAME : GIC_DISTRIBUTOR;
    write32(base + ISENABLER0, 1u << interrupt);
}

static void start_gic(void)
{
    enum { GROUP_0 = 1, GROUP_1 = 2, AFFINITY_ROUTING = 1 << 4, ANY_PRIORITY = 0xff };
    is_gicv3 = (read32(GIC_DISTRIBUTOR + GICD_PIDR2) >> 4 & 0xf) == 3;
    if (is_gicv3) {
        write32(GIC_DISTRIBUTOR + GICD_CTLR, AFFINITY_ROUTING | GROUP_1);
        write32(redistributor() + GICR_WAKER, 0);
        write32(redistributor() + GIC_FRAME + IGROUPR0, UINT32_MAX);
        write_register(ICC_SRE, 1);
        isb();
        write_register(ICC_PMR, ANY_PRIORITY);
        write_register(ICC_IGRPEN1, 1);
        isb();
    } else {
        write32(GIC_DISTRIBUTOR + GICD_CTLR, GROUP_0);
        write32(GICV2_CPU_INTERFACE + GICC_PMR, ANY_PRIORITY);
        write32(GICV2_CPU_INTERFACE + GICC_CTLR, GROUP_0);
    }
}

void set_handler(enum vector vector, void (*handler)(struct frame *))
{
    handlers[vector] = handler;
    if ((unsigned)vector < PRIVATE_INTERRUPTS)
        enable_at_gic(vector);
}

/* The virtual timer */

#define CNTV_TVAL SYSTEM_REGISTER(cntv_tval_el0, 0, c14, c3, 0)
#define CNTV_CTL SYSTEM_REGISTER(cntv_ctl_el0, 0, c14, c3, 1)

/* In ticks; 0 if the timer is not to start again. */
static uint32_t timer_periods[CPUS];

static uint32_t to_ticks(uint32_t nanoseconds)
{
    return (uint64_t)nanoseconds * clock_khz() / 1000000 + 1;
}

/* A delay of 0 stops the timer. */
static void set_timer(uint32_t delay, uint32_t period)
{
    timer_periods[this_cpu()] = period;
    write_register(CNTV_TVAL, delay);
    write_register(CNTV_CTL, delay != 0);
    isb();
}

void timer_start(uint32_t period_ns)
{
    set_timer(to_ticks(period_ns), to_ticks(period_ns));
}

void timer_once(uint32_t delay_ns)
{
    set_timer(to_ticks(delay_ns), 0);
}

void timer_stop(void)
{
    set_timer(0, 0);
}

/* The entry code calls these two with the interrupted state. */

void dispatch_exception(struct frame *frame, unsigned vector)
{
    if (handlers[vector]) {
        handlers[vector](frame);
        return;
    }
    print("unhandled vector ");
    print_u64(vector);
    print(" at ");
    print_hex(frame->pc);
    print("\n");
    exit_guest(UNHANDLED_STATUS);
}

void dispatch_interrupt(struct frame *frame)
{
    uint32_t id = is_gicv3 ? read_register(ICC_IAR1) : read32(GICV2_CPU_INTERFACE + GICC_IAR);
    /* No shared interrupt is enabled, so this one is spurious: its line has fallen since. */
    if (id >= PRIVATE_INTERRUPTS)
        return;
    if (id == TIMER_INTERRUPT)
        set_timer(timer_periods[this_cpu()], timer_periods[this_cpu()]);
    dispatch_exception(frame, id);
    if (is_gicv3)
        write_register(ICC_EOIR1, id);
    else
        write32(GICV2_CPU_INTERFACE + GICC_EOIR, id);
}

#ifdef __aarch64__

/* The immediate of the SVC in leave_el0(). */
enum { LEAVE_EL0 = 0xffff };

/* Called by entry64.S. The class is ESR_EL1.EC. */
void dispatch_synchronous(struct frame *frame)
{
    enum { UNKNOWN_REASON = 0x00, SVC = 0x15, TRAPPED_REGISTER = 0x18, BRK = 0x3c, EL1H = 5 };
    unsigned class = frame->syndrome >> 26 & 0x3f;
    if (class == SVC && (uint16_t)frame->syndrome == LEAVE_EL0)
        frame->status |= EL1H;
    else if (class == SVC)
        dispatch_exception(frame, SUPERVISOR_CALL);
    else if (class == UNKNOWN_REASON || class == TRAPPED_REGISTER)
        dispatch_exception(frame, UNDEFINED_INSTRUCTION);
    else
        dispatch_exception(frame, class == BRK ? BREAKPOINT : OTHER_EXCEPTION);
}

/* Called by enter_el0(). */
void open_map_to_el0(void)
{
    if (blocks[0] & OPEN_TO_EL0)
        return;
    blocks[0] |= OPEN_TO_EL0 | READ_ONLY;
    for (unsigned i = 1; i < 512; i++)
        blocks[i] |= OPEN_TO_EL0;
    __asm__ volatile("dsb ish; tlbi vmalle1is; dsb ish; isb" : : : "memory");
}

#else

/* Called by entry32.S. BKPT is a prefetch abort whose IFSR says "debug exception". */
void dispatch_prefetch_abort(struct frame *frame)
{
    enum { DEBUG_EXCEPTION = 0x22 };
    bool is_debug = (read_register("p15, 0, %0, c5, c0, 1") & 0x3f) == DEBUG_EXCEPTION;
    dispatch_exception(frame, is_debug ? BREAKPOINT : OTHER_EXCEPTION);
}

/* The compiler calls these two, by way of entry32.S. Those of libgcc need a C library. */

uint64_t divide(uint64_t dividend, uint64_t divisor, uint64_t *remainder)
{
    uint64_t quotient = 0;
    int shift = __builtin_clzll(divisor | 1) - __builtin_clzll(dividend | 1);
    for (; shift >= 0; shift--) {
        if (dividend >> shift >= divisor) {
            dividend -= divisor << shift;
            quotient |= 1ull << shift;
        }
    }
    *remainder = dividend;
    return quotient;
}

int64_t divide_signed(int64_t dividend, int64_t divisor, int64_t *remainder)
{
    uint64_t rest, quotient = divide(__builtin_llabs(dividend), __builtin_llabs(divisor), &rest);
    *remainder = dividend < 0 ? -rest : rest;
    return (dividend < 0) == (divisor < 0) ? quotient : -quotient;
}

#endif

/* The entry code calls these once the MMU is on. */

void first_cpu_main(void)
{
    start_gic();
    exit_guest(main());
}

void second_cpu_main(void (*work)(void))
{
    start_gic();
    for (unsigned interrupt = 0; interrupt < PRIVATE_INTERRUPTS; interrupt++) {
        if (handlers[interrupt])
            enable_at_gic(interrupt);
    }
    work();
    for (;;)
        __asm__ volatile(MASK_INTERRUPTS "; wfi");
}

extern const char second_cpu_start[];

void start_second_cpu(void (*work)(void))
{
    const uintptr_t cpu_on = sizeof(uintptr_t) == 8 ? 0xc4000003 : 0x84000003;
    __asm__ volatile("dsb ish" : : : "memory");
    call_psci(cpu_on, 1, (uintptr_t)second_cpu_start, (uintptr_t)work);
}
