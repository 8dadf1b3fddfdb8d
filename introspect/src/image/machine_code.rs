//! Machine code as a file has it: before any relocation or patch.

use super::elf::Elf;
use crate::Arch;
use crate::bytes::slice_at;

/// The `length` bytes of code that `elf` has at the link-time address `start`, if one section holds
/// them all. Segments would not do: a separate debug file keeps them, but not their contents.
pub fn in_file(elf: &[u8], start: u64, length: u64) -> Option<&[u8]> {
    // The bytes of 32-bit x86 would be read as 64-bit instructions.
    let elf = Elf::parse(elf).ok().filter(|elf| elf.has_sections() && !elf.is_i386())?;
    elf.code().into_iter().find_map(|(at, bytes)| slice_at(bytes, start.checked_sub(at)?, length))
}

/// Where the direct calls and jumps in `code`, which is at `start`, lead. Data may pass for a few.
///
/// In x86 code nothing is decoded: a false branch seldom hits the start of a function. 32-bit Arm
/// code is taken to be A32, not Thumb.
pub fn branch_targets(arch: Arch, start: u64, code: &[u8]) -> Vec<u64> {
    let target =
        |from: u64, distance: i32| start.wrapping_add(from).wrapping_add_signed(distance.into());
    let words = (0..).step_by(4).zip(code.as_chunks().0.iter().copied().map(i32::from_le_bytes));
    match arch {
        // CALL and JMP count from their own end.
        Arch::X86 => (5..)
            .zip(code.array_windows::<5>())
            .filter(|(_, [opcode, ..])| matches!(opcode, 0xe8 | 0xe9))
            .map(|(end, &[_, a, b, c, d])| target(end, i32::from_le_bytes([a, b, c, d])))
            .collect(),
        // B and BL count 26 bits of words from themselves.
        Arch::Arm64 => words
            .filter(|(_, word)| word >> 26 & 0b1_1111 == 0b0_0101)
            .map(|(at, word)| target(at, word << 6 >> 4))
            .collect(),
        // B and BL count 24 bits of words from two instructions on.
        Arch::Arm => words
            .filter(|(_, word)| word >> 25 & 0b111 == 0b101)
            .map(|(at, word)| target(at + 8, word << 8 >> 6))
            .collect(),
    }
}
