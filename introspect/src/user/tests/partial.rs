//! The machine's C library, with a page missing.

use std::path::Path;

use super::shell;
use crate::bytes::slice_at;
use crate::user::{PAGE, Program, page_of};

const LIBC: &str = "$(cc -print-file-name=libc.so.6)";

fn libc() -> Vec<u8> {
    shell(Path::new("/"), &format!("cat {LIBC}"))
}

/// Where `objdump` finds a section in the file.
fn offset_of(section: &str) -> u64 {
    let command = format!("objdump -h {LIBC} | awk '$2 == \"{section}\" {{ print $6 }}'");
    let text = String::from_utf8(shell(Path::new("/"), &command)).unwrap();
    u64::from_str_radix(text.trim(), 16).unwrap()
}

/// Reads all of `file` but the page that holds the offset `hole`.
fn without_page(file: &[u8], hole: u64) -> Option<Program> {
    Program::from_pages("libc.so.6".into(), file.len() as u64, |at, into| {
        (page_of(at) != page_of(hole)).then_some(())?;
        into.copy_from_slice(slice_at(file, at, into.len() as u64)?);
        Some(())
    })
}

#[test]
fn a_library_without_its_section_table_keeps_its_names_and_unwind_rules() {
    let file = libc();
    let partial = without_page(&file, file.len() as u64 - 1).unwrap();
    let whole = Program::parse("libc.so.6", file).unwrap();
    assert_eq!(partial.build_id(), whole.build_id());
    for name in ["read", "write", "malloc"] {
        let address = whole.symbols().address_of(name).unwrap();
        assert_eq!(partial.symbols().lookup(address).unwrap().name, name);
    }
    let [ours, real] = [partial, whole].map(|it| it.unwind_info().eh_frame);
    assert_eq!(ours.address, real.address);
    assert!(!real.bytes.is_empty() && ours.bytes.starts_with(&real.bytes));
}

#[test]
fn a_hole_in_the_symbols_or_their_strings_leaves_no_names() {
    let file = libc();
    for section in [".dynsym", ".dynstr"] {
        let partial = without_page(&file, offset_of(section) + PAGE).unwrap();
        assert_eq!(partial.symbols().iter().count(), 0, "{section}");
    }
}

#[test]
fn unwind_rules_end_at_the_first_hole() {
    let start = offset_of(".eh_frame");
    let hole = page_of(start) + 2 * PAGE;
    let rules = without_page(&libc(), hole).unwrap().unwind_info().eh_frame;
    assert_eq!(rules.bytes.len() as u64, hole - start);
}

#[test]
fn a_file_without_its_header_is_no_program() {
    assert!(without_page(&libc(), 0).is_none());
}
