/* A bare-metal guest: loaded at 1 MiB, with virtual addresses equal to physical ones. */

ENTRY(_start)

PHDRS {
    text PT_LOAD FLAGS(5);
    data PT_LOAD FLAGS(6);
    note PT_NOTE FLAGS(4);
}

SECTIONS {
    . = 1M;
    .text : { *(.text .text.*) } :text
    .note.gnu.build-id : { *(.note.gnu.build-id) } :text :note
    .rodata : { *(.rodata .rodata.*) } :text
    .eh_frame_hdr : { *(.eh_frame_hdr) }
    .eh_frame : { KEEP(*(.eh_frame)) }

    . = ALIGN(4K);
    .data : { *(.data .data.*) } :data
    .bss : { *(.bss .bss.* COMMON) }

    /DISCARD/ : { *(.comment .note.gnu.property) }
}
