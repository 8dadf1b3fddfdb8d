/* RDPMC, which KVM answers with #GP, and the faults that must still reach the guest. */
#include "driver.h"

/* Gives counter 0 a value with bits in both EDX and EAX, and returns it. */
static uint64_t preload(void)
{
    write_counter(-0x12345678);
    return -0x12345678 & pmu.mask;
}

void rdpmc_reads_every_counter(void)
{
    for (unsigned i = 0; i < pmu.counters; i++) {
        wrmsr(counter_msr(i), (-1000ull - i) & pmu.mask);
        CHECK_EQUAL(rdpmc(i), (-1000ull - i) & pmu.mask);
    }
    FOR_EACH_FIXED_COUNTER(i) {
        wrmsr(IA32_FIXED_CTR0 + i, 2000 + i);
        CHECK_EQUAL(rdpmc(RDPMC_FIXED | i), 2000 + i);
    }
}

void rdpmc_follows_a_running_counter(void)
{
    write_counter(0);
    start_counter(pmu.cycles | OS);
    AWAIT(rdpmc(0) >= millisecond);
    uint64_t before = read_counter(), during = rdpmc(0), after = read_counter();
    CHECK(before <= during && during <= after, during);
    stop_counter();
}

void rdpmc_changes_only_its_results(void)
{
    uint64_t value = preload(), rax = -1, rdx = -1, rcx = 0xffffffff00000000, moved;
    bool carry;
    __asm__ volatile("mov %%rsp, %[moved]; stc; rdpmc; setc %[carry]; sub %%rsp, %[moved]"
                     : "+a"(rax), "+d"(rdx), "+c"(rcx), [moved] "=&r"(moved), [carry] "=&r"(carry));
    CHECK_EQUAL(rax, (uint32_t)value);
    CHECK_EQUAL(rdx, value >> 32);
    CHECK_EQUAL(rcx, 0xffffffff00000000);
    CHECK_EQUAL(moved, 0);
    CHECK_EQUAL(carry, true);
}

void rdpmc_works_in_code_written_later(void)
{
    /* xor %ecx, %ecx; rdpmc; ret. The RDPMC lies across two pages. */
    static const uint8_t code[] = {0x31, 0xc9, 0x0f, 0x33, 0xc3};
    volatile uint8_t *copy = (uint8_t *)(16 << 20) - 3;
    uint64_t value = preload();
    for (unsigned i = 0; i < sizeof code; i++)
        copy[i] = code[i];
    CHECK_EQUAL(((uint32_t (*)(void))copy)(), (uint32_t)value);
}

void a_bad_index_faults(void)
{
    preload();
    const uint32_t indices[] = {pmu.counters, RDPMC_FIXED | MAX_FIXED, 0x12345};
    for (unsigned i = 0; i < sizeof indices / sizeof *indices; i++) {
        CHECK(FAULTS(rdpmc(indices[i])), indices[i]);
        CHECK_EQUAL(faults[0].error_code, 0);
        CHECK_EQUAL(*(uint16_t *)faults[0].rip, 0x330f);
    }
}

void other_faults_reach_the_handler(void)
{
    uint64_t value = preload();
    for (unsigned round = 0; round < 3; round++) {
        CHECK(FAULTS(load_bad_selector()), round);
        CHECK_EQUAL(faults[0].error_code, BAD_SELECTOR);
        CHECK_EQUAL((uint32_t)faults[0].rax, BAD_SELECTOR);
        CHECK_EQUAL(rdpmc(0), value);
    }
}

void ring_3_needs_pce(void)
{
    enum { CR4_PCE = 1 << 8 };
    uint64_t value = preload(), cr4;
    enter_ring3();
    bool faulted = FAULTS(rdpmc(0));
    leave_ring3();
    CHECK(faulted, 0);

    __asm__ volatile("mov %%cr4, %0" : "=r"(cr4));
    __asm__ volatile("mov %0, %%cr4" : : "r"(cr4 | CR4_PCE));
    uint16_t cs;
    enter_ring3();
    uint64_t read = rdpmc(0);
    __asm__ volatile("mov %%cs, %0" : "=r"(cs));
    faulted = FAULTS(rdpmc(pmu.counters));
    leave_ring3();
    CHECK_EQUAL(read, value);
    CHECK_EQUAL(cs & 3, 3);
    CHECK(faulted, pmu.counters);
}
