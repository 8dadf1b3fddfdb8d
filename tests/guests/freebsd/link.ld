/* Linked where FreeBSD's kernel is, and like it with a dynamic linker's name. */

ENTRY(btext)

PHDRS {
    interp PT_INTERP;
    all PT_LOAD FLAGS(7);
}

SECTIONS {
    . = 0xffffffff80200000;
    .interp : { *(.interp) } :all :interp
    .text : { *(.text .text.*) } :all
    .data : { *(.rodata .rodata.* .data .data.*) }
    .bss : { *(.bss .bss.* COMMON) }

    /DISCARD/ : { *(.comment .note.* .eh_frame) }
}
