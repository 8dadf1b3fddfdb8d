/* Linked at zero, with its code first. */

PHDRS {
    all PT_LOAD FLAGS(7);
}

SECTIONS {
    .text : { *(.text) } :all
    /DISCARD/ : { *(.interp .dynamic .dynsym .dynstr .hash .gnu.hash .note.*) }
}
