//! Turns a function's bytes into rows of assembly.
//!
//! x86 code cannot be decoded without knowing where its instructions start, and a function may
//! hold data or have been patched since it was copied. But a sample is proof of a start. So an
//! instruction that would cover a sample is shown as bytes, and decoding starts again at the
//! sample.

mod arm;
mod x86;

use std::ops::Range;

use tprof_profile::{Arch, Mapping, ObjectKind, Symbol};

use self::x86::X86;
use super::Function;
use super::code::FunctionCode;
use crate::symbol_index::SymbolIndex;
use crate::{Profile, printable};

/// Tells what an address is called.
type NameOf<'a> = &'a dyn Fn(u64) -> Option<String>;

/// The instruction that some bytes start with.
pub struct Decoded {
    pub length: usize,
    pub text: String,
}

/// An instruction, or bytes that are none. Every sampled offset starts a row.
pub struct Row {
    pub offsets: Range<u64>,
    pub text: String,
}

pub struct Disassembler<'p> {
    x86: X86,
    names: TargetNames<'p>,
}

struct TargetNames<'p> {
    symbols: Vec<&'p Symbol>,
    index: SymbolIndex,
    profile: &'p Profile,
    /// The places of the kernel's image, which modules and BPF programs call into.
    images: Vec<Mapping>,
}

impl<'p> Disassembler<'p> {
    pub fn new(profile: &'p Profile) -> Self {
        let targets = profile.code.iter().flat_map(|code| &code.targets);
        let symbols: Vec<_> = targets.chain(&profile.symbols).collect();
        let index = SymbolIndex::new(symbols.iter().copied());
        let is_image =
            |it: &&Mapping| profile.objects[it.object as usize].kind() == ObjectKind::Kernel;
        // Linux has two: one while it starts, and the final one.
        let images = profile.mappings.iter().filter(is_image).take(2).copied().collect();
        Self { x86: X86::new(), names: TargetNames { symbols, index, profile, images } }
    }

    pub fn rows(&mut self, function: &Function, code: &FunctionCode) -> Vec<Row> {
        let (mut rows, mut at) = (Vec::new(), 0);
        for (start, mut bytes) in code.stretches() {
            add_gap(function, at..start, &mut rows);
            at = start;
            while !bytes.is_empty() {
                let (length, text) = self.row(function, at, bytes);
                rows.push(Row { offsets: at..at + length as u64, text });
                (at, bytes) = (at + length as u64, &bytes[length..]);
            }
        }
        add_gap(function, at..function.symbol.size, &mut rows);
        rows
    }

    /// The length and text of what is at the start of `bytes`, which is not empty.
    fn row(&mut self, function: &Function, offset: u64, bytes: &[u8]) -> (usize, String) {
        let ip = function.symbol.start.wrapping_add(offset);
        // A function that changes the mode is decoded by the sample before, or else by its first.
        let before = function.leaves.range(..=offset).next_back();
        let sampled = before.or(function.leaves.first_key_value()).map(|it| it.1);
        if let Some(frame) = sampled {
            self.x86.set_mode(frame);
        }
        let name = |target| self.names.of(function, target);
        let decoded = match self.names.profile.arch() {
            Arch::X86_64 => self.x86.decode(bytes, ip, &name),
            Arch::Arm64 if sampled.is_none_or(|it| it.narrow_bits.is_none()) => {
                arm::a64(bytes, ip, &name)
            }
            _ => arm::bare_word(bytes),
        };
        let next_sample = function.samples.range(offset + 1..).next();
        let room = next_sample.and_then(|(next, _)| usize::try_from(next - offset).ok());
        let length = match (decoded, room) {
            (None, _) => 1,
            (Some(decoded), Some(room)) if room < decoded.length => room,
            (Some(Decoded { length, text }), _) => return (length, text),
        };
        let bytes: Vec<_> = bytes[..length].iter().map(|byte| format!("{byte:#04x}")).collect();
        (length, format!(".byte  {}", bytes.join(",")))
    }
}

impl TargetNames<'_> {
    /// What the link-time address `target` is called, seen from `function`.
    fn of(&self, function: &Function, target: u64) -> Option<String> {
        let Mapping { object, bias, .. } = function.mapping;
        let is_user = self.profile.objects[object as usize].kind() == ObjectKind::User;
        let in_image = |it: &Mapping| (it.object, target.wrapping_add(bias).wrapping_sub(it.bias));
        let elsewhere = if is_user { &[][..] } else { &self.images }.iter().map(in_image);
        let (symbol, offset) = [(object, target)].into_iter().chain(elsewhere).find_map(|at| {
            let symbol = self.symbols[self.index.lookup(at)?];
            Some((symbol, at.1 - symbol.start))
        })?;
        let name = printable(&symbol.name);
        Some(if offset == 0 { name.into() } else { format!("{name}+{offset:#x}") })
    }
}

/// Adds a row for the start of `gap`, and one for each sample in it.
fn add_gap(function: &Function, gap: Range<u64>, rows: &mut Vec<Row>) {
    let mut at = gap.start;
    while at < gap.end {
        let next = function.samples.range(at + 1..gap.end).next().map_or(gap.end, |it| *it.0);
        rows.push(Row { offsets: at..next, text: "(no code)".to_owned() });
        at = next;
    }
}
