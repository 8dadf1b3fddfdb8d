/*
 * What a counter counts. A busy host can only take time away from a vCPU, so an upper bound must
 * hold every time, and a lower bound at least once.
 */
#include "driver.h"

static bool counts_at_the_tscs_rate(uint32_t event)
{
    uint64_t start = rdtsc();
    uint64_t count = count_while_spinning(event | USR | OS, millisecond);
    CHECK(count <= rdtsc() - start, count);
    return count >= millisecond * 9 / 10;
}

void cycles_follow_the_tsc(void)
{
    AWAIT(counts_at_the_tscs_rate(pmu.cycles));
}

void counts_add_up_across_a_stop(void)
{
    write_counter(0);
    start_counter(pmu.cycles | OS);
    AWAIT(read_counter() >= 10 * millisecond);
    stop_counter();
    uint64_t first = read_counter();
    spin(2 * millisecond);
    CHECK_EQUAL(read_counter(), first);

    uint64_t start = rdtsc();
    start_counter(pmu.cycles | OS);
    CHECK(read_counter() >= first, read_counter());
    AWAIT(read_counter() >= first + millisecond);
    stop_counter();
    uint64_t second = read_counter() - first;
    CHECK(second >= millisecond && second <= rdtsc() - start, second);
}

static void on_timer(struct frame *frame)
{
    (void)frame;
    apic_eoi();
}

void halted_time_does_not_count(void)
{
    set_handler(TIMER, on_timer);
    write_counter(0);
    start_counter(pmu.cycles | USR | OS);
    for (unsigned nap = 0; nap < 4; nap++) {
        apic_timer_once(TIMER, 50000000);
        wait_for_interrupt();
    }
    stop_counter();
    CHECK(read_counter() < 20 * millisecond, read_counter());
}

void ring_0_is_not_user_time(void)
{
    CHECK_EQUAL(count_while_spinning(pmu.cycles | USR, 10 * millisecond), 0);
}

void fixed_counters_count_both_kinds_of_cycle(void)
{
    enum { CORE = 1, REFERENCE = 2, BOTH_RINGS = 3 };
    if (!pmu.intel || pmu.version < 2)
        return;
    for (unsigned i = CORE; i <= REFERENCE; i++) {
        CHECK(pmu.fixed >> i & 1, i);
        uint64_t start = rdtsc();
        wrmsr(IA32_FIXED_CTR_CTRL, BOTH_RINGS << 4 * i);
        spin(millisecond);
        CHECK_EQUAL(rdmsr(IA32_FIXED_CTR0 + i), 0);
        wrmsr(IA32_PERF_GLOBAL_CTRL, 1ull << (32 + i));
        AWAIT(rdmsr(IA32_FIXED_CTR0 + i) >= millisecond);
        wrmsr(IA32_PERF_GLOBAL_CTRL, 0);
        CHECK(rdmsr(IA32_FIXED_CTR0 + i) <= rdtsc() - start, i);
    }
}

/* An event is there if EBX's vector reaches its bit, and that bit is clear. */
void leaf_0xa_lists_the_events_that_count(void)
{
    enum { CORE_CYCLES = 1 << 0, REFERENCE_CYCLES = 1 << 2 };
    struct cpuid leaf = cpuid(0xa, 0);
    CHECK_EQUAL(~leaf.ebx & ((1ull << (leaf.eax >> 24)) - 1), CORE_CYCLES | REFERENCE_CYCLES);
    AWAIT(counts_at_the_tscs_rate(0x003c));
    AWAIT(counts_at_the_tscs_rate(0x013c));
}

void instructions_read_0(void)
{
    CHECK_EQUAL(count_while_spinning(INSTRUCTIONS | USR | OS, millisecond), 0);
}

void the_other_vendors_cycles_read_0(void)
{
    uint32_t event = pmu.intel ? AMD_CYCLES : INTEL_CYCLES;
    CHECK_EQUAL(count_while_spinning(event | USR | OS, millisecond), 0);
}

/* For counts that come from hardware, whose cycles are not the TSC's. */

void cycles_count(void)
{
    AWAIT(count_while_spinning(pmu.cycles | OS, millisecond) > millisecond / 10);
}

void instructions_are_counted(void)
{
    const uint64_t expected = 20000000;
    uint64_t rounds = expected / 2;
    write_counter(0);
    start_counter(INSTRUCTIONS | OS);
    __asm__ volatile("1: dec %0; jnz 1b" : "+r"(rounds));
    stop_counter();
    uint64_t count = read_counter();
    CHECK(count >= expected && count <= expected + expected / 100, count);
}
