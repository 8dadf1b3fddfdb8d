//! Turns a function's bytes into rows of AT&T syntax.
//!
//! x86 code cannot be decoded without knowing where its instructions start, and a function may
//! hold data or have been patched since it was copied. But a sample is proof of a start. So an
//! instruction that would cover a sample is shown as bytes, and decoding starts again at the sample.

use std::collections::BTreeMap;
use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions, Formatter, GasFormatter, Instruction, OpKind, Register};
use tprof_profile::{Mapping, ObjectKind, Symbol};

use super::Function;
use super::text::Text;
use crate::names::Position;
use crate::{Profile, printable};

const BITNESS: u32 = 64;
/// Where operands start, as in objdump.
const OPERAND_COLUMN: u32 = 7;

/// An instruction, or bytes that are none. Every sampled offset starts a row.
pub struct Row {
    pub offsets: Range<u64>,
    pub text: String,
}

pub struct Disassembler<'p> {
    formatter: GasFormatter,
    symbols: BTreeMap<Position, &'p Symbol>,
    profile: &'p Profile,
    /// The places of the kernel's image, which modules and BPF programs call into.
    images: Vec<Mapping>,
}

impl<'p> Disassembler<'p> {
    pub fn new(profile: &'p Profile) -> Self {
        let mut formatter = GasFormatter::new();
        let options = formatter.options_mut();
        options.set_first_operand_char_index(OPERAND_COLUMN);
        options.set_uppercase_hex(false);
        options.set_small_hex_numbers_in_decimal(false);
        options.set_branch_leading_zeros(false);
        options.set_rip_relative_addresses(true);
        options.set_show_zero_displacements(true);

        let targets = profile.code.iter().flat_map(|code| &code.targets);
        let symbols = targets.chain(&profile.symbols).map(|it| ((it.object, it.start), it));
        let is_image =
            |it: &&Mapping| profile.objects[it.object as usize].kind() == ObjectKind::Kernel;
        // Linux has two: one while it starts, and one for good.
        let images = profile.mappings.iter().filter(is_image).take(2).copied().collect();
        Self { formatter, symbols: symbols.collect(), profile, images }
    }

    pub fn rows(&mut self, function: &Function, text: &Text) -> Vec<Row> {
        let (mut rows, mut at) = (Vec::new(), 0);
        for (start, mut bytes) in text.stretches() {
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
        let instruction = Decoder::with_ip(BITNESS, bytes, ip, DecoderOptions::NONE).decode();
        let next_sample = function.samples.range(offset + 1..).next();
        let room = next_sample.and_then(|(next, _)| usize::try_from(next - offset).ok());
        let length = match room.filter(|&room| room < instruction.len()) {
            _ if instruction.is_invalid() => 1,
            Some(room) => room,
            None => return (instruction.len(), self.format(function, &instruction)),
        };
        let bytes: Vec<_> = bytes[..length].iter().map(|byte| format!("{byte:#04x}")).collect();
        (length, format!(".byte  {}", bytes.join(",")))
    }

    fn format(&mut self, function: &Function, instruction: &Instruction) -> String {
        let mut text = String::new();
        if instruction.op0_kind() == OpKind::NearBranch64
            && let Some(target) = self.name(function, instruction.near_branch_target())
        {
            self.formatter.format_mnemonic(instruction, &mut text);
            return format!("{text:<6} {target}");
        }
        // objdump writes a scale of 1 too, but only after an index.
        let has_index = instruction.memory_index() != Register::None;
        self.formatter.options_mut().set_always_show_scale(has_index);
        self.formatter.format(instruction, &mut text);
        text
    }

    /// What the link-time address `target` is called, seen from `function`.
    fn name(&self, function: &Function, target: u64) -> Option<String> {
        let Mapping { object, bias, .. } = function.mapping;
        let is_user = self.profile.objects[object as usize].kind() == ObjectKind::User;
        let in_image = |it: &Mapping| (it.object, target.wrapping_add(bias).wrapping_sub(it.bias));
        let elsewhere = self.images.iter().filter(|_| !is_user).map(in_image);
        let (symbol, offset) = [(object, target)].into_iter().chain(elsewhere).find_map(|at| {
            let (_, symbol) = self.symbols.range((at.0, 0)..=at).next_back()?;
            Some((symbol, at.1 - symbol.start)).filter(|(_, offset)| *offset < symbol.size)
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
