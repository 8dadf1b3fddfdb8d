/* A bare-metal Arm guest: at the start of RAM, with virtual addresses equal to physical ones. */

ENTRY(_start)

PHDRS {
    text PT_LOAD FLAGS(5);
    data PT_LOAD FLAGS(6);
    note PT_NOTE FLAGS(4);
}

SECTIONS {
    . = 0x40000000;
    .text : { *(.text .text.*) } :text
    .note.gnu.build-id : { *(.note.gnu.build-id) } :text :note
    .rodata : { *(.rodata .rodata.*) } :text
    .eh_frame_hdr : { *(.eh_frame_hdr) }
    .eh_frame : { KEEP(*(.eh_frame)) }

    /* EL1 cannot execute what EL0 can write, so code and data share no block of the map. */
    . = 0x40200000;
    .data : { *(.data .data.*) } :data
    .bss : { *(.bss .bss.* COMMON) }

    /DISCARD/ : { *(.comment .note.gnu.property .ARM.exidx*) }
}
