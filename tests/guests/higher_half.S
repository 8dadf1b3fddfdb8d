/* Linked at -2 GiB and loaded at 2 MiB. It reads its status through its virtual address. */
    .globl _start
    .type _start, @function
_start:
    push %rax
    movabs $status, %rax
    mov (%rax), %al
    out %al, $0xf4
status:
    .byte 7
