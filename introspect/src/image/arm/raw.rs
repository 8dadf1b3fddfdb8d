//! An Arm kernel with no header of any kind, as `objcopy -O binary` leaves one.
//!
//! Only its instructions tell it from other data: it opens as start-up code does, and soon has a
//! return or an endless loop. Linux's 32-bit `Image` is such a file too, but is not started this way.

use crate::Arch;

/// How many words are searched.
const WORDS: usize = 16 << 10;

/// Masks and bits: B and BL, ADR and ADRP, MRS and MSR and the hints, MOVZ, MOV, LDR (literal),
/// and the STP or SUB that opens a C function.
const A64_OPENINGS: [(u32, u32); 8] = [
    (0x7c00_0000, 0x1400_0000),
    (0x1f00_0000, 0x1000_0000),
    (0xffc0_0000, 0xd500_0000),
    (0x7f80_0000, 0x5280_0000),
    (0x7fe0_ffe0, 0x2a00_03e0),
    (0xbf00_0000, 0x1800_0000),
    (0xffc0_03e0, 0xa980_03e0),
    (0xff80_03ff, 0xd100_03ff),
];
/// RET, WFI, and a branch to itself.
const A64_ENDS: [u32; 3] = [0xd65f_03c0, 0xd503_207f, 0x1400_0000];
/// BX LR, MOV PC LR, WFI, and a branch to itself.
const A32_ENDS: [u32; 4] = [0xe12f_ff1e, 0xe1a0_f00e, 0xe320_f003, 0xeaff_fffe];
/// The condition of an A32 instruction that always runs.
const ALWAYS: u32 = 0xe;

/// The architecture of `file`, if it is such a kernel.
pub(in crate::image) fn arch(file: &[u8]) -> Option<Arch> {
    let words = file.as_chunks().0.iter().take(WORDS).map(|&it| u32::from_le_bytes(it));
    let first = words.clone().next()?;
    let has_any = |ends: &[u32]| words.clone().any(|word| ends.contains(&word));
    if first >> 28 == ALWAYS && has_any(&A32_ENDS) {
        return Some(Arch::Arm);
    }
    let opens = A64_OPENINGS.iter().any(|&(mask, bits)| first & mask == bits);
    (opens && has_any(&A64_ENDS)).then_some(Arch::Arm64)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The words are what the GNU assembler makes of the instructions.
    #[test]
    fn it_takes_an_opening_and_an_end() {
        let of =
            |words: &[u32]| arch(&words.iter().flat_map(|it| it.to_le_bytes()).collect::<Vec<_>>());
        let (adrp, ret, adr, bx_lr) = (0x9000_0004, 0xd65f_03c0, 0xe28f_3004, 0xe12f_ff1e);
        assert_eq!(
            [of(&[adrp, 0, ret]), of(&[adr, 0, bx_lr])],
            [Some(Arch::Arm64), Some(Arch::Arm)]
        );
        let tar = u32::from_le_bytes(*b"usr/");
        assert_eq!([of(&[adrp, 0]), of(&[tar, ret]), of(&[0, bx_lr]), of(&[])], [None; 4]);
    }
}
