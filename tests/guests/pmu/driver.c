/* See driver.h. With -DNO_IDT the guest starts its steps with no IDT. */
#include "driver.h"

struct pmu pmu;
uint64_t millisecond;
volatile uint64_t overflows[2];
volatile struct fault faults[2];

static uint32_t lvtpc = LVT_NMI;

static void probe(void)
{
    enum { GENU = 0x756e6547, PERFCTR_EXT_CORE = 1 << 23, PERFMON_V2 = 1 };
    pmu.intel = cpuid(0, 0).ebx == GENU;
    if (pmu.intel) {
        struct cpuid leaf = cpuid(0xa, 0);
        pmu.version = leaf.eax & 0xff;
        pmu.counters = leaf.eax >> 8 & 0xff;
        pmu.width = leaf.eax >> 16 & 0xff;
        /* EDX counts the fixed counters up to the first gap, and ECX has a bit for any others. */
        pmu.fixed = pmu.version >= 2 ? ((1u << (leaf.edx & 0x1f)) - 1) | leaf.ecx : 0;
        pmu.cycles = INTEL_CYCLES;
    } else {
        struct cpuid leaf = cpuid(0x80000022, 0);
        bool v2 = cpuid(0x80000000, 0).eax >= 0x80000022 && leaf.eax & PERFMON_V2;
        pmu.amd_extended = cpuid(0x80000001, 0).ecx & PERFCTR_EXT_CORE;
        pmu.version = v2 ? 2 : 1;
        pmu.counters = v2 ? leaf.ebx & 0xf : pmu.amd_extended ? 6 : 4;
        pmu.width = 48;
        pmu.cycles = AMD_CYCLES;
    }
    CHECK(pmu.counters && pmu.width, pmu.version);
    pmu.mask = ~0ull >> (64 - pmu.width);
}

uint32_t counter_msr(unsigned index)
{
    if (pmu.intel)
        return IA32_PMC0 + index;
    return pmu.amd_extended ? AMD_CTR0 + 2 * index : AMD_LEGACY_CTR0 + index;
}

uint32_t select_msr(unsigned index)
{
    if (pmu.intel)
        return IA32_PERFEVTSEL0 + index;
    return pmu.amd_extended ? AMD_CTL0 + 2 * index : AMD_LEGACY_CTL0 + index;
}

void start_counter(uint32_t select)
{
    if (pmu.version >= 2)
        wrmsr(pmu.intel ? IA32_PERF_GLOBAL_CTRL : AMD_GLOBAL_CTL, 1);
    wrmsr(select_msr(0), EN | select);
}

void stop_counter(void)
{
    wrmsr(select_msr(0), 0);
}

uint64_t read_counter(void)
{
    return rdmsr(counter_msr(0));
}

void write_counter(uint64_t value)
{
    wrmsr(counter_msr(0), value & pmu.mask);
}

uint64_t count_while_spinning(uint32_t select, uint64_t ticks)
{
    write_counter(0);
    start_counter(select);
    spin(ticks);
    stop_counter();
    return read_counter();
}

void overflow_in(uint64_t period)
{
    write_counter(-period);
    start_counter(pmu.cycles | USR | OS | INT);
}

void xapic(void)
{
    apic_enable(XAPIC);
}

void x2apic(void)
{
    apic_enable(X2APIC);
}

void nmi(void)
{
    lvtpc = LVT_NMI;
}

void fixed_vector(void)
{
    lvtpc = OVERFLOW;
}

void unmask_lvtpc(void)
{
    apic_write(APIC_LVT_PERF, lvtpc);
}

void on_overflow(void (*handler)(struct frame *))
{
    /* An interrupt of the other kind finds no handler, and ends the run. */
    set_handler(NMI, lvtpc == LVT_NMI ? handler : 0);
    set_handler(OVERFLOW, lvtpc == OVERFLOW ? handler : 0);
    overflows[this_cpu()] = 0;
    unmask_lvtpc();
}

void clear_status(void)
{
    if (pmu.version >= 2)
        wrmsr(pmu.intel ? IA32_PERF_GLOBAL_STATUS_RESET : AMD_GLOBAL_STATUS_CLR, 1);
}

void acknowledge_overflow(void)
{
    if (pmu.version >= 2)
        CHECK_EQUAL(rdmsr(pmu.intel ? IA32_PERF_GLOBAL_STATUS : AMD_GLOBAL_STATUS), 1);
    clear_status();
    overflows[this_cpu()]++;
    if (lvtpc == OVERFLOW)
        apic_eoi();
}

void keep_sampling(struct frame *frame)
{
    (void)frame;
    acknowledge_overflow();
    /* In the other order, an overflow between the two would be dropped and be the last. */
    unmask_lvtpc();
    write_counter(-millisecond);
}

static void on_fault(struct frame *frame)
{
    volatile struct fault *fault = &faults[this_cpu()];
    CHECK(fault->expected, frame->rip);
    fault->expected = false;
    fault->seen = true;
    fault->error_code = frame->error_code;
    fault->rax = frame->rax;
    fault->rip = frame->rip;
    frame->rip += 2;
}

void catch_faults(void)
{
    set_handler(GENERAL_PROTECTION, on_fault);
}

void fail(const char *function, unsigned line, const char *condition, uint64_t value)
{
    print(function);
    print(", line ");
    print_u64(line);
    print(": expected ");
    print(condition);
    print(", with ");
    print_hex(value);
    print("\n");
    exit_guest(1);
}

typedef void step(void);
extern step STEPS;

int main(void)
{
    static step *const steps[] = {STEPS};
    millisecond = tsc_khz();
    probe();
#ifndef NO_IDT
    catch_faults();
#endif
    for (unsigned i = 0; i < sizeof steps / sizeof *steps; i++)
        steps[i]();
    return 0;
}
