/* The ways in that a guest offers, in assembly. Each leads to _start. */

#ifdef PVH
    .section .note.Xen, "a", @note
    .balign 4
    .long 4, 4, 18              /* XEN_ELFNOTE_PHYS32_ENTRY */
    .asciz "Xen"
    .long _start
#endif

    .section .boot, "awx"

#ifdef MULTIBOOT                /* Its value is the header's flags. */
header:
    .long 0x1badb002, MULTIBOOT, -(0x1badb002 + MULTIBOOT)
    .long header, header, 0, image_end, _start
#endif

#ifdef MULTIBOOT_2
    .balign 8
    .long 0xe85250d6, 0, 24, 0x100000000 - (0xe85250d6 + 24)
    .long 0, 8                  /* The last tag. */
#endif
