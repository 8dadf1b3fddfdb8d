//! Names and stacks of Go programs, from the table that Go's runtime uses for its own tracebacks.
//!
//! That table, the *pclntab*, survives stripping. It has each function's bounds and name, and how
//! far the stack pointer has moved at each instruction (Go, src/runtime/symtab.go). The layouts of
//! Go 1.18 and later are read.

mod frames;

use memchr::memmem;

use super::header::Machine;
use crate::bytes::{u32_at, u64_at};
use crate::image::elf::{Elf, name_at};
use crate::symbols::{Binding, Definition, Kind};

/// The first word of each layout, and where a function's record has its flags.
const LAYOUTS: [(u32, usize); 2] = [(0xffff_fff0, 37), (0xffff_fff1, 41)];
/// What all of those words end with, and the padding after it.
const MAGIC_TAIL: &[u8] = b"\xff\xff\xff\0\0";
const MAX_CANDIDATES: usize = 64;
/// The words of the header, after its first eight bytes.
const FUNCTION_COUNT: usize = 0;
const TEXT_START: usize = 2;
const NAMES: usize = 3;
const VALUES: usize = 6;
const FUNCTIONS: usize = 7;
/// The word of `moduledata` that has the start of the code, since the header has not (Go 1.26).
const MODULE_TEXT: usize = 22;
/// Offsets in a function's record.
const NAME: usize = 4;
const STACK_DEPTHS: usize = 16;
/// The flag of a function that sets the stack pointer in a way that its table does not follow.
const WRITES_SP: u8 = 2;

/// The pclntab of one program.
pub(super) struct GoTable<'a> {
    machine: Machine,
    /// The address and the bytes of `.text`, if the file holds them.
    code: Option<(u64, &'a [u8])>,
    /// The address that the functions' offsets count from.
    text: u64,
    /// The unit of distances in code.
    quantum: u8,
    flags_at: usize,
    names: &'a [u8],
    values: &'a [u8],
    /// For each function and one more, its offset in the code and that of its record.
    index: &'a [[u8; 8]],
    records: &'a [u8],
}

struct Function<'a> {
    start: u64,
    size: u64,
    name: &'a [u8],
    writes_sp: bool,
    /// Empty for C that Go's linker has taken in.
    stack_depths: &'a [u8],
}

impl<'a> GoTable<'a> {
    pub fn find(elf: &'a Elf<'a>, machine: Machine) -> Option<Self> {
        let own = [".gopclntab", ".data.rel.ro.gopclntab"].iter().find_map(|it| elf.contents(it));
        if let Some((_, bytes)) = own {
            return Self::parse(elf, machine, bytes);
        }
        // The system's linker merges the second of those with others.
        let (_, merged) = elf.section(".go.buildinfo").and(elf.contents(".data.rel.ro"))?;
        let starts = memmem::find_iter(merged, MAGIC_TAIL).filter_map(|at| at.checked_sub(1));
        let candidates = starts.filter(|&at| merged[at] & 0xfe == 0xf0).take(MAX_CANDIDATES);
        candidates.into_iter().find_map(|at| Self::parse(elf, machine, &merged[at..]))
    }

    fn parse(elf: &'a Elf<'a>, machine: Machine, bytes: &'a [u8]) -> Option<Self> {
        let &(_, flags_at) = LAYOUTS.iter().find(|it| u32_at(bytes, 0) == Some(it.0))?;
        let (&[.., quantum, word_size], words) = bytes.split_first_chunk::<8>()?;
        (word_size == machine.word_size()).then_some(())?;
        let word = |words, index: usize| match word_size {
            4 => u32_at(words, 4 * index).map(u64::from),
            _ => u64_at(words, 8 * index),
        };
        let number = |index| usize::try_from(word(words, index)?).ok();
        let part = |index| bytes.get(number(index)?..);
        let (names, values, records) = (part(NAMES)?, part(VALUES)?, part(FUNCTIONS)?);
        let index = records.as_chunks().0.get(..=number(FUNCTION_COUNT)?)?;

        // A linker may leave either word for the loader to fill in. The section's own start will do
        // only if it holds nothing but Go.
        let (span, size) = (elf.section(".text")?, u64::from(u32_at(index.last()?, 0)?));
        let in_module = elf.contents(".go.module").and_then(|it| word(it.1, MODULE_TEXT));
        let stated = [word(words, TEXT_START), in_module].into_iter().flatten();
        let fits = |text: &u64| span.contains(text) && size <= span.end - text;
        let whole = (span.end - span.start == size).then_some(span.start);
        let text = stated.chain(whole).find(fits)?;
        let code = elf.contents(".text");
        Some(Self { machine, code, text, quantum, flags_at, names, values, index, records })
    }

    fn functions(&self) -> impl Iterator<Item = Function<'a>> {
        self.index.array_windows().map_while(|[own, next]| {
            let (offset, record) = (u32_at(own, 0)?, self.records.get(u32_at(own, 4)? as usize..)?);
            // A record repeats its function's offset.
            (u32_at(record, 0)? == offset).then_some(())?;
            Some(Function {
                start: self.text.checked_add(offset.into())?,
                size: u32_at(next, 0)?.checked_sub(offset)?.into(),
                name: name_at(self.names, u32_at(record, NAME)? as usize),
                writes_sp: record.get(self.flags_at)? & WRITES_SP != 0,
                stack_depths: match u32_at(record, STACK_DEPTHS)? {
                    0 => &[],
                    at => self.values.get(at as usize..)?,
                },
            })
        })
    }

    pub fn definitions(&self) -> impl Iterator<Item = Definition> {
        self.functions().map(|it| {
            let name = String::from_utf8_lossy(it.name);
            Definition::new(it.start, it.size, Kind::Code, Binding::Global, &name)
        })
    }
}

impl Function<'_> {
    /// Each stretch of its code, by offset, with the bytes that it has on the stack there.
    fn depths(&self, quantum: u8) -> impl Iterator<Item = (std::ops::Range<u64>, u64)> {
        let mut table = gimli::EndianSlice::new(self.stack_depths, gimli::LittleEndian);
        let mut number = move || gimli::leb128::read::unsigned(&mut table).ok();
        let (mut depth, mut end) = (u64::MAX, 0_u64);
        std::iter::from_fn(move || {
            // The lowest bit of a change is its sign.
            let change = number().filter(|&change| change != 0 && end < self.size)?;
            depth = depth.wrapping_add((change >> 1) ^ (change & 1).wrapping_neg());
            let length = number()?.checked_mul(quantum.into()).filter(|&it| it > 0)?;
            let start = end;
            end = start.saturating_add(length).min(self.size);
            (depth.cast_signed() >= 0).then_some((start..end, depth))
        })
    }
}
