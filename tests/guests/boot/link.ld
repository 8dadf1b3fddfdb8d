/* A kernel that is loaded at 1 MiB and linked BASE higher, but for its start-up code. */

ENTRY(_start)

PHDRS {
    boot PT_LOAD FLAGS(7);
    rest PT_LOAD FLAGS(7);
    note PT_NOTE FLAGS(4);
}

SECTIONS {
    . = 1M;
    .boot : { *(.boot) } :boot
    .note : { *(.note.Xen) } :boot :note

    . = ALIGN(4K) + BASE;
    .text : AT(ADDR(.text) - BASE) { *(.text .text.*) } :rest
    .rodata : { *(.rodata .rodata.*) }
    .eh_frame : { KEEP(*(.eh_frame)) }
    .data : { *(.data .data.*) }
    .bss : { *(.bss .bss.* COMMON) }
    image_end = . - BASE;

    /DISCARD/ : { *(.comment .note.*) }
}
