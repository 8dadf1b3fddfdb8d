//! Listings and perf maps: any bytes give a sound table or a message, and a listing's order and
//! spelling change no name.

#![no_main]

mod guest;

use guest::{TEXT, check_message, check_table};
use tprof_introspect::symbols::SymbolTable;
use tprof_introspect::symbols::file::{Identity, SymbolFile};
use tprof_introspect::user::PerfMap;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // Those are another target's.
    if bytes.starts_with(b"\x7fELF") {
        return;
    }
    perf_map(bytes);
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

fn perf_map(bytes: &[u8]) {
    let [mut whole, mut pieces] = [PerfMap::default(), PerfMap::default()];
    whole.extend(bytes);
    bytes.chunks(7).for_each(|piece| pieces.extend(piece));
    let finished = PerfMap::parse(bytes).unwrap_or_default();
    for address in (0..64).map(|shift| 1 << shift).chain(0..256) {
        assert_eq!(whole.lookup(address), pieces.lookup(address));
        assert!(finished.lookup(address).is_none_or(|it| address - it.start < it.size));
    }
}

fn read(bytes: &[u8], landmarks: Vec<(&str, u64)>) -> Option<SymbolTable> {
    let table = SymbolFile::parse(bytes).and_then(|it| it.fit(&Identity::new(&[], landmarks)));
    table.map_err(check_message).inspect(check_table).ok()
}
