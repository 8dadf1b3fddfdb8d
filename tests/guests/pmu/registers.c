/* Which registers there are, and what they hold while nothing counts. */
#include "driver.h"

void describe(void)
{
    print(pmu.intel ? "Intel version " : "AMD version ");
    print_u64(pmu.version);
    print(", ");
    print_u64(pmu.counters);
    print(" counters of ");
    print_u64(pmu.width);
    print(" bits, family ");
    uint32_t signature = cpuid(1, 0).eax;
    print_hex((signature >> 8 & 0xf) + (signature >> 20 & 0xff));
    print(", model ");
    print_u64((signature >> 4 & 0xf) | (signature >> 12 & 0xf0));
    print("\n");
}

static bool has_full_width_aliases(void)
{
    enum { PDCM = 1 << 15, FW_WRITE = 1 << 13 };
    return pmu.intel && cpuid(1, 0).ecx & PDCM && rdmsr(IA32_PERF_CAPABILITIES) & FW_WRITE;
}

/* The test by which a driver tells a PMU from registers that ignore writes. */
static void flip(uint32_t msr, uint32_t alias)
{
    uint64_t value = rdmsr(msr) ^ 0xffff;
    wrmsr(msr, value);
    CHECK(rdmsr(msr) == value, msr);
    CHECK(rdmsr(alias) == value, alias);
}

void counters_hold_what_is_written(void)
{
    for (unsigned i = 0; i < pmu.counters; i++) {
        flip(counter_msr(i), counter_msr(i));
        if (has_full_width_aliases())
            flip(IA32_A_PMC0 + i, counter_msr(i));
        if (pmu.amd_extended && i < 4) {
            flip(AMD_LEGACY_CTR0 + i, counter_msr(i));
            flip(AMD_LEGACY_CTL0 + i, select_msr(i));
        }
    }
    FOR_EACH_FIXED_COUNTER(i)
        flip(IA32_FIXED_CTR0 + i, IA32_FIXED_CTR0 + i);

    for (unsigned i = 0; i < pmu.counters; i++)
        wrmsr(counter_msr(i), 100 + i);
    for (unsigned i = 0; i < pmu.counters; i++)
        CHECK_EQUAL(rdmsr(counter_msr(i)), 100 + i);
}

void only_intels_legacy_write_extends_the_sign(void)
{
    const uint64_t value = 0x1280000000 & pmu.mask;
    wrmsr(counter_msr(0), value);
    CHECK_EQUAL(read_counter(), pmu.intel ? 0xffffffff80000000 & pmu.mask : value);
    if (has_full_width_aliases()) {
        wrmsr(IA32_A_PMC0, value);
        CHECK_EQUAL(read_counter(), value);
    }
}

static void refuses(uint32_t msr, uint64_t value)
{
    uint64_t before = rdmsr(msr);
    CHECK(FAULTS(wrmsr(msr, value)), msr);
    CHECK(rdmsr(msr) == before, msr);
}

void intels_reserved_bits_fault(void)
{
    enum { ANY_THREAD = 1 << 21 };
    refuses(IA32_PERFEVTSEL0, 1ull << 63 | INTEL_CYCLES);
    if (pmu.version < 3)
        refuses(IA32_PERFEVTSEL0, ANY_THREAD);
    if (has_full_width_aliases())
        refuses(IA32_A_PMC0, pmu.mask + 1);
    if (pmu.version >= 2) {
        refuses(IA32_PERF_GLOBAL_CTRL, 1ull << pmu.counters);
        refuses(IA32_FIXED_CTR_CTRL, 1ull << 63);
        refuses(IA32_PERF_GLOBAL_STATUS, 1);
    }
}

static void exists_if(bool exists, uint32_t msr)
{
    CHECK(FAULTS(rdmsr(msr)) == !exists, msr);
    if (!exists)
        CHECK(FAULTS(wrmsr(msr, 0)), msr);
}

void missing_registers_fault(void)
{
    exists_if(true, counter_msr(pmu.counters - 1));
    exists_if(false, counter_msr(pmu.counters));
    if (pmu.intel) {
        exists_if(false, select_msr(pmu.counters));
        exists_if(pmu.version >= 2, IA32_FIXED_CTR_CTRL);
        exists_if(pmu.version >= 2, IA32_PERF_GLOBAL_STATUS);
        exists_if(pmu.version >= 2, IA32_PERF_GLOBAL_CTRL);
        exists_if(pmu.version >= 4, IA32_PERF_GLOBAL_INUSE);
        exists_if(has_full_width_aliases(), IA32_A_PMC0);
    } else {
        exists_if(true, AMD_LEGACY_CTR0);
        exists_if(pmu.amd_extended, AMD_CTR0);
        exists_if(pmu.version >= 2, AMD_GLOBAL_CTL);
    }
}

void only_listed_fixed_counters_exist(void)
{
    for (unsigned i = 0; i < MAX_FIXED; i++) {
        bool listed = pmu.fixed >> i & 1;
        exists_if(listed, IA32_FIXED_CTR0 + i);
        CHECK(FAULTS(rdpmc(RDPMC_FIXED | i)) == !listed, i);
        CHECK(FAULTS(wrmsr(IA32_PERF_GLOBAL_CTRL, 1ull << (32 + i))) == !listed, i);
        CHECK(FAULTS(wrmsr(IA32_FIXED_CTR_CTRL, 1ull << 4 * i)) == !listed, i);
    }
}

/* Left to itself, KVM lets some of these read 0 on any CPU. */
void the_other_vendors_registers_fault(void)
{
    exists_if(pmu.intel, IA32_PMC0);
    exists_if(pmu.intel, IA32_PERFEVTSEL0);
    exists_if(!pmu.intel, AMD_LEGACY_CTR0);
    exists_if(!pmu.intel, AMD_LEGACY_CTL0);
    exists_if(false, pmu.intel ? AMD_CTR0 : IA32_PERF_GLOBAL_CTRL);
}
