/* The ways into a bare-metal arm64 guest: its start, its second vCPU's, and its exceptions. */

/* Device memory, then write-back cached memory. */
#define MAIR 0xff00
/* 32-bit addresses in TTBR0 alone, a 4 KiB granule, and cached, inner shareable walks. */
#define TCR (32 | 1 << 8 | 1 << 10 | 3 << 12 | 1 << 23 | 2 << 30)
/* The bits that Armv8.0 reserves as ones, and the MMU and both caches. */
#define SCTLR (0x30d00800 | 1 << 0 | 1 << 2 | 1 << 12)

#define STACK_SIZE 65536
/* `struct frame`, and where its last fields are. */
#define FRAME_SIZE (34 * 8)
#define FRAME_LR (30 * 8)
#define FRAME_PC (32 * 8)

.macro function name
    .globl \name
    .type \name, %function
\name:
.endm

.macro end name
    .size \name, . - \name
.endm

.macro use_stack top
    ldr x9, =\top
    mov sp, x9
.endm

    .text

function _start
    .cfi_startproc
    /* Both kinds of unwinder are told that the stack ends here. */
    .cfi_undefined x30
    mov x29, #0
    use_stack .Lfirst_stack
    bl fill_map
    bl set_up_cpu
    bl first_cpu_main
    .cfi_endproc
end _start

/* It touches no memory until its caches are on, since the first vCPU's are. */
function second_cpu_start
    .cfi_startproc
    .cfi_undefined x30
    mov x29, #0
    use_stack .Lsecond_stack
    bl set_up_cpu
    bl second_cpu_main
    .cfi_endproc
end second_cpu_start

function set_up_cpu
    adr x9, vectors
    msr vbar_el1, x9
    mov x9, #MAIR
    msr mair_el1, x9
    ldr x9, =TCR
    msr tcr_el1, x9
    ldr x9, =gigabytes
    msr ttbr0_el1, x9
    tlbi vmalle1
    dsb sy
    isb
    ldr x9, =SCTLR
    msr sctlr_el1, x9
    isb
    ret
end set_up_cpu

function call_psci
    hvc #0
    ret
end call_psci

/* EL0 takes over the stack, and exceptions get one of their own. */
function enter_el0
    stp x29, x30, [sp, #-16]!
    bl open_map_to_el0
    ldp x29, x30, [sp], #16
    mrs x9, daif
    msr daifset, #2
    msr spsr_el1, x9
    msr elr_el1, x30
    mov x9, sp
    msr sp_el0, x9
    use_stack .Lstack_from_el0
    eret
end enter_el0

function leave_el0
    svc #0xffff
    mrs x9, sp_el0
    mov sp, x9
    ret
end leave_el0

    .ltorg

.macro vector dispatcher
    .balign 128
    sub sp, sp, #FRAME_SIZE
    stp x0, x1, [sp]
    adr x1, \dispatcher
    b exception_entry
.endm

/* For each of four origins: a synchronous exception, an IRQ, an FIQ and an SError. */
    .balign 2048
function vectors
    .rept 4
    vector dispatch_synchronous
    vector dispatch_interrupt
    vector dispatch_synchronous
    vector dispatch_synchronous
    .endr
end vectors

.macro other_registers instruction
    .irp n, 2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29
    \instruction x\n, [sp, #\n * 8]
    .endr
.endm

function exception_entry
    other_registers str
    mrs x2, esr_el1
    stp x30, x2, [sp, #FRAME_LR]
    mrs x2, elr_el1
    mrs x3, spsr_el1
    stp x2, x3, [sp, #FRAME_PC]
    mov x0, sp
    /* A frame record, so that a stack leads on into the interrupted code. */
    stp x29, x2, [sp, #-16]!
    mov x29, sp
    blr x1
    add sp, sp, #16
    ldp x2, x3, [sp, #FRAME_PC]
    msr elr_el1, x2
    msr spsr_el1, x3
    other_registers ldr
    ldr x30, [sp, #FRAME_LR]
    ldp x0, x1, [sp]
    add sp, sp, #FRAME_SIZE
    eret
end exception_entry

    .bss
    .balign 16
    .skip STACK_SIZE
.Lfirst_stack:
    .skip STACK_SIZE
.Lsecond_stack:
    .skip STACK_SIZE
.Lstack_from_el0:

    .section .note.GNU-stack, "", %progbits
