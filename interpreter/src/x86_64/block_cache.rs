//! Decodes code into blocks, and keeps them.
//!
//! A block runs on through conditional branches that are not taken, and ends at any other branch.
//! It is known by its virtual and its physical address. The first time that it runs after a flush,
//! its bytes are compared with memory's, and from then on they are guarded against writes.

use iced_x86::{Decoder, DecoderOptions};
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::op::{End, Op};
use super::paging::{Access, PAGE};
use super::{Core, decode};
use crate::{Block, Flow};

const MAX_INSTRUCTION: usize = 15;
const MAX_BYTES: usize = Block::MAX_COUNT as usize * MAX_INSTRUCTION;
const MAX_OPS: usize = Block::MAX_COUNT as usize + 1;
/// When any of these is reached, the cache is emptied.
const BLOCKS: usize = 100_000;
const OPS: usize = 1 << 20;
const BYTES: usize = 4 << 20;
const RECENT: usize = 1 << 13;
/// The first ops are those of an instruction that runs alone.
const SCRATCH: usize = 2;

/// A block that is ready to run.
#[derive(Clone, Copy, Default)]
pub(super) struct Decoded {
    pub(super) start: u64,
    /// See [`Block`].
    pub(super) lengths: u64,
    pub(super) serial: u32,
    first_op: u32,
    /// The most instructions that it can retire.
    pub(super) count: u8,
    /// The bytes that it was decoded from.
    length: u8,
    /// In `recent`: the [`BlockCache::epoch`] in which it was last found, and the mode.
    stamp: u32,
}

struct Kept {
    decoded: Decoded,
    first_byte: usize,
}

/// The code from one address on, as far as it may be run.
struct Fetched {
    bytes: [u8; MAX_BYTES],
    length: usize,
    /// The physical address and the length of its part in each of two pages.
    parts: [(u64, usize); 2],
}

pub(super) struct BlockCache {
    /// By virtual address: blocks that need no check while the epoch lasts.
    recent: Box<[Decoded; RECENT]>,
    /// Even, and never 0.
    epoch: u32,
    ops: Vec<Op>,
    bytes: Vec<u8>,
    kept: FxHashMap<(u64, u64), Kept>,
    last_serial: u32,
}

impl BlockCache {
    pub(super) fn new() -> Self {
        let mut ops = Vec::with_capacity(OPS);
        ops.resize(SCRATCH, Op::REFUSED);
        Self {
            recent: Box::new([Decoded::default(); RECENT]),
            epoch: 2,
            ops,
            bytes: Vec::with_capacity(BYTES),
            kept: FxHashMap::with_capacity_and_hasher(BLOCKS, FxBuildHasher),
            last_serial: 0,
        }
    }

    pub(super) fn mark_stale(&mut self) {
        self.epoch = self.epoch.checked_add(2).unwrap_or_else(|| {
            self.recent.fill(Decoded::default());
            2
        });
    }

    /// A block's ops, and others after them.
    #[inline(always)]
    pub(super) fn ops(&self, decoded: &Decoded) -> &[Op] {
        self.ops.get(decoded.first_op as usize..).unwrap_or_default()
    }

    /// The block at the instruction pointer. `None` if its page may not be run.
    #[inline(always)]
    pub(super) fn find(&mut self, core: &mut Core<'_>, is_user: bool) -> Option<usize> {
        let (ip, slot) = (core.state.ip, slot(core.state.ip));
        let recent = &self.recent[slot];
        if recent.start != ip || recent.stamp != self.epoch | u32::from(is_user) {
            self.recent[slot] = self.find_in_memory(core, is_user)?;
        }
        Some(slot)
    }

    #[inline(always)]
    pub(super) fn found(&self, slot: usize) -> &Decoded {
        &self.recent[slot % RECENT]
    }

    #[cold]
    fn find_in_memory(&mut self, core: &mut Core<'_>, is_user: bool) -> Option<Decoded> {
        let is_full = self.kept.len() == BLOCKS
            || self.ops.len() + MAX_OPS > OPS
            || self.bytes.len() + MAX_BYTES > BYTES;
        if is_full {
            self.kept.clear();
            self.ops.truncate(SCRATCH);
            self.bytes.clear();
        }
        if is_full || core.memory.is_full() {
            core.memory.flush();
            self.mark_stale();
        }
        let (start, code) = (core.state.ip, fetch(core)?);
        let (key, bytes) = ((start, code.parts[0].0), &code.bytes[..code.length]);
        let is_same = |it: &&Kept| {
            bytes.starts_with(&self.bytes[it.first_byte..][..it.decoded.length.into()])
        };
        let decoded = match self.kept.get(&key).filter(is_same) {
            Some(kept) => kept.decoded,
            None => {
                self.last_serial = self.last_serial.wrapping_add(1);
                let (first_op, first_byte) = (self.ops.len() as u32, self.bytes.len());
                let decoded = decode_block(start, bytes, Block::MAX_COUNT, |op| self.ops.push(op))?;
                let decoded = Decoded { serial: self.last_serial, first_op, ..decoded };
                self.bytes.extend_from_slice(&bytes[..decoded.length.into()]);
                self.kept.insert(key, Kept { decoded, first_byte });
                decoded
            }
        };
        let mut left = usize::from(decoded.length);
        for (physical, length) in code.parts {
            if length.min(left) > 0 {
                core.memory.guard_code(physical, length.min(left) as u64);
            }
            left -= length.min(left);
        }
        Some(Decoded { stamp: self.epoch | u32::from(is_user), ..decoded })
    }

    /// A block of the one instruction at the instruction pointer, which is not kept.
    pub(super) fn decode_one(&mut self, core: &mut Core<'_>) -> Option<Decoded> {
        let (code, mut scratch) = (fetch(core)?, self.ops.iter_mut());
        decode_block(core.state.ip, &code.bytes[..code.length], 1, |op| {
            if let Some(slot) = scratch.next() {
                *slot = op;
            }
        })
    }
}

#[inline(always)]
fn slot(address: u64) -> usize {
    address as usize % RECENT
}

fn fetch(core: &mut Core<'_>) -> Option<Fetched> {
    let mut code = Fetched { bytes: [0; MAX_BYTES], length: 0, parts: [(0, 0); 2] };
    for part in &mut code.parts {
        let address = core.state.ip.checked_add(code.length as u64)?;
        let Some((page, _)) = core.walk(address, Access::Fetch) else { break };
        let rest = page.bytes.offset((address % PAGE) as usize).ok()?;
        *part = (page.frame + address % PAGE, rest.copy_to(&mut code.bytes[code.length..]));
        code.length += part.1;
        if code.length == MAX_BYTES {
            break;
        }
    }
    (code.length > 0).then_some(code)
}

/// Gives `add` the ops of at most `max_count` instructions, and then one that ends the block.
/// `None` if the first instruction is not valid, or is cut short.
fn decode_block(
    start: u64,
    bytes: &[u8],
    max_count: u8,
    mut add: impl FnMut(Op),
) -> Option<Decoded> {
    // A branch with a size prefix differs by vendor. As AMD's it has 16 bits, and so is refused.
    let mut decoder = Decoder::with_ip(64, bytes, start, DecoderOptions::AMD);
    let mut block = Decoded { start, ..Decoded::default() };
    let mut not_taken = 0u16;
    let place = |op, block: &Decoded, not_taken: u16, count| {
        let not_taken_count = not_taken.count_ones() as u8;
        Op { offset: block.length, count, not_taken, not_taken_count, ..op }
    };
    while block.count < max_count {
        let instruction = decoder.decode();
        // What is cut short now may be whole once the next page is mapped.
        if instruction.is_invalid() {
            break;
        }
        let op = decode::op(&instruction);
        add(place(op.unwrap_or(Op::REFUSED), &block, not_taken, block.count + 1));
        block.length += instruction.len() as u8;
        let Some(op) = op else { return Some(block) };
        block.lengths |= u64::from(op.length) << (4 * block.count);
        not_taken |= u16::from(op.flow == Flow::Taken) << block.count;
        block.count += 1;
        if !matches!(op.flow, Flow::Straight | Flow::Taken) {
            return Some(block);
        }
    }
    let mut last = Op { next: start.wrapping_add(block.length.into()), ..Op::REFUSED };
    last.handler = |core, op, _| {
        core.state.ip = op.next;
        (op, End::Retired)
    };
    (block.count > 0).then(|| {
        add(place(last, &block, not_taken, block.count));
        block
    })
}
