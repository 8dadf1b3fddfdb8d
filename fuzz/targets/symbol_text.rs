//! Listings: any bytes give a sound table or a message, and order and spelling change no name.

#![no_main]

mod guest;

use guest::{TEXT, check_message, check_table};
use tprof_introspect::symbols::SymbolTable;
use tprof_introspect::symbols::file::{Identity, SymbolFile};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // Those are another target's.
    if bytes.starts_with(b"\x7fELF") {
        return;
    }
    let Some(table) = read(bytes, Vec::new()) else { return };
    if let Some(mut slid) = read(bytes, vec![("_text", TEXT)]) {
        slid.add(&table);
        check_table(&slid);
    }
    let Ok(text) = str::from_utf8(bytes) else { return };
    let lines: Vec<_> = text.lines().rev().collect();
    let other = format!("\u{feff}{}", lines.join("\r\n\r\n"));
    let other = read(other.as_bytes(), Vec::new()).unwrap();
    assert!(table.iter().eq(other.iter()));
    for symbol in table.landmarks() {
        assert_eq!(table.address_of(symbol.name), other.address_of(symbol.name));
    }
});

fn read(bytes: &[u8], landmarks: Vec<(&str, u64)>) -> Option<SymbolTable> {
    let table = SymbolFile::parse(bytes).and_then(|it| it.fit(&Identity::new(&[], landmarks)));
    table.map_err(check_message).inspect(check_table).ok()
}
