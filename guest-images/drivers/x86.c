/* The x86 machine around a backend: its maker, its interrupt and its faults. */

#include "x86.h"

#include <stddef.h>

enum vector { NMI = 2, GENERAL_PROTECTION = 13 };

const struct backend *find_backend(void)
{
    /* The first four letters of GenuineIntel and of AuthenticAMD. */
    enum { GENU = 0x756e6547, AUTH = 0x68747541 };
    uint32_t maker = cpuid(0, 0).ebx;
    return maker == GENU ? &intel_backend : maker == AUTH ? &amd_backend : NULL;
}

static volatile bool faulted;

static void skip_rdmsr(struct frame *frame)
{
    enum { RDMSR_LENGTH = 2 };
    frame->rip += RDMSR_LENGTH;
    faulted = true;
}

bool is_readable(uint32_t msr)
{
    faulted = false;
    set_handler(GENERAL_PROTECTION, skip_rdmsr);
    rdmsr(msr);
    set_handler(GENERAL_PROTECTION, NULL);
    return !faulted;
}

void unmask_lvtpc(void)
{
    enum { DELIVER_AS_NMI = 4 << 8 };
    apic_write(APIC_LVT_PERF, DELIVER_AS_NMI);
}

static void (*overflow_handler)(void);

/* A profiler would record frame->rip. */
static void on_nmi(__attribute__((unused)) struct frame *frame)
{
    overflow_handler();
}

void route_overflows(void (*handler)(void))
{
    overflow_handler = handler;
    set_handler(NMI, on_nmi);
    apic_enable(XAPIC);
    unmask_lvtpc();
}

void spin(uint64_t turns)
{
    __asm__ volatile("1: sub $1, %0; jnc 1b" : "+r"(turns) : : "cc");
}
