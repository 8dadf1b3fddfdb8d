//! Reads a guest from outside: images, page tables, symbols.
