/* clock=exact on arm64. Every expected count is that of the assembly beside it. */

#include "runtime.h"

enum { ROUNDS = 200, IRQ_MASK = 1 << 7, INST_RETIRED = 0x08, NOT_AT_EL1 = 1u << 31 };

/* The MSR that starts the counter. */
enum { OVERHEAD = 1 };

static int failures;

static void expect(unsigned line, uint64_t actual, uint64_t expected)
{
    if (actual == expected)
        return;
    failures++;
    print("line "), print_u64(line), print(": "), print_u64(actual);
    print(", not "), print_u64(expected), print("\n");
}

#define EXPECT(actual, expected) expect(__LINE__, actual, expected)

volatile uint64_t value, seen;

/* What counter 0 has after `body`, which finds the address of `value` in X10 and may use X11 on. */
#define MEASURE(body) \
    ({ \
        __asm__ volatile("mov x9, #1; ldr x10, =value; msr pmcntenset_el0, x9\n" body "\n" \
                         "msr pmcntenclr_el0, x9" \
                         : \
                         : \
                         : "x9", "x10", "x11", "x12", "x13", "x14", "x15", "x30", "cc", "memory"); \
        read_register("pmevcntr0_el0"); \
    })

#define INSTRUCTIONS_IN(body) \
    ({ \
        write_register("pmevcntr0_el0", 0); \
        MEASURE(body) - OVERHEAD; \
    })

/* 1 + 5 * ROUNDS instructions. */
#define LOOP "mov x11, #200; 1: bl leaf; cbz x11, 1b; subs x11, x11, #1; b.ne 1b"

/* Handlers of known length, for exceptions from EL1 and from EL0. They leave the SPSR in X14. */
__asm__(".text; leaf: ret\n"
        ".balign 0x800; short_vectors:\n"
        ".org short_vectors + 0x200\n" /* 5 instructions, to go on at X13 */
        "    mrs x14, spsr_el1; mrs x15, elr_el1; msr elr_el1, x13; nop; eret\n"
        ".org short_vectors + 0x280\n" /* 7 instructions, for the timer */
        "    mrs x15, icc_iar1_el1; msr cntv_ctl_el0, xzr; isb; msr icc_eoir1_el1, x15\n"
        "    mrs x14, spsr_el1; add x12, x12, #1; eret\n"
        ".org short_vectors + 0x400\n" /* 4 instructions, to come back to EL1 */
        "    mov x15, #0x3c5; msr spsr_el1, x15; nop; eret\n");

extern const char short_vectors[];

static void plain_instructions(void)
{
    for (int run = 0; run < 3; run++)
        EXPECT(INSTRUCTIONS_IN(LOOP), 1 + 5 * ROUNDS);
    /* A device that the VMM serves, one that KVM does, and a call of the firmware. */
    EXPECT(INSTRUCTIONS_IN("mov x11, #0x9000000; ldrb w12, [x11, #7]; strb w12, [x11, #7]"), 3);
    EXPECT(INSTRUCTIONS_IN("mov x11, #0x8000000; ldr w12, [x11]; mrs x12, id_aa64pfr0_el1"), 3);
    EXPECT(INSTRUCTIONS_IN("stp x0, x1, [sp, #-32]!; stp x2, x3, [sp, #16]; mov x0, #0x84000000\n"
                           "hvc #0; ldp x2, x3, [sp, #16]; ldp x0, x1, [sp], #32"), 6);
    EXPECT(INSTRUCTIONS_IN("nop; mrs x11, pmevcntr0_el0; str x11, [x10]"), 3);
    EXPECT(value, OVERHEAD + 1);
}

/* Six loads and four stores, and then an atomic and a compare-and-swap, which are both. */
#define ACCESSES \
    ".arch armv8.3-a; ldr x11, [x10]; ldrsw x11, [x10, xzr]; ldur w11, [x10]; ldar x11, [x10]\n" \
    "ldr x11, =0x123456789; stp x11, x12, [sp, #-16]!; ldp x11, x12, [sp], #16; strb w11, [x10]\n" \
    "stlr x11, [x10]; str x11, [x10, xzr]; prfm pldl1keep, [x10]; adr x11, .; add x11, x11, #1\n" \
    "ldadd x11, x12, [x10]; cas x11, x12, [x10]"

static uint64_t accesses(unsigned event)
{
    write_register("pmevtyper0_el0", event);
    write_register("pmevcntr0_el0", 0);
    uint64_t count = MEASURE(ACCESSES);
    write_register("pmevtyper0_el0", INST_RETIRED);
    return count;
}

static void loads_and_stores(void)
{
    enum { LD_RETIRED = 0x06, ST_RETIRED = 0x07, MEM_ACCESS = 0x13, STALL_BACKEND = 0x24 };
    EXPECT(accesses(LD_RETIRED), 6 + 2);
    EXPECT(accesses(ST_RETIRED), 4 + 2);
    EXPECT(accesses(MEM_ACCESS), 6 + 4 + 2);
    EXPECT(accesses(STALL_BACKEND), 0);
    /* PMUv3p1 requires both stalls. */
    EXPECT(read_register("pmceid1_el0") >> 3 & 3, 3);
}

static void the_guest_keeps_its_own_mask(void)
{
    EXPECT(INSTRUCTIONS_IN("msr daifclr, #2; mrs x11, daif; str x11, [x10]; msr daifset, #2"), 4);
    EXPECT(value & IRQ_MASK, 0);
    EXPECT(read_register("daif") & IRQ_MASK, IRQ_MASK);
}

static void exclusive_stores_succeed(void)
{
    value = 7;
    EXPECT(INSTRUCTIONS_IN("1: ldxr x11, [x10]; add x11, x11, #1; stxr w12, x11, [x10]; cbnz w12, 1b"), 4);
    EXPECT(value, 8);
    EXPECT(INSTRUCTIONS_IN("1: ldxr x11, [x10]; cbnz x11, 2f; stxr w12, x11, [x10]; cbnz w12, 1b; 2:"), 2);
}

static void exceptions_count_their_handlers(void)
{
    /* SVC retires, and an instruction that faults does not. */
    EXPECT(INSTRUCTIONS_IN("adr x13, 1f; svc #0; 1:"), 2 + 5);
    EXPECT(INSTRUCTIONS_IN("adr x13, 1f; brk #1; 1:"), 1 + 5);
    EXPECT(INSTRUCTIONS_IN("msr daifclr, #2; adr x13, 1f; udf #0; 1: str x14, [x10]; msr daifset, #2"), 4 + 5);
    EXPECT(value & IRQ_MASK, 0);
}

static void ticks_wait_for_wfi(void)
{
    timer_once(1000);
    EXPECT(INSTRUCTIONS_IN("msr daifclr, #2\n" LOOP "; msr daifset, #2"), 3 + 5 * ROUNDS);
    /* This one is so far off that the wait is broken by the VMM's look for a dead guest. */
    timer_once(450000000);
    EXPECT(INSTRUCTIONS_IN("mov x12, #0; wfi; msr daifclr, #2; isb; msr daifset, #2; str x12, [x10]"), 6 + 7);
    EXPECT(value, 1);
}

static void levels_are_told_apart(void)
{
    write_register("pmevtyper0_el0", NOT_AT_EL1 | INST_RETIRED);
    write_register("pmevcntr0_el0", 0);
    EXPECT(MEASURE("adr x11, 2f; msr elr_el1, x11; msr spsr_el1, xzr; eret; 2:\n" LOOP "; svc #0"), 2 + 5 * ROUNDS);
}

static void note_overflow(struct frame *frame)
{
    write_register("pmovsclr_el0", 1);
    seen = frame->pc;
}

static void interrupts_after_exactly_n(void)
{
    set_handler(PMU_INTERRUPT, note_overflow);
    write_register("pmintenset_el1", 1);
    write_register("pmevcntr0_el0", (uint32_t)-100);
    enable_interrupts();
    MEASURE("adr x11, 1f; str x11, [x10]; 1: .rept 150; nop; .endr");
    disable_interrupts();
    EXPECT((seen - value) / 4, 100 - OVERHEAD - 2);
}

int main(void)
{
    write_register("pmevtyper0_el0", INST_RETIRED);
    write_register("pmcr_el0", 1);
    plain_instructions();
    loads_and_stores();
    the_guest_keeps_its_own_mask();
    exclusive_stores_succeed();
    interrupts_after_exactly_n();

    set_handler(TIMER_INTERRUPT, note_overflow);
    enter_el0();
    leave_el0();
    write_register("vbar_el1", short_vectors);
    isb();
    exceptions_count_their_handlers();
    ticks_wait_for_wfi();
    levels_are_told_apart();
    return failures;
}
