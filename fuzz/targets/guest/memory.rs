//! Guest memory for a fuzzer.
//!
//! Random words seldom point anywhere, so the input can also spell a pointer. It can store words,
//! which makes loops, and it can answer each read in turn, as a guest that keeps writing would.

use std::cell::Cell;

use arbitrary::Arbitrary;
use tprof_introspect::memory::{PhysAddr, PhysicalMemory, VirtAddr, VirtualMemory};
use tprof_introspect::unwind::arm64;
use tprof_introspect::unwind::x86_64::Registers;

/// Every walk has a bound, and none comes near this.
const MAX_READS: usize = 1 << 20;

#[derive(Arbitrary, Clone, Copy, Debug)]
pub enum Word {
    Any(u64),
    Small(i16),
    Pointer { region: u8, offset: u16 },
    Aligned { region: u8, index: u16 },
}

#[derive(Arbitrary, Debug)]
enum Answer {
    Stored,
    Fault,
    Other(Word),
}

#[derive(Arbitrary, Debug)]
pub struct Damage {
    /// A region, the index of a word in it, and what to store from there on.
    stores: Vec<(u8, u16, Vec<Word>)>,
    answers: Vec<Answer>,
}

pub struct Memory {
    regions: Vec<(u64, Vec<u8>)>,
    answers: Vec<Answer>,
    reads: Cell<usize>,
}

impl Memory {
    /// Each region has an address and some bytes.
    pub fn new(regions: Vec<(u64, Vec<u8>)>, damage: Damage) -> Self {
        let mut memory = Self { regions, answers: damage.answers, reads: Cell::new(0) };
        for (region, index, words) in damage.stores {
            let new: Vec<_> = words.iter().flat_map(|&it| memory.word(it).to_le_bytes()).collect();
            let region = usize::from(region) % memory.regions.len();
            let bytes = &mut memory.regions[region].1;
            let at = 8 * usize::from(index) % bytes.len();
            bytes[at..].iter_mut().zip(new).for_each(|(old, new)| *old = new);
        }
        memory
    }

    pub fn word(&self, word: Word) -> u64 {
        let within = |region: u8, offset: usize| {
            let (start, bytes) = &self.regions[usize::from(region) % self.regions.len()];
            start + (offset % bytes.len()) as u64
        };
        match word {
            Word::Any(value) => value,
            Word::Small(value) => i64::from(value).cast_unsigned(),
            Word::Pointer { region, offset } => within(region, offset.into()),
            Word::Aligned { region, index } => within(region, 8 * usize::from(index)),
        }
    }

    /// Whether every read so far has given what is stored.
    #[allow(dead_code, reason = "not every target that shares this module asks")]
    pub fn has_stood_still(&self) -> bool {
        self.answers.iter().take(self.reads.get()).all(|it| matches!(it, Answer::Stored))
    }

    pub fn x86(&self, [ip, sp, bp, others]: [Word; 4]) -> Registers {
        let mut general = [self.word(others); 16];
        (general[Registers::SP], general[Registers::BP]) = (self.word(sp), self.word(bp));
        Registers { ip: self.word(ip), general, is_32_bit: false }
    }

    pub fn arm64(&self, words: [Word; 4], address_bits: u8) -> arm64::Thread {
        let [ip, sp, fp, lr] = words.map(|it| self.word(it));
        let address_bits = [address_bits.into(); 2];
        arm64::Thread {
            registers: arm64::Registers { ip, sp, fp, lr },
            address_bits,
            aarch32: None,
        }
    }

    fn fill(&self, at: u64, into: &mut [u8]) -> Option<()> {
        let number = self.reads.replace(self.reads.get() + 1);
        assert!(number < MAX_READS);
        match self.answers.get(number).unwrap_or(&Answer::Stored) {
            Answer::Stored => into.copy_from_slice(self.stored(at, into.len())?),
            Answer::Fault => return None,
            &Answer::Other(word) => {
                let bytes = self.word(word).to_le_bytes().into_iter().cycle();
                into.iter_mut().zip(bytes).for_each(|(old, new)| *old = new);
            }
        }
        Some(())
    }

    fn stored(&self, at: u64, length: usize) -> Option<&[u8]> {
        let mut regions = self.regions.iter();
        regions
            .find_map(|(start, bytes)| bytes.get(at.checked_sub(*start)? as usize..)?.get(..length))
    }
}

impl VirtualMemory for Memory {
    fn read(&self, at: VirtAddr, into: &mut [u8]) -> Option<()> {
        self.fill(at.0, into)
    }

    /// RAM starts with the first region.
    fn read_physical(&self, at: PhysAddr, into: &mut [u8]) -> Option<()> {
        self.fill(self.regions[0].0.wrapping_add(at.0), into)
    }
}

impl PhysicalMemory for Memory {
    fn read(&self, at: PhysAddr, into: &mut [u8]) -> Option<()> {
        self.fill(at.0, into)
    }
}
