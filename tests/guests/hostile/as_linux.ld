/* Added to link.ld: a banner in Linux's part of the address space makes a guest count as Linux. */

PHDRS {
    banner PT_LOAD FLAGS(4);
}

SECTIONS {
    .banner 0xffffffff81000000 : AT(16M) { *(.banner) } :banner
}
