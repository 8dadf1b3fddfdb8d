/* A bzImage with no Linux in it (Documentation/arch/x86/boot.rst). It spins for 2^28 ticks of the
 * TSC, of which a wait for the host's core counts little, and crashes. */

    .org 0x1f1
    .byte 1                     /* setup_sects */
    .org 0x1f4
    .long (end - body) / 16     /* syssize */
    .org 0x1fe
    .word 0xaa55
    .org 0x202
    .ascii "HdrS"
    .word 0x020c
    .org 0x211
    .byte 1                     /* loadflags: LOADED_HIGH */
    .org 0x214
    .long 1 << 20               /* code32_start */
    .org 0x22c
    .long 0x7fffffff            /* initrd_addr_max */
    .org 0x236
    .word 1                     /* xloadflags: XLF_KERNEL_64 */
    .long 2047                  /* cmdline_size */
    .org 0x258
    .quad 1 << 20               /* pref_address */
    .long end - body            /* init_size */

    .org 0x400
body:
    .org body + 0x200           /* The 64-bit entry. */
    mov $1 << 8, %ecx
1:  rdtsc
    mov %eax, %ebx
2:  rdtsc
    sub %ebx, %eax
    cmp $1 << 20, %eax
    jb 2b
    loop 1b
    ud2
    .balign 16
end:
