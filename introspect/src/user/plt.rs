//! Names for the stubs through which a program calls a library's functions.
//!
//! A stub has no symbol. It jumps through a slot of the global offset table, and the relocation
//! that fills the slot says which function that is.

use std::collections::HashMap;

use object::LittleEndian as LE;
use object::elf::{self, Rel32, Rela64};

use super::header::Machine;
use super::page_of;
use crate::bytes::{has, u32_at};
use crate::image::elf::{Elf, name_at};
use crate::symbols::{Binding, Definition, Kind};

/// What may come before an x86 stub's jump, in this order, with the length of any operand:
/// `endbr64`, `endbr32`, mold's `mov $index, %r11d` and `mov $offset, %ecx`, and `bnd`.
const PREFIXES: [(&[u8], usize); 5] = [
    (b"\xf3\x0f\x1e\xfa", 0),
    (b"\xf3\x0f\x1e\xfb", 0),
    (b"\x41\xbb", 4),
    (b"\xb9", 4),
    (b"\xf2", 0),
];
/// x86's stubs take a multiple of this many bytes.
const ALIGNMENT: usize = 8;
const BTI_C: u32 = 0xd503_245f;
/// `bx pc`, by which Thumb code enters a stub of 32-bit Arm.
const BX_PC: &[u8] = b"\x78\x47";

/// The stubs, as `read@plt`. They have no size: each runs to the next.
pub(super) fn stubs<'a>(elf: &'a Elf<'a>, machine: Machine) -> impl Iterator<Item = Definition> {
    let bytes = |section| elf.contents(section).unwrap_or_default().1;
    let (symbols, strings) = elf.symbol_table(elf::SHT_DYNSYM).unwrap_or_default();
    let wide = [".rela.dyn", ".rela.plt"].into_iter().flat_map(|it| table(bytes(it)));
    let wide = wide.map(|it: &Rela64<LE>| (it.r_offset.get(LE), it.r_sym(LE, false)));
    let narrow = [".rel.dyn", ".rel.plt"].into_iter().flat_map(|it| table(bytes(it)));
    let narrow = narrow.map(|it: &Rel32<LE>| (it.r_offset.get(LE).into(), it.r_sym(LE)));
    let slots: HashMap<u64, u32> = wide.chain(narrow).collect();

    let sections = [".plt", ".plt.sec", ".plt.got"].into_iter().filter_map(|it| elf.contents(it));
    // Linkers differ in which of these 32-bit x86 code counts from. By the other, some stub misses.
    let bases = [".got", ".got.plt"].into_iter().filter_map(|it| Some(elf.section(it)?.start));
    let hits = |&got: &u64| {
        let jumps = sections.clone().flat_map(|section| x86_jumps(section, Some(got)));
        jumps.filter(|(_, slot)| slots.contains_key(slot)).count()
    };
    let got = bases.max_by_key(hits).unwrap_or(0);
    let jumps = move |section| -> Vec<_> {
        match machine {
            Machine::X86_64 => x86_jumps(section, None).collect(),
            Machine::I386 => x86_jumps(section, Some(got)).collect(),
            Machine::Arm64 => arm64_jumps(section).collect(),
            Machine::Arm => arm_jumps(section).collect(),
        }
    };
    sections.flat_map(jumps).filter_map(move |(address, slot)| {
        let symbol = symbols.get(*slots.get(&slot)? as usize)?;
        let name = String::from_utf8_lossy(name_at(strings, symbol.st_name.get(LE) as usize));
        let stub = Definition::new(address, 0, Kind::Code, Binding::Local, &name);
        // A slot that a resolver fills has no symbol, but its stub must still end the one before.
        let name = if name.is_empty() { "".into() } else { format!("{}@plt", stub.name).into() };
        Some(Definition { name, ..stub })
    })
}

/// The address of each stub in a section, and of its slot. 32-bit code has the `got` in EBX.
fn x86_jumps((start, code): (u64, &[u8]), got: Option<u64>) -> impl Iterator<Item = (u64, u64)> {
    let mut end = 0;
    (0..code.len()).step_by(ALIGNMENT).filter_map(move |offset| {
        let skip = |at, &(prefix, operand): &(&[u8], usize)| match has(code, at, prefix) {
            true => at + prefix.len() + operand,
            false => at,
        };
        let at = PREFIXES.iter().fold(offset, skip);
        let (rest, length) = match code.get(at..).filter(|_| offset >= end)? {
            // A retpoline's stub loads the slot into R11.
            [0x4c, rest @ ..] => (rest, 7),
            rest => (rest, 6),
        };
        let base = match (rest, got) {
            ([0xff, 0x25, ..] | [0x8b, 0x1d, ..], None) => start.wrapping_add((at + length) as u64),
            ([0xff, 0x25, ..], Some(_)) => 0,
            ([0xff, 0xa3, ..], Some(got)) => got,
            _ => return None,
        };
        end = at + length;
        let slot = base.wrapping_add_signed(u32_at(rest, 2)?.cast_signed().into());
        Some((start.wrapping_add(offset as u64), slot))
    })
}

/// The same, where a stub is `add ip, pc, #a`, more of `add ip, ip, #b`, and `ldr pc, [ip, #c]!`.
fn arm_jumps((start, code): (u64, &[u8])) -> impl Iterator<Item = (u64, u64)> {
    (0..code.len()).step_by(4).filter_map(move |offset| {
        let mut slot = u32::try_from(start.wrapping_add(offset as u64 + 8)).ok()?;
        for at in (offset..offset + 16).step_by(4) {
            let word = u32_at(code, at)?;
            match (word >> 12, at == offset) {
                (0xe28fc, true) | (0xe28cc, false) => {
                    slot = slot.wrapping_add((word & 0xff).rotate_right(word >> 7 & 0x1e));
                }
                (0xe5bcf, false) => {
                    let entry = offset.checked_sub(4).filter(|&at| has(code, at, BX_PC));
                    let stub = start.wrapping_add(entry.unwrap_or(offset) as u64);
                    return Some((stub, slot.wrapping_add(word & 0xfff).into()));
                }
                _ => break,
            }
        }
        None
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
