/* Goes from 32-bit mode to long mode, calls main, and exits with its result.
 *
 * The first 2 MiB are mapped at 0, at 0xffff800000000000 and at 0xffffffff80000000. */

#include "headers.h"

    .code32
    .globl _start
_start:
    mov $level_4, %eax
    mov %eax, %cr3
    mov $0x20, %eax             /* PAE */
    mov %eax, %cr4
    mov $0xc0000080, %ecx       /* EFER */
    rdmsr
    bts $8, %eax
    wrmsr
    mov %cr0, %eax
    bts $31, %eax
    mov %eax, %cr0
    lgdt gdt_pointer
    ljmp $8, $1f

    .code64
1:  movabs $start64, %rax
    jmp *%rax

gdt:
    .quad 0, 0x00af9b000000ffff
gdt_pointer:
    .word 15
    .long gdt

    .balign 4096
level_4:
    .quad level_3 + 3
    .fill 255, 8
    .quad level_3 + 3
    .fill 254, 8
    .quad level_3 + 3
level_3:
    .quad level_2 + 3
    .fill 509, 8
    .quad level_2 + 3, 0
level_2:
    .quad 0x83
    .fill 511, 8

    .text
start64:
    .cfi_startproc
    .cfi_undefined rip
    lea stack_top(%rip), %rsp
    call main
    out %al, $0xf4
    .cfi_endproc

    .bss
    .balign 16
    .skip 16384
stack_top:
