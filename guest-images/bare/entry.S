/* The ways into a bare-metal guest: its start, its interrupts, and its second vCPU's start. */

    .text

    .globl _start
    .type _start, @function
_start:
    .cfi_startproc
    /* Both kinds of unwinder are told that the stack ends here. */
    .cfi_undefined rip
    xor %ebp, %ebp
    and $-16, %rsp
    call main
    mov %eax, %edi
    call exit_guest
    .cfi_endproc
    .size _start, . - _start

/*
 * One 16-byte stub for each vector. It pushes an error code where the CPU does not (Intel SDM
 * volume 3, "Exception and Interrupt Reference"), so that every `struct frame` looks the same.
 */
#define PUSHES_ERROR_CODE(v) (v == 8 || (v >= 10 && v <= 14) || v == 17 || v == 21)

    .balign 16
    .globl interrupt_stubs
    .type interrupt_stubs, @function
interrupt_stubs:
    .set vector, 0
    .rept 256
    .balign 16
    .ifeq PUSHES_ERROR_CODE(vector)
    push $0
    .endif
    push $vector
    jmp interrupt_entry
    .set vector, vector + 1
    .endr
    .size interrupt_stubs, . - interrupt_stubs

/* The CPU aligns the stack to 16 bytes, and the frame's 22 words keep it so for the call. */
    .type interrupt_entry, @function
interrupt_entry:
    .irp register, rax, rcx, rdx, rbx, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15
    push %\register
    .endr
    mov %rsp, %rdi
    cld
    call dispatch_interrupt
    .irp register, r15, r14, r13, r12, r11, r10, r9, r8, rdi, rsi, rbp, rbx, rdx, rcx, rax
    pop %\register
    .endr
    add $16, %rsp
    iretq
    .size interrupt_entry, . - interrupt_entry

/*
 * A start-up IPI leaves a vCPU in real mode, at a copy of this. It turns on protection and paging
 * at once, which leads straight to long mode (Intel SDM volume 3, "Initializing IA-32e Mode").
 */
#define CR0_PG_PE 0x80000001
#define CR4_PAE 0x20
#define IA32_EFER 0xc0000080
#define EFER_LME 0x100

    .data
    .code16
    .globl trampoline, trampoline_cr3, trampoline_end
trampoline:
    lgdtl %cs:.Lgdt_pointer - trampoline
    mov %cs:trampoline_cr3 - trampoline, %eax
    mov %eax, %cr3
    mov $CR4_PAE, %eax
    mov %eax, %cr4
    mov $IA32_EFER, %ecx
    rdmsr
    or $EFER_LME, %eax
    wrmsr
    mov $CR0_PG_PE, %eax
    mov %eax, %cr0
    ljmpl $0x08, $second_cpu_start
trampoline_cr3:
    .long 0
.Lgdt_pointer:
    .word 3 * 8 - 1
    .long gdt
trampoline_end:
    .code64

    .text
    .type second_cpu_start, @function
second_cpu_start:
    .cfi_startproc
    .cfi_undefined rip
    mov $0x10, %eax
    mov %eax, %ss
    mov %eax, %ds
    mov %eax, %es
    mov $.Lsecond_stack_top, %esp
    xor %ebp, %ebp
    call second_cpu_main
    .cfi_endproc
    .size second_cpu_start, . - second_cpu_start

    .bss
    .balign 16
    .skip 16384
.Lsecond_stack_top:

    .section .note.GNU-stack, "", @progbits
