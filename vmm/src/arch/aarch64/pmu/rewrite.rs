//! Replaces a kernel's PMU instructions by breakpoints, before it first runs.
//!
//! A breakpoint's immediate is the number of the instruction that it stands for, among those that
//! differ. So the kernel may move its code or copy it, and a trap is served without reading memory.

use std::collections::HashMap;
use std::ops::Range;

use super::super::boot;
use super::super::exception::{Syndrome, class};
use super::access::Access;
use super::refuse;
use crate::{Config, Error, Ram};

/// Our immediates. Linux and compilers use some below 0x1000, and from 0x5500, 0x8000, 0xc470 and
/// 0xf000.
const IMMEDIATES: Range<u32> = 0xa000..0xc000;

/// What each of our breakpoints stands for.
pub(crate) struct Replaced {
    class: u32,
    accesses: Vec<Access>,
}

impl Replaced {
    pub(super) fn access_for(&self, syndrome: Syndrome) -> Option<Access> {
        if syndrome.class() != self.class {
            return None;
        }
        let number = syndrome.comment()?;
        self.accesses.get(usize::try_from(number.checked_sub(IMMEDIATES.start)?).ok()?).copied()
    }
}

struct InstructionSet {
    decode: fn(u32) -> Option<Access>,
    breakpoint: fn(u32) -> u32,
    class: u32,
}

const A64: InstructionSet = InstructionSet {
    decode: Access::from_a64,
    breakpoint: |immediate| 0xd420_0000 | immediate << 5,
    class: class::BRK,
};
const A32: InstructionSet = InstructionSet {
    decode: Access::from_a32,
    breakpoint: |immediate| 0xe120_0070 | immediate >> 4 << 8 | immediate & 0xf,
    class: class::BKPT,
};

/// Loads the kernel again, from a copy that has the breakpoints.
pub(super) fn kernel(ram: &Ram, config: &Config) -> Result<Replaced, Error> {
    if config.code.is_empty() {
        return Err(refuse(
            "its kernel does not say where its code is; give it kallsyms, or use --pmu host",
        ));
    }
    let set = if config.protocol.is_armv7() { A32 } else { A64 };
    let mut copy = Config::new(config.protocol, config.kernel.clone(), config.memory);
    let replaced = set.rewrite(&mut copy.kernel, config.code.clone())?;
    boot::load(ram, &copy).map(|_| replaced)
}

impl InstructionSet {
    fn rewrite(&self, file: &mut [u8], mut code: Vec<Range<u64>>) -> Result<Replaced, Error> {
        let (words, _) = file.as_chunks_mut::<4>();
        let (mut accesses, mut breakpoints, mut unused) = (Vec::new(), HashMap::new(), IMMEDIATES);
        // However the ranges overlap, no word is looked at twice.
        code.sort_by_key(|range| range.start);
        let (mut done, count) = (0, words.len());
        let index = |offset: u64| usize::try_from(offset.div_ceil(4)).unwrap_or(count).min(count);
        for range in code {
            let start = index(range.start).max(done);
            done = index(range.end).max(start);
            for bytes in &mut words[start..done] {
                let word = u32::from_le_bytes(*bytes);
                let Some(access) = (self.decode)(word) else { continue };
                let breakpoint = *breakpoints.entry(word).or_insert_with(|| {
                    accesses.push(access);
                    unused.next().map(self.breakpoint)
                });
                let too_many = || refuse("its kernel has over 8192 different PMU instructions");
                *bytes = breakpoint.ok_or_else(too_many)?.to_le_bytes();
            }
        }
        Ok(Replaced { class: self.class, accesses })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The words are what the GNU assembler makes of the instructions.
    #[test]
    fn only_code_is_rewritten_and_equal_instructions_share_a_breakpoint() {
        let (read, write, nop) = (0xd53b_9d05_u32, 0xd51b_9c1f, 0xd503_201f);
        let mut file = [read, nop, write, read, write].map(u32::to_le_bytes).concat();
        let replaced = A64.rewrite(&mut file, vec![4..16, 0..8, 99..u64::MAX]).unwrap();
        let (brk_a000, brk_a001) = (0xd434_0000, 0xd434_0020);
        assert_eq!(file, [brk_a000, nop, brk_a001, brk_a000, write].map(u32::to_le_bytes).concat());

        let access_for = |immediate| replaced.access_for(Syndrome::new(class::BRK, immediate));
        assert_eq!([0xa001, 0xa002, 0x800].map(access_for), [Access::from_a64(write), None, None]);
        assert_eq!((A32.breakpoint)(0xa012), 0xe12a_0172);
    }
}
