/* The ways into a bare-metal 32-bit Arm guest: its start, its second vCPU's, and its exceptions. */

/* Device memory, then write-back cached memory. */
#define MAIR0 0xff00
/* Long descriptors, and cached, inner shareable walks. */
#define TTBCR (1 << 31 | 1 << 8 | 1 << 10 | 3 << 12)
#define SCTLR_MMU_AND_CACHES (1 << 0 | 1 << 2 | 1 << 12)
#define SUPERVISOR_MODE 0x13

#define STACK_SIZE 65536
/* From `enum vector`. */
#define UNDEFINED_INSTRUCTION 32
#define SUPERVISOR_CALL 34
#define OTHER_EXCEPTION 35

.macro function name
    .globl \name
    .type \name, %function
\name:
.endm

.macro end name
    .size \name, . - \name
.endm

    .syntax unified
    .arm
    .text

function _start
    mov fp, #0
    ldr sp, =.Lfirst_stack
    mov r0, r2
    bl fill_map
    bl set_up_cpu
    bl first_cpu_main
end _start

/* It touches no memory until its caches are on, since the first vCPU's are. */
function second_cpu_start
    mov fp, #0
    ldr sp, =.Lsecond_stack
    bl set_up_cpu
    bl second_cpu_main
end second_cpu_start

function set_up_cpu
    ldr r2, =vectors
    mcr p15, 0, r2, c12, c0, 0 /* VBAR */
    mov r2, #MAIR0
    mcr p15, 0, r2, c10, c2, 0
    ldr r2, =TTBCR
    mcr p15, 0, r2, c2, c0, 2
    ldr r2, =gigabytes
    mov r3, #0
    mcrr p15, 0, r2, r3, c2 /* TTBR0 */
    mcr p15, 0, r3, c8, c7, 0 /* TLBIALL */
    dsb
    isb
    mrc p15, 0, r2, c1, c0, 0
    ldr r3, =SCTLR_MMU_AND_CACHES
    orr r2, r2, r3
    mcr p15, 0, r2, c1, c0, 0
    isb
    bx lr
end set_up_cpu

function call_psci
    hvc #0
    bx lr
end call_psci

/* The quotient goes back in r0 and r1, and the remainder in r2 and r3. */
.macro division name, worker
function \name
    push {r4, lr}
    sub sp, sp, #16
    add r4, sp, #8
    str r4, [sp]
    bl \worker
    ldrd r2, r3, [r4]
    add sp, sp, #16
    pop {r4, pc}
end \name
.endm

    division __aeabi_uldivmod, divide
    division __aeabi_ldivmod, divide_signed

    .balign 32
function vectors
    b .
    b .Lundefined
    b .Lsupervisor_call
    b .Lprefetch_abort
    b .Ldata_abort
    b .
    b .Linterrupt
    b .

/* Every handler runs in Supervisor mode. The link register is `ahead` of `struct frame`'s pc. */
.macro vector label, ahead, dispatcher, number=0
\label:
    sub lr, lr, #\ahead
    srsdb sp!, #SUPERVISOR_MODE
    cps #SUPERVISOR_MODE
    push {r0-r12, lr}
    mov r1, #\number
    ldr r2, =\dispatcher
    b exception_entry
.endm

    vector .Lundefined, 4, dispatch_exception, UNDEFINED_INSTRUCTION
    vector .Lsupervisor_call, 0, dispatch_exception, SUPERVISOR_CALL
    vector .Lprefetch_abort, 4, dispatch_prefetch_abort
    vector .Ldata_abort, 8, dispatch_exception, OTHER_EXCEPTION
    vector .Linterrupt, 4, dispatch_interrupt
end vectors

function exception_entry
    mov r0, sp
    mov r4, sp
    bic sp, sp, #7
    blx r2
    mov sp, r4
    pop {r0-r12, lr}
    rfeia sp!
end exception_entry

    .ltorg

    .bss
    .balign 8
    .skip STACK_SIZE
.Lfirst_stack:
    .skip STACK_SIZE
.Lsecond_stack:

    .section .note.GNU-stack, "", %progbits
