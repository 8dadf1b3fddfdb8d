/*
 * Functions that are awkward to put a breakpoint on. Each must still give its result, or the guest
 * ends with the number of the line that saw otherwise.
 */
#include "runtime.h"

#define FUNCTION(name, code) \
    uint64_t name(uint64_t, const uint32_t *); \
    __asm__(".text; .balign 16; .type " #name ", @function\n" #name ": " code \
            "\n.size " #name ", . - " #name)

/* An interrupt finds it behind its first instruction, which has one byte. */
FUNCTION(waits, "hlt; mov $7, %eax; ret");

/* Their second bytes are the ports of the PIT, the speaker, the PIC, the run's end and a quirk. */
FUNCTION(port_40, "push %rbx; movzbl %dil, %eax; pop %rbx; ret");
FUNCTION(port_41, "push %rbx; push %r12; pop %r12; pop %rbx; mov %edi, %eax; ret");
FUNCTION(port_61, "push $0x61; pop %rax; ret");
FUNCTION(port_21, "push %rdi; and %edi, %edi; pop %rax; ret");
FUNCTION(port_f4, "push $-0xc; pop %rax; ret");
FUNCTION(port_7e, "mov 4(%rsi), %edi; mov %edi, %eax; ret");

/* It clears the upper half. */
FUNCTION(narrows, "mov %edi, %edi; mov %rdi, %rax; ret");
FUNCTION(uses_a_port, "out %al, $0x80; mov %edi, %eax; ret");

/* The guest replaces it, and then says 2. */
FUNCTION(rewritten, "push $1; pop %rax; ret");

/* Skips a faulting instruction of two bytes. */
FUNCTION(on_fault, "add $8, %rsp; addq $2, (%rsp); iretq");

#define CHECK(condition) ((condition) ? (void)0 : exit_guest(__LINE__))

enum { GENERAL_PROTECTION = 13, TIMER = 0x30, ROUNDS = 3, IA32_PMC0 = 0xc1 };

static volatile unsigned begun;

__attribute__((noipa)) void begin(void)
{
    begun = 1;
}

static void on_timer(struct frame *frame)
{
    if (frame->rip == (uintptr_t)waits + 1)
        begin();
    apic_eoi();
}

/* With a PMU model, whose trap is then on the handler. */
static void fault(void)
{
    struct __attribute__((packed)) {
        uint16_t limit, (*gates)[8];
    } idt;
    __asm__ volatile("sidt %0" : "=m"(idt));
    idt.gates[GENERAL_PROTECTION][0] = (uintptr_t)on_fault;
    idt.gates[GENERAL_PROTECTION][3] = (uintptr_t)on_fault >> 16;
    rdmsr(IA32_PMC0);
    __asm__ volatile("mov %0, %%ds" : : "a"(0x1230) : "memory");
}

int main(void)
{
    static const uint32_t words[] = {8, 9};
    set_handler(TIMER, on_timer);
    apic_enable(X2APIC);
    apic_timer_start(TIMER, 20000000);
    enable_interrupts();
    while (!begun)
        CHECK(waits(0, 0) == 7);

    for (unsigned round = 0; round < ROUNDS; round++) {
        CHECK(waits(0, 0) == 7);
        CHECK(port_40(0x1234, 0) == 0x34);
        CHECK(port_41(5, 0) == 5);
        CHECK(port_61(0, 0) == 0x61);
        CHECK(port_21(6, 0) == 6);
        CHECK(port_f4(0, 0) == -0xcull);
        CHECK(port_7e(0, words) == 9);
        CHECK(narrows(0x500000004, 0) == 4);
        CHECK(uses_a_port(3, 0) == 3);
    }
    disable_interrupts();

    CHECK(rewritten(0, 0) == 1);
    *(volatile uint16_t *)(uintptr_t)rewritten = 0x026a;
    CHECK(rewritten(0, 0) == 2);

    /* If begin() had a breakpoint, that is gone, and this `out %eax, $0x80; ret` is not one. */
    *(volatile uint32_t *)(uintptr_t)begin = 0xc380e7;
    begin();
    if (cpuid(0xa, 0).eax)
        fault();
    return 0;
}
