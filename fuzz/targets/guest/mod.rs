//! What the targets that read a guest share: writers of kernel files, and a memory to damage.

#![allow(dead_code, reason = "each target uses a part")]

pub mod files;
#[path = "../../../introspect/tests/introspect/build/kallsyms.rs"]
pub mod kallsyms;
pub mod memory;

use tprof_introspect::symbols::SymbolTable;

/// Where x86-64 Linux links its text.
pub const TEXT: u64 = 0xffff_ffff_8100_0000;
/// Where [`kallsyms::write`] expects its arrays.
pub const RODATA: u64 = TEXT + 0x100;
pub const BANNER: &[u8] = b"Linux version 6.1.0 (nobody@nowhere) #1\n\0";

/// Checks that no two functions overlap, and that each is found at both its ends.
pub fn check_table(table: &SymbolTable) {
    for symbol in table.iter() {
        assert_eq!(table.lookup(symbol.start), Some(symbol));
        assert_eq!(table.lookup(symbol.start + (symbol.size - 1)), Some(symbol));
    }
}

pub fn check_message(error: impl ToString) {
    let message = error.to_string();
    assert!(!message.contains(char::is_control), "{message:?}");
}
