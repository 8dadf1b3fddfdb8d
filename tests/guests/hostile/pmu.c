/* Abuses the MSRs, and a PMU of either vendor. */
#include "hostile.h"

enum { NMI = 2, GENERAL_PROTECTION = 13, LVT_NMI = 4 << 8 };
/* An event select's USR, OS, INT and EN. */
enum { INTERRUPTING = 0x530000 };

static int is_intel;
static volatile int has_faulted;

/* RDMSR, WRMSR and RDPMC are all two bytes long. */
static void skip(struct frame *frame)
{
    has_faulted = 1;
    frame->rip += 2;
}

static void ignore(struct frame *frame)
{
    (void)frame;
}

static uint64_t cycles(void)
{
    return INTERRUPTING | (is_intel ? 0x3c : 0x76);
}

/* In turn, each MSR in the ranges that the vendors use. One that exists keeps its value. */
static void next_msr(void)
{
    static const uint32_t bases[] = {0, 0xc0000000, 0xc0010000};
    static uint32_t turn;
    uint32_t msr = bases[turn % 3] + turn / 3 % 0x2000;
    turn++;
    has_faulted = 0;
    uint64_t value = rdmsr(msr);
    wrmsr(msr, has_faulted ? odd_number() : value);
}

void msrs(void)
{
    static const uint32_t pmu[] = {0xc1,  0x186,      0x1d9,      0x309,      0x345,     0x38d,
                                   0x4c1, 0xc0000300, 0xc0010000, 0xc0010200, 0xc0010208};
    apic_write(APIC_LVT_PERF, LVT_NMI);
    for (unsigned i = 0; i < 32; i++) {
        next_msr();
        uint32_t msr = ANY_OF(pmu) + draw() % 8, index = odd_number();
        wrmsr(msr, i % 4 ? odd_number() : cycles() ^ 1ull << draw() % 32);
        rdmsr(msr);
        __asm__ volatile("rdpmc" : : "c"(index) : "rax", "rdx", "memory");
    }
}

static void overflow_at_once(void)
{
    enum { GLOBAL_STATUS_RESET = 0x390 };
    if (is_intel)
        wrmsr(GLOBAL_STATUS_RESET, 1);
    apic_write(APIC_LVT_PERF, LVT_NMI);
    wrmsr(is_intel ? 0xc1 : 0xc0010004, is_intel ? UINT32_MAX : (1ull << 48) - 1);
}

/* The next interrupt is due before this one returns, so nothing else ever runs. */
static void on_overflow(struct frame *frame)
{
    static unsigned count;
    (void)frame;
    if (++count % 32 == 0)
        print(MARK);
    overflow_at_once();
}

void overflows(void)
{
    enum { GLOBAL_CTRL = 0x38f };
    set_handler(NMI, on_overflow);
    if (is_intel)
        wrmsr(GLOBAL_CTRL, 1);
    overflow_at_once();
    wrmsr(is_intel ? 0x186 : 0xc0010000, cycles());
    for (;;) {
    }
}

int main(void)
{
    is_intel = cpuid(0, 0).ebx == 0x756e6547;
    set_handler(GENERAL_PROTECTION, skip);
    set_handler(NMI, ignore);
    apic_enable(XAPIC);
    for_ever(ABUSE);
}
