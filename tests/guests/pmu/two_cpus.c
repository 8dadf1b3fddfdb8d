/* Two vCPUs. Each step starts the second, so a guest has only one of them. */
#include "driver.h"

static volatile bool ready[2], done[2], checked[2];

static void meet(volatile bool arrived[2])
{
    arrived[this_cpu()] = true;
    AWAIT(arrived[0] && arrived[1]);
}

static void stop_and_unmask(struct frame *frame)
{
    (void)frame;
    stop_counter();
    acknowledge_overflow();
    unmask_lvtpc();
}

static void overflow_three_times(void)
{
    CHECK_EQUAL(read_counter(), 0);
    on_overflow(stop_and_unmask);
    for (unsigned round = 1; round <= 3; round++) {
        overflow_in(millisecond);
        AWAIT(overflows[1] >= round);
    }
    done[1] = true;
}

/*
 * With no global registers, vCPU 0 makes 3 accesses. vCPU 1 makes 1, and 3 for each of its
 * overflows: two to start and one to stop.
 */
void state_is_per_vcpu(void)
{
    on_overflow(stop_and_unmask);
    write_counter(1234);
    start_second_cpu(overflow_three_times);
    AWAIT(done[1]);
    CHECK_EQUAL(read_counter(), 1234);
    CHECK_EQUAL(rdmsr(select_msr(0)), 0);
    CHECK_EQUAL(overflows[0], 0);
    CHECK_EQUAL(overflows[1], 3);
}

static volatile uint64_t reads;

static void fault_again_and_again(void)
{
    meet(ready);
    for (unsigned round = 0; round < 1000 || reads < 1000; round++) {
        CHECK(FAULTS(load_bad_selector()), round);
        CHECK_EQUAL(faults[1].error_code, BAD_SELECTOR);
    }
    done[1] = true;
}

/* The vCPUs share one #GP handler. An RDPMC that got into it would be an unexpected fault. */
void faults_and_rdpmc_do_not_mix(void)
{
    write_counter(1234);
    start_second_cpu(fault_again_and_again);
    meet(ready);
    for (; !done[1]; reads++)
        CHECK_EQUAL(rdpmc(0), 1234);
}

static volatile uint64_t received[2];

static void on_ipi(struct frame *frame)
{
    (void)frame;
    received[this_cpu()]++;
    apic_eoi();
}

/* An IPI is sent only when the last was counted, so no two can merge in the APIC. */
static void exchange_ipis(void)
{
    const unsigned peer = !this_cpu();
    uint64_t sent = 0;
    on_overflow(keep_sampling);
    enable_interrupts();
    meet(ready);
    overflow_in(millisecond);
    while (sent < 100 || overflows[peer] < 500) {
        /* Pauses of many lengths let IPIs arrive at every point of the peer's overflows. */
        spin(sent % 16 * millisecond / 200);
        CHECK_EQUAL(received[peer], sent);
        apic_send(peer, IPI);
        sent++;
        AWAIT(received[peer] >= sent);
    }
    meet(done);
    stop_counter();
    CHECK_EQUAL(received[peer], sent);
    meet(checked);
}

void no_ipi_is_lost_or_doubled(void)
{
    set_handler(IPI, on_ipi);
    start_second_cpu(exchange_ipis);
    exchange_ipis();
}
