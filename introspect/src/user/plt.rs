//! Names for the stubs through which a program calls a library's functions.
//!
//! A stub has no symbol. It jumps through a slot of the global offset table, and the relocation
//! that fills the slot says which function that is.

use std::collections::HashMap;

use object::LittleEndian as LE;
use object::elf::{Rela64, Sym64};

use super::page_of;
use crate::bytes::u32_at;
use crate::image::elf::{Elf, name_at};
use crate::symbols::{Binding, Definition, Kind};

const ENDBR64: &[u8] = &[0xf3, 0x0f, 0x1e, 0xfa];
const BND: &[u8] = &[0xf2];
/// `jmp *displacement(%rip)`.
const JUMP: &[u8] = &[0xff, 0x25];
/// x86-64's stubs take 8 or 16 bytes.
const ALIGNMENT: usize = 8;
const BTI_C: u32 = 0xd503_245f;

/// The stubs, as `read@plt`. They have no size: each runs to the next.
pub(super) fn stubs<'a>(elf: &'a Elf<'a>, is_arm64: bool) -> impl Iterator<Item = Definition> {
    let bytes = |section| elf.contents(section).unwrap_or_default().1;
    let symbols: &[Sym64<LE>] = table(bytes(".dynsym"));
    let strings = bytes(".dynstr");
    let relocations = [".rela.dyn", ".rela.plt"].into_iter().flat_map(|it| table(bytes(it)));
    let slots: HashMap<_, _> = relocations
        .map(|it: &Rela64<LE>| (it.r_offset.get(LE), it.r_sym(LE, false) as usize))
        .collect();

    let sections = [".plt", ".plt.sec", ".plt.got"].into_iter().filter_map(|it| elf.contents(it));
    let jumps = move |section| -> Vec<_> {
        if is_arm64 { arm64_jumps(section).collect() } else { jumps(section).collect() }
    };
    sections.flat_map(jumps).filter_map(move |(address, slot)| {
        let symbol = symbols.get(*slots.get(&slot)?)?;
        let name = String::from_utf8_lossy(name_at(strings, symbol.st_name.get(LE) as usize));
        let stub = Definition::new(address, 0, Kind::Code, Binding::Local, &name);
        // A slot that a resolver fills has no symbol, but its stub must still end the one before.
        let name = if name.is_empty() { "".into() } else { format!("{}@plt", stub.name).into() };
        Some(Definition { name, ..stub })
    })
}

/// The address of each stub in a section, and of its slot.
fn jumps((start, code): (u64, &[u8])) -> impl Iterator<Item = (u64, u64)> {
    (0..code.len()).step_by(ALIGNMENT).filter_map(move |offset| {
        let rest = code.get(offset..)?;
        let rest = rest.strip_prefix(ENDBR64).unwrap_or(rest);
        let rest = rest.strip_prefix(BND).unwrap_or(rest).strip_prefix(JUMP)?;
        let next = start.wrapping_add((code.len() - rest.len() + size_of::<u32>()) as u64);
        let slot = next.wrapping_add_signed(u32_at(rest, 0)?.cast_signed().into());
        Some((start.wrapping_add(offset as u64), slot))
    })
}

/// The same, where a stub is `adrp x16, page; ldr x17, [x16, #offset]`, perhaps after `bti c`.
fn arm64_jumps((start, code): (u64, &[u8])) -> impl Iterator<Item = (u64, u64)> {
    (0..code.len()).step_by(4).filter_map(move |offset| {
        let adrp = u32_at(code, offset).filter(|word| word & 0x9f00_001f == 0x9000_0010)?;
        let load = u32_at(code, offset + 4).filter(|word| word & 0xffc0_03ff == 0xf940_0211)?;
        let pages = (adrp << 8).cast_signed() >> 13 << 2 | (adrp >> 29 & 3).cast_signed();
        let address = start.wrapping_add(offset as u64);
        let page = page_of(address).wrapping_add_signed(i64::from(pages) << 12);
        let is_guarded = offset.checked_sub(4).and_then(|at| u32_at(code, at)) == Some(BTI_C);
        let stub = address.wrapping_sub(if is_guarded { 4 } else { 0 });
        Some((stub, page.wrapping_add(u64::from(load >> 10 & 0xfff) * 8)))
    })
}

fn table<T: object::Pod>(bytes: &[u8]) -> &[T] {
    object::pod::slice_from_all_bytes(bytes).unwrap_or_default()
}
