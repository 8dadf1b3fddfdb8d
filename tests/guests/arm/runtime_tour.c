/* Uses each part of the Arm runtime, and prints what came of it. It needs two vCPUs. */

#include "runtime.h"

#ifdef __aarch64__
#define BREAKPOINT_INSTRUCTION "brk #1"
#define LINK_REGISTER "x30"
#else
#define BREAKPOINT_INSTRUCTION "bkpt #1"
#define LINK_REGISTER "lr"
#endif

static volatile unsigned skipped, calls, caller_mode, ticks[2], second_is_done;

static void skip(struct frame *frame)
{
    frame->pc += 4;
    skipped++;
}

static void on_call(struct frame *frame)
{
    caller_mode = frame->status & 0xf;
    calls++;
}

static void on_tick(__attribute__((unused)) struct frame *frame)
{
    if (++ticks[this_cpu()] == 3)
        timer_stop();
}

static void second(void)
{
    timer_once(100000);
    while (!ticks[1])
        wait_for_interrupt();
    second_is_done = 1;
}

static void show(const char *label, uint64_t value)
{
    print(label);
    print_u64(value);
    print("\n");
}

int main(void)
{
    set_handler(UNDEFINED_INSTRUCTION, skip);
    set_handler(BREAKPOINT, skip);
    set_handler(SUPERVISOR_CALL, on_call);
    set_handler(TIMER_INTERRUPT, on_tick);
    __asm__ volatile("udf #0; " BREAKPOINT_INSTRUCTION "; svc #0" : : : "memory", LINK_REGISTER);
    show("skipped=", skipped);
    show("calls=", calls);

    timer_start(100000);
    while (ticks[0] < 3)
        wait_for_interrupt();
    start_second_cpu(second);
    while (!second_is_done) {
        timer_once(1000000);
        wait_for_interrupt();
    }
    show("second=", ticks[1]);

#ifdef __aarch64__
    enter_el0();
    __asm__ volatile("svc #0" : : : "memory");
    show("el0 mode=", caller_mode);
    leave_el0();
    show("level=", read_register("CurrentEL") >> 2);
#endif
    volatile int64_t dividend = -1000000000007, divisor = 1000;
    show("quotient=", -(dividend / divisor));
    show("remainder=", -(dividend % divisor));
    print_hex(__builtin_bswap32(*(const uint32_t *)device_tree));
    print("\n");
    return 42;
}
