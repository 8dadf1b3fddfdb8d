/* clock=exact. Every expected count is that of the assembly beside it. */

#include "driver.h"

enum { ROUNDS = 200, RFLAGS_TF = 1 << 8 };

/* The WRMSR that starts the counter, and the three moves ahead of the one that stops it. */
enum { OVERHEAD = 4 };

/* What counter 0 counts in `body`, which may use the registers that a call may. */
#define MEASURE(select, body) \
    ({ \
        uint32_t msr_ = select_msr(0), low_ = EN | (select), high_ = 0, ecx_ = msr_; \
        __asm__ volatile("wrmsr\n" body "\nmov %3, %%ecx; xor %%eax, %%eax; xor %%edx, %%edx; wrmsr" \
                         : "+c"(ecx_), "+a"(low_), "+d"(high_) \
                         : "b"(msr_) \
                         : "rsi", "rdi", "r8", "r9", "r10", "r11", "memory"); \
        read_counter(); \
    })

#define COUNT(select, body) (write_counter(0), MEASURE(select, body))
#define INSTRUCTIONS_IN(body) (COUNT(OS | USR | INSTRUCTIONS, body) - OVERHEAD)

/* 1 + 7 * ROUNDS instructions. Of the four branches in a round, the JO is never taken. */
#define LOOP \
    "mov $200, %%esi\n" \
    "1: call leaf; xor %%eax, %%eax; jo 1b; nop; dec %%esi; jnz 1b"

__asm__(".text; leaf: ret; .fill 15, 1, 0xcc");

static uint32_t branches(void)
{
    return pmu.intel ? 0xc4 : 0xc2;
}

void known_loop(void)
{
    CHECK_EQUAL(INSTRUCTIONS_IN(LOOP), 1 + 7 * ROUNDS);
    CHECK_EQUAL(COUNT(OS | branches(), LOOP), 4 * ROUNDS);
}

void kinds_of_branch(void)
{
    CHECK_EQUAL(COUNT(OS | pmu.cycles, LOOP), 1 + 7 * ROUNDS + OVERHEAD);
    CHECK_EQUAL(COUNT(USR | INSTRUCTIONS, LOOP), 0);
    CHECK_EQUAL(COUNT(OS | (pmu.intel ? 0x01c4 : 0xd1), LOOP), 2 * ROUNDS);
    CHECK_EQUAL(COUNT(OS | (pmu.intel ? 0x20c4 : 0xc4), LOOP), 3 * ROUNDS - 1);
    CHECK_EQUAL(COUNT(OS | (pmu.intel ? 0x08c4 : 0xc8), LOOP), ROUNDS);
    if (pmu.intel)
        CHECK_EQUAL(COUNT(OS | 0x02c4, LOOP), ROUNDS);
}

/* Six loads, five stores and a prefetch. Two of them are both, and the CALL and RET use the stack. */
#define ACCESSES \
    "mov (%%rsp), %%rsi; push %%rsi; addq $1, (%%rsp); pushq (%%rsp); pop %%rsi; pop %%rsi\n" \
    "lea 8(%%rsp), %%rsi; nopl (%%rsi); prefetcht0 (%%rsi); call leaf; mov %%rsi, -8(%%rsp)"

void kinds_of_instruction(void)
{
    if (!pmu.intel) {
        CHECK_EQUAL(COUNT(OS | 0x27, "push %%rbx; cpuid; cpuid; pop %%rbx"), 2);
        CHECK_EQUAL(COUNT(OS | 0x26, ACCESSES "; clflush (%%rsp)"), 1);
        return;
    }
    CHECK_EQUAL(COUNT(OS | 0x81d0, ACCESSES), 6 + 1);
    CHECK_EQUAL(COUNT(OS | 0x82d0, ACCESSES), 5);
    CHECK_EQUAL(COUNT(OS | 0x83d0, ACCESSES), 6 + 5 - 2 + 1);
    CHECK_EQUAL(COUNT(OS | 0x83d0, LOOP), 2 * ROUNDS);
    CHECK_EQUAL(COUNT(OS | 0x02c0, LOOP), ROUNDS);
    CHECK_EQUAL(COUNT(OS | 0x10c4, LOOP), ROUNDS + 1);
}

/* Handlers of known length. They are reached by gates of their own, not the runtime's. */

volatile uint64_t seen, seen_flags, seen_rip;

__asm__(".text; .balign 16\n"
        "skip_fault:\n" /* 5 instructions. The fault has an error code. */
        "    pushq 24(%rsp); popq seen_flags(%rip); add $8, %rsp; addq $2, (%rsp); iretq\n"
        ".balign 16\n"
        "count_entry:\n" /* 2 instructions */
        "    incq seen(%rip); iretq\n"
        ".balign 16\n"
        "count_tick:\n" /* 10 instructions, the first of one byte. It needs the x2APIC. */
        "    push %rcx; push %rax; mov $0x80b, %ecx; xor %eax, %eax; xor %edx, %edx; wrmsr\n"
        "    pop %rax; pop %rcx; incq seen(%rip); iretq\n"
        ".balign 16\n"
        "count_syscall:\n" /* 2 instructions */
        "    mov %r11, seen_flags(%rip); sysretq\n");

extern const char skip_fault[], count_entry[], count_tick[], count_syscall[];

static void set_gate(uint8_t vector, const char *handler)
{
    struct __attribute__((packed)) {
        uint16_t limit, (*gates)[8];
    } idt;
    set_handler(vector, 0);
    __asm__ volatile("sidt %0" : "=m"(idt));
    idt.gates[vector][0] = (uintptr_t)handler;
    idt.gates[vector][3] = (uintptr_t)handler >> 16;
    seen = 0;
}

char buffer[1100];
uint64_t value;

void awkward_instructions(void)
{
    CHECK_EQUAL(INSTRUCTIONS_IN("mov $buffer, %%edi; mov $1100, %%ecx; rep stosb; rep stosb"), 4);
    CHECK_EQUAL(INSTRUCTIONS_IN("sti; nop; cli; sti; cli; pause; rdtsc"), 7);
    CHECK_EQUAL(INSTRUCTIONS_IN("push %%rbx; xor %%eax, %%eax; cpuid; pop %%rbx"), 4);
    CHECK_EQUAL(INSTRUCTIONS_IN("mov %%ss, %%eax; mov %%eax, %%ss; nop; nop"), 4);
    CHECK_EQUAL(INSTRUCTIONS_IN("mov $3, %%ecx; 1: loop 1b"), 4);
    CHECK_EQUAL(INSTRUCTIONS_IN("lfence; mfence; sfence; nop; endbr64; endbr32; nop; nop"), 8);
    CHECK_EQUAL(INSTRUCTIONS_IN("swapgs; swapgs; lfence; jmp 1f; nop; 1: nop"), 5);
    /* Ports and addresses that the VMM serves, and ones that KVM does. */
    CHECK_EQUAL(INSTRUCTIONS_IN("in $0x71, %%al; out %%al, $0x80; in $0x21, %%al; out %%al, $0x21"), 4);
    CHECK_EQUAL(INSTRUCTIONS_IN("mov $0xd0000000, %%esi; mov (%%rsi), %%eax; mov %%eax, (%%rsi)"), 3);
    CHECK_EQUAL(INSTRUCTIONS_IN("mov $0xfec00000, %%esi; mov (%%rsi), %%eax; mov %%eax, (%%rsi)"), 3);
    CHECK_EQUAL(INSTRUCTIONS_IN("rdmsr; mov $0x1b, %%ecx; rdmsr"), 3);
    /* RDPMC sees the WRMSR and the two before itself. */
    CHECK_EQUAL(INSTRUCTIONS_IN("nop; xor %%ecx, %%ecx; rdpmc; mov %%rax, value"), 4);
    CHECK_EQUAL(value, 3);
    CHECK_EQUAL(INSTRUCTIONS_IN("pushfq; popq value; pushfq; popfq; nop"), 5);
    CHECK_EQUAL(value & RFLAGS_TF, 0);
}

void faults_count_only_their_handler(void)
{
    set_gate(GENERAL_PROTECTION, skip_fault);
    CHECK_EQUAL(INSTRUCTIONS_IN("mov $0x1230, %%eax; mov %%eax, %%ds; nop"), 2 + 5);
    CHECK_EQUAL(seen_flags & RFLAGS_TF, 0);
    CHECK_EQUAL(INSTRUCTIONS_IN("mov $99, %%ecx; rdpmc; nop"), 2 + 5);
    /* The other vendor's counter. */
    value = pmu.intel ? AMD_CTR0 : IA32_PMC0;
    CHECK_EQUAL(INSTRUCTIONS_IN("mov value, %%ecx; rdmsr; nop"), 2 + 5);
}

void ticks_wait_for_a_halt(void)
{
    set_gate(TIMER, count_tick);
    apic_timer_start(TIMER, 200000);
    CHECK_EQUAL(INSTRUCTIONS_IN("sti\n" LOOP "; cli"), 3 + 7 * ROUNDS);
    CHECK_EQUAL(seen, 0);
    CHECK_EQUAL(INSTRUCTIONS_IN("sti; hlt; hlt; cli"), 4 + 2 * 10);
    CHECK_EQUAL(seen, 2);
    apic_timer_stop();
    __asm__ volatile("sti; nop; pause; cli" : : : "rdx", "memory");

    /* This tick is still far off at the HLT. */
    seen = 0;
    apic_timer_once(TIMER, 50000000);
    CHECK_EQUAL(INSTRUCTIONS_IN("sti; hlt; cli"), 3 + 10);
    CHECK_EQUAL(seen, 1);
}

/* Reference cycles, and the TSC meanwhile, are one for each instruction. */
void reference_cycles_keep_to_the_tsc(void)
{
    extern uint64_t value;
    uint64_t cycles = COUNT(OS | 0x013c, "nop; rdtsc; mov %%eax, %%edi\n" LOOP
                                         "; rdtsc; sub %%edi, %%eax; mov %%rax, value");
    CHECK_EQUAL(cycles, 7 + 7 * ROUNDS + OVERHEAD);
    CHECK_EQUAL(value, 3 + 7 * ROUNDS);

    /* But a halt takes its real time. */
    set_gate(TIMER, count_tick);
    uint64_t before = rdtsc();
    apic_timer_once(TIMER, 50000000);
    COUNT(OS | 0x013c, "sti; hlt; cli; rdtsc; mov %%eax, value; mov %%edx, value + 4");
    CHECK(value - before >= 49 * millisecond, value - before);
}

/* KVM has a fast path for these two registers. Each write must count once, and take effect. */
void deadlines_and_ipis(void)
{
    enum { DEADLINE_MODE = 2 << 17, HAS_DEADLINE = 1 << 24 };
    set_gate(TIMER, count_tick);
    /* Vector 0x30 to APIC 0, three times, which merge. */
    CHECK_EQUAL(INSTRUCTIONS_IN("mov $0x830, %%ecx; mov $0x30, %%eax; wrmsr; wrmsr; wrmsr\n"
                                "sti; hlt; cli"),
                8 + 10);
    CHECK_EQUAL(seen, 1);

    CHECK(cpuid(1, 0).ecx & HAS_DEADLINE, 0);
    apic_write(APIC_LVT_TIMER, DEADLINE_MODE | TIMER);
    value = rdtsc() + 50 * millisecond;
    CHECK_EQUAL(INSTRUCTIONS_IN("mov $0x6e0, %%ecx; mov value, %%eax; mov value + 4, %%edx\n"
                                "wrmsr; wrmsr; wrmsr; sti; hlt; cli"),
                9 + 10);
    CHECK_EQUAL(seen, 2);
    CHECK(rdtsc() >= value, value);
}

void a_spin_gets_its_tick(void)
{
    set_gate(TIMER, count_tick);
    apic_timer_once(TIMER, 1000000);
    INSTRUCTIONS_IN("sti; 1: cmpq $0, seen; je 1b; cli");
}

static void note_overflow(struct frame *frame)
{
    stop_counter();
    seen_rip = frame->rip;
    seen_flags = frame->rflags;
    acknowledge_overflow();
}

/* The number of NOPs that ran ahead of the interrupt. */
static uint64_t nops_before_overflow(uint64_t period)
{
    on_overflow(note_overflow);
    write_counter(-period);
    enable_interrupts();
    MEASURE(OS | INT | INSTRUCTIONS, "movq $1f, value; 1: .fill 150, 1, 0x90");
    disable_interrupts();
    CHECK_EQUAL(overflows[0], 1);
    CHECK_EQUAL(seen_flags & RFLAGS_TF, 0);
    return seen_rip - value;
}

void interrupts_after_exactly_n(void)
{
    CHECK_EQUAL(nops_before_overflow(2), 0);
    CHECK_EQUAL(nops_before_overflow(100), 98);
}

void interrupts_seven_late(void)
{
    CHECK_EQUAL(nops_before_overflow(100), 98 + 7);
}

/* Ring 3 runs `body`, and the INT that leads back. */
#define IN_RING3(body) \
    "mov %%rsp, %%rax; pushq $0x33; push %%rax; pushfq; pushq $0x2b; pushq $9f; iretq\n" \
    "9: " body "; int $0x80"

void rings_are_told_apart(void)
{
    enum { EFER = 0xc0000080, STAR, LSTAR, FMASK = 0xc0000084, SYSCALL_ENABLE = 1 };
    enter_ring3();
    leave_ring3();
    CHECK_EQUAL(COUNT(USR | INSTRUCTIONS, IN_RING3(LOOP)), 1 + 7 * ROUNDS + 1);

    set_gate(0x81, count_entry);
    CHECK_EQUAL(INSTRUCTIONS_IN("int $0x81; nop"), 2 + 2);

    /* SYSRET takes its selectors without a look at the GDT, and the way back replaces them. */
    wrmsr(EFER, rdmsr(EFER) | SYSCALL_ENABLE);
    wrmsr(STAR, 0x1b0008ull << 32);
    wrmsr(LSTAR, (uintptr_t)count_syscall);
    wrmsr(FMASK, RFLAGS_TF);
    CHECK_EQUAL(COUNT(USR | INSTRUCTIONS, IN_RING3("syscall; mov %%r11, value")), 3);
    CHECK_EQUAL((seen_flags | value) & RFLAGS_TF, 0);
    CHECK_EQUAL(rdmsr(FMASK), RFLAGS_TF);
}

/* Linux's Documentation/virt/kvm/x86/msr.rst. Each record starts with its version, or has it at 8. */
enum { KVM_SYSTEM_TIME = 0x4b564d01, KVM_STEAL_TIME = 0x4b564d03 };

__attribute__((aligned(64))) volatile uint32_t clock_record[8], steal_record[16];

/* Writing IA32_TSC_ADJUST has KVM rewrite the clock, as each entry does where the TSC is unstable. */
#define ADJUST_TSC "mov $0x3b, %%ecx; rdmsr; inc %%eax; wrmsr\n"

/* Reads a record between two looks at its version, up to 9 times: 4 instructions and `between`. */
#define READ_RECORD(version, between) \
    "mov $9, %%esi; 1: mov " version ", %%edi\n" between \
    "cmp " version ", %%edi; je 2f; dec %%esi; jnz 1b; 2:"

void kvms_records_can_be_read(void)
{
    wrmsr(KVM_SYSTEM_TIME, (uintptr_t)clock_record | 1);
    wrmsr(KVM_STEAL_TIME, (uintptr_t)steal_record | 1);
    CHECK_EQUAL(INSTRUCTIONS_IN(READ_RECORD("steal_record + 8", "nop\n")), 4 + 1);
    CHECK_EQUAL(INSTRUCTIONS_IN(READ_RECORD("clock_record", ADJUST_TSC)), 4 + 4);

    /* The guest sees its own MSR meanwhile, and afterwards KVM writes both again. */
    INSTRUCTIONS_IN("nop; mov $0x4b564d03, %%ecx; rdmsr; mov %%rax, value; nop");
    CHECK_EQUAL(value, (uintptr_t)steal_record | 1);
    uint32_t clock_version = clock_record[0], steal_version = steal_record[2];
    wrmsr(0x3b, rdmsr(0x3b) + 1);
    read_counter();
    CHECK(clock_record[0] != clock_version, clock_version);
    CHECK(steal_record[2] != steal_version, steal_version);
}

/* It needs the record that the last step set up. Its byte 29 has a bit for "held up". */
void a_long_stretch_is_reported_as_a_delay(void)
{
    set_gate(TIMER, count_tick);
    CHECK_EQUAL(clock_record[7] >> 9 & 1, 0);
    apic_timer_once(TIMER, 1000);
    INSTRUCTIONS_IN("mov $20000, %%esi; sti; 1: dec %%esi; jnz 1b; cli");
    CHECK_EQUAL(seen, 1);
    CHECK_EQUAL(clock_record[7] >> 9 & 1, 1);
}

void sets_its_own_trap_flag(void)
{
    INSTRUCTIONS_IN("pushfq; orq $0x100, (%%rsp); popfq");
}

static volatile bool is_done;

static void fault_again_and_again(void)
{
    for (int i = 0; i < 200; i++)
        load_bad_selector();
    is_done = true;
}

/* The second vCPU is not stepped, and runs into the first one's traps. */
void beside_another_vcpu(void)
{
    set_gate(GENERAL_PROTECTION, skip_fault);
    start_second_cpu(fault_again_and_again);
    do
        CHECK_EQUAL(INSTRUCTIONS_IN("mov $0x1230, %%eax; mov %%eax, %%ds; nop"), 2 + 5);
    while (!is_done);
}

void goes_to_ring3(void)
{
    INSTRUCTIONS_IN(IN_RING3("nop"));
}

/* The entry that maps the 2 MiB at `address`. */
static volatile uint64_t *directory_entry(uintptr_t address)
{
    const uint64_t frame = 0x000ffffffffff000;
    uint64_t table;
    __asm__ volatile("mov %%cr3, %0" : "=r"(table));
    for (int shift = 39; shift > 21; shift -= 9)
        table = ((uint64_t *)(table & frame))[address >> shift & 511];
    return (uint64_t *)(table & frame) + (address >> 21 & 511);
}

static void go_on_in_ring0(struct frame *frame)
{
    frame->rip += 2;
    frame->cs = 0x08;
    frame->ss = 0x10;
}

/* It comes back by a fault, since a KVM that interprets ring 0 has no INT in ring 3. */
static uint64_t read_in_ring3(volatile uint64_t *word)
{
    enum { INVALID_OPCODE = 6 };
    set_handler(INVALID_OPCODE, go_on_in_ring0);
    enter_ring3();
    value = *word;
    __asm__ volatile("ud2" : : : "memory");
    return value;
}

/* A KVM with shadow page tables keeps the old mapping unless it learns of the write. */
void ring3_sees_a_page_table_that_was_written_while_counting(void)
{
    enum { LARGE_PAGE = 2 << 20, FIRST = 8 * LARGE_PAGE, USER_PAGE = 4 };
    volatile uint64_t *first = (uint64_t *)FIRST, *second = (uint64_t *)(FIRST + LARGE_PAGE);
    *directory_entry(FIRST) |= USER_PAGE;
    *first = 1;
    *second = 2;
    CHECK_EQUAL(read_in_ring3(first), 1);
    value = (uintptr_t)directory_entry(FIRST);
    CHECK_EQUAL(INSTRUCTIONS_IN("nop; mov value, %%rsi; addq $0x200000, (%%rsi); invlpg 0x1000000"), 4);
    CHECK_EQUAL(read_in_ring3(first), 2);
}

void rewritten_code_runs_as_it_now_is(void)
{
    /* Each round adds one to the immediate of the instruction after the INC. */
    CHECK_EQUAL(INSTRUCTIONS_IN("xor %%edi, %%edi; mov $10, %%esi; movb $0, 2f + 2\n"
                                "1: incb 2f + 2; 2: add $0, %%edi; dec %%esi; jnz 1b; mov %%rdi, value"),
                4 + 4 * 10);
    CHECK_EQUAL(value, 55);
}

/* The moves and the sum of integers are interpreted, and the floating point between them is not. */
void vectors_pass_between_the_interpreter_and_the_cpu(void)
{
    enum { CR4_OSFXSR = 1 << 9 };
    __asm__ volatile("mov %%cr4, %%rax; or %0, %%rax; mov %%rax, %%cr4" : : "i"(CR4_OSFXSR) : "rax");
    CHECK_EQUAL(INSTRUCTIONS_IN("mov $7, %%esi; movd %%esi, %%xmm1; cvtdq2ps %%xmm1, %%xmm2\n"
                                "mulps %%xmm2, %%xmm2; cvtps2dq %%xmm2, %%xmm2; paddd %%xmm2, %%xmm1"),
                6);
    __asm__ volatile("movq %%xmm1, %0" : "=m"(value));
    CHECK_EQUAL(value, 7 * 7 + 7);
}

enum { ADDITIONS = 20000 };

volatile uint64_t shared_sum;
static volatile uint64_t overflowed_at[2], arrived;

static void note_register(struct frame *frame)
{
    stop_counter();
    overflowed_at[this_cpu()] = frame->rsi;
    acknowledge_overflow();
}

/* The overflow comes with the DEC that leaves ESI at 5,000. One instruction sooner it was 5,001. */
static void add_and_overflow(void)
{
    on_overflow(note_register);
    /* Under Bochs, a vCPU that waits with interrupts off keeps the host's one CPU. */
    enable_interrupts();
    write_counter(-(2 + 3 * (ADDITIONS - 5000) - 1));
    __atomic_fetch_add(&arrived, 1, __ATOMIC_SEQ_CST);
    AWAIT(arrived >= 2);
    MEASURE(OS | INT | INSTRUCTIONS, "mov $20000, %%esi; 1: lock incq shared_sum; dec %%esi; jnz 1b");
    __atomic_fetch_add(&arrived, 1, __ATOMIC_SEQ_CST);
}

void two_vcpus_add_atomically_and_each_overflows_at_its_instruction(void)
{
    start_second_cpu(add_and_overflow);
    add_and_overflow();
    AWAIT(arrived == 4);
    CHECK_EQUAL(shared_sum, 2 * ADDITIONS);
    CHECK_EQUAL(overflowed_at[0], 5000);
    CHECK_EQUAL(overflowed_at[1], 5000);
}
