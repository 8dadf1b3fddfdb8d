/* Calls main(EAX, EBX) in 32-bit mode, and exits with its result.
 *
 * With PAE, the first large page is mapped at 0 and at 3 GiB. */

#include "headers.h"

    .globl _start
_start:
#ifdef PAE
    mov $root, %ecx
    mov %ecx, %cr3
    mov $0x20, %ecx             /* PAE */
    mov %ecx, %cr4
    mov %cr0, %ecx
    bts $31, %ecx
    mov %ecx, %cr0
#endif
    mov $stack_top, %esp
    push %ebx
    push %eax
    call main
    out %al, $0xf4

#ifdef PAE
    .balign 4096
directory:
    .quad 0x83
    .fill 511, 8
root:
    .long directory + 1, 0, 0, 0, 0, 0, directory + 1, 0
#endif

    .bss
    .skip 16384
stack_top:
