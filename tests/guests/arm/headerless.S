/* Position-independent, with no header. It reports the PMU's counters as kvm-unit-tests report a
 * status: doubled, plus one, on the console. */

#define CONSOLE 0x09000000
#define PSCI_SYSTEM_OFF 0x84000008

    .text
    .globl _start
    .type _start, %function
_start:
    bl spin
    mov x1, #CONSOLE
    adr x2, text
1:  ldrb w3, [x2], #1
    cbz w3, 2f
    strb w3, [x1]
    b 1b
2:  mrs x3, pmcr_el0
    ubfx x3, x3, #11, #5
    lsl x3, x3, #1
    add x3, x3, #'1'
    strb w3, [x1]
    ldr x0, =PSCI_SYSTEM_OFF
    hvc #0
    b .
    .size _start, . - _start

    .type spin, %function
spin:
    mov x0, #0x4000000
1:  subs x0, x0, #1
    b.ne 1b
    ret
    .size spin, . - spin

    .ltorg
text:
    .asciz "EXIT: STATUS="
