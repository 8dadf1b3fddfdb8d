/* Overflow interrupts on one vCPU. */
#include "driver.h"

/* The counter, as the last handler found it. */
static volatile uint64_t found;

static void unmask_only(struct frame *frame)
{
    (void)frame;
    found = read_counter();
    CHECK(has_wrapped(found), found);
    acknowledge_overflow();
    unmask_lvtpc();
}

static void reload_only(struct frame *frame)
{
    (void)frame;
    acknowledge_overflow();
    write_counter(-millisecond);
}

static void run_past_the_overflow(uint64_t ticks)
{
    uint64_t count;
    AWAIT(has_wrapped(count = read_counter()) && count >= ticks);
}

/* Leaves nothing behind for the next step: no interrupt on its way, and no status. */
static void finish(void)
{
    stop_counter();
    spin(millisecond);
    disable_interrupts();
    clear_status();
}

/* The wait touches no register, so nothing but the counter's being due can end it. */
void each_overflow_interrupts_once(void)
{
    on_overflow(unmask_only);
    enable_interrupts();
    for (unsigned round = 1; round <= 10; round++) {
        overflow_in(millisecond);
        AWAIT(overflows[0] >= round);
        run_past_the_overflow(millisecond);
        CHECK_EQUAL(overflows[0], round);
    }
    finish();
}

void only_intel_masks_on_delivery(void)
{
    on_overflow(reload_only);
    enable_interrupts();
    overflow_in(millisecond);
    if (pmu.intel) {
        AWAIT(overflows[0]);
        run_past_the_overflow(5 * millisecond);
        CHECK_EQUAL(overflows[0], 1);
    } else {
        AWAIT(overflows[0] >= 10);
    }
    finish();
    CHECK_EQUAL(apic_read(APIC_LVT_PERF) & LVT_MASKED, pmu.intel ? LVT_MASKED : 0);
}

void a_masked_lvtpc_delivers_nothing(void)
{
    on_overflow(unmask_only);
    apic_write(APIC_LVT_PERF, apic_read(APIC_LVT_PERF) | LVT_MASKED);
    enable_interrupts();
    overflow_in(millisecond);
    run_past_the_overflow(5 * millisecond);
    finish();
    CHECK_EQUAL(overflows[0], 0);
}

void a_counter_without_int_delivers_nothing(void)
{
    on_overflow(unmask_only);
    enable_interrupts();
    write_counter(-millisecond);
    start_counter(pmu.cycles | OS);
    run_past_the_overflow(5 * millisecond);
    finish();
    CHECK_EQUAL(overflows[0], 0);
}

/* With periods that vary, a tick of 1 ms would be this prompt one time in four. */
void interrupts_come_when_due(void)
{
    enum { ROUNDS = 100 };
    unsigned prompt = 0;
    on_overflow(unmask_only);
    for (unsigned round = 1; round <= ROUNDS; round++) {
        overflow_in(millisecond + millisecond * round / ROUNDS);
        AWAIT(overflows[0] >= round);
        prompt += found < millisecond / 4;
    }
    finish();
    CHECK(prompt > ROUNDS / 2, prompt);
}

static volatile uint64_t timer_interrupts;

static void on_timer(struct frame *frame)
{
    (void)frame;
    timer_interrupts++;
    apic_eoi();
}

/* Overflows meet the timer both while it runs and after it has expired. */
void a_one_shot_timer_fires_once(void)
{
    set_handler(TIMER, on_timer);
    on_overflow(keep_sampling);
    enable_interrupts();
    overflow_in(millisecond);
    for (unsigned armed = 1; armed <= 100; armed++) {
        apic_timer_once(TIMER, 20000 * armed);
        AWAIT(timer_interrupts >= armed);
        uint64_t seen = overflows[0];
        AWAIT(overflows[0] >= seen + 2);
        CHECK_EQUAL(timer_interrupts, armed);
    }
    finish();
}

static void overflow_again_at_once(struct frame *frame)
{
    (void)frame;
    stop_counter();
    acknowledge_overflow();
    unmask_lvtpc();
}

/* The PIT is set for one tick at a time, near an overflow, so a tick that is lost never comes. */
void the_pit_ticks_once(void)
{
    enum { IOAPIC_SELECT, IOAPIC_WINDOW = 4, PIN_0 = 0x10, PIT = 0x40, PIT_MODE = 0x43 };
    enum { ONE_SHOT = 0x30 };
    volatile uint32_t *ioapic = (volatile uint32_t *)0xfec00000;
    set_handler(TIMER, on_timer);
    ioapic[IOAPIC_SELECT] = PIN_0;
    ioapic[IOAPIC_WINDOW] = TIMER;
    on_overflow(overflow_again_at_once);
    enable_interrupts();
    for (unsigned armed = 1; armed <= 300; armed++) {
        outb(ONE_SHOT, PIT_MODE);
        outb(armed, PIT);
        outb(armed >> 8, PIT);
        overflow_in(millisecond / 20);
        AWAIT(timer_interrupts >= armed && overflows[0] >= armed);
    }
    finish();
}

/* In pieces, so that a wait for a host core takes the place of only one. */
static void slow_overflow_handler(struct frame *frame)
{
    for (unsigned piece = 0; piece < 20; piece++)
        spin(millisecond / 10);
    keep_sampling(frame);
}

void spend_most_time_in_the_handler(void)
{
    on_overflow(slow_overflow_handler);
    overflow_in(millisecond);
    AWAIT(overflows[0] >= 200);
    finish();
}
