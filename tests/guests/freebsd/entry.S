/* Entry code that keeps to FreeBSD's conventions: it has no sizes, links no frame, and calls C with
 * a trapframe on top of the stack. */

#define TF_RBP 64
#define TF_RIP 152
#define TF_CS 160
#define TF_RSP 176
#define TF_SS 184
#define TF_SIZE 192

    .section .interp, "a"
    .asciz "/none"

    .text
    .globl btext, Xill, Xfast_syscall, Xfast_syscall32, user_main
btext:
    mov 4(%rsp), %edi
    mov 8(%rsp), %esi
    mov $first_stack, %rsp
    xor %ebp, %ebp
    call start

/* It returns past the UD2. */
Xill:
    sub $TF_RIP, %rsp
    mov %rbp, TF_RBP(%rsp)
    call trap
    add $TF_RIP, %rsp
    addq $2, (%rsp)
    iretq

Xfast_syscall:
    mov %rsp, %rax
    mov $second_stack - TF_SIZE, %rsp
    mov %rcx, TF_RIP(%rsp)
    movq $0x43, TF_CS(%rsp)
    mov %rax, TF_RSP(%rsp)
    movq $0x3b, TF_SS(%rsp)
    mov %rbp, TF_RBP(%rsp)
    call amd64_syscall
Xfast_syscall32:
    ud2

user_main:
    syscall

    .bss
    .balign 16
    .skip 8192
first_stack:
    .skip 8192
second_stack:
