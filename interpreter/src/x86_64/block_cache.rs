//! Decodes code into blocks, and keeps them.
//!
//! A block runs on through conditional branches that are not taken, and ends at any other branch.
//! It is known by its virtual and its physical address. The first time that it runs after a flush,
//! its bytes are compared with memory's, and from then on they are guarded against writes.

use std::cell::Cell;

use iced_x86::{Decoder, DecoderOptions, Instruction};
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::op::Op;
use super::paging::{Access, PAGE};
use super::{Core, decode, flow, operation};
use crate::Flow;

/// The most instructions in a block.
const MAX_COUNT: u8 = 16;
const MAX_INSTRUCTION: usize = 15;
const MAX_BYTES: usize = MAX_COUNT as usize * MAX_INSTRUCTION;
const MAX_OPS: usize = MAX_COUNT as usize + 1;
/// When any of these is reached, the cache is emptied.
const BLOCKS: usize = 100_000;
const OPS: usize = 1 << 19;
const BYTES: usize = 4 << 20;
const RECENT: usize = 1 << 13;
/// The first ops are those of an instruction that runs alone.
const SCRATCH: usize = 2;

/// A block that is ready to run.
#[derive(Clone, Copy)]
pub(super) struct Decoded<'a> {
    pub(super) first: &'a Op,
    /// Its ops from the first on, and those of other blocks.
    pub(super) ops: &'a [Op],
    pub(super) shape: Shape,
    /// See [`crate::Block`].
    pub(super) serial: u32,
}

/// Four bits for each of a block's instructions, as in [`crate::Block`].
#[derive(Clone, Copy, Default)]
pub(super) struct Shape {
    pub(super) lengths: u64,
    pub(super) operations: u64,
}

/// Where a block's ops and bytes are.
#[derive(Clone, Copy)]
struct Kept {
    first_op: u32,
    first_byte: usize,
    length: usize,
}

/// The code from one address on, as far as it may be run.
struct Fetched {
    bytes: [u8; MAX_BYTES],
    length: usize,
    /// The physical address and the length of its part in each of two pages.
    parts: [(u64, usize); 2],
}

pub(super) struct BlockCache {
    ops: Vec<Op>,
    /// For each op that is a block's first, that block's shape.
    shapes: Vec<Shape>,
    /// Whether the shapes have their operations, which take time to decode.
    has_operations: bool,
    bytes: Vec<u8>,
    kept: FxHashMap<(u64, u64), Kept>,
    /// By virtual address, a guess at a block's first op.
    recent: Box<[u32; RECENT]>,
    /// Even, and never 0. A block needs no check while its stamp is this, with 1 for user mode.
    epoch: u32,
    /// How many ops the cache has dropped.
    dropped: u32,
}

impl BlockCache {
    pub(super) fn new() -> Self {
        let mut this = Self {
            ops: Vec::with_capacity(OPS),
            shapes: Vec::with_capacity(OPS),
            has_operations: false,
            bytes: Vec::with_capacity(BYTES),
            kept: FxHashMap::with_capacity_and_hasher(BLOCKS, FxBuildHasher),
            recent: Box::new([0; RECENT]),
            epoch: 2,
            dropped: 0,
        };
        this.clear();
        this
    }

    fn clear(&mut self) {
        self.dropped = self.dropped.wrapping_add(self.ops.len() as u32);
        self.ops.resize(SCRATCH, Op::refused());
        self.shapes.resize(SCRATCH, Shape::default());
        self.bytes.clear();
        self.kept.clear();
    }

    /// From now on, blocks tell their operations.
    pub(super) fn keep_operations(&mut self) {
        if !std::mem::replace(&mut self.has_operations, true) {
            self.clear();
        }
    }

    pub(super) fn mark_stale(&mut self) {
        self.epoch = self.epoch.checked_add(2).unwrap_or_else(|| {
            self.clear();
            2
        });
    }

    #[inline(always)]
    pub(super) fn stamp(&self, is_user: bool) -> u32 {
        self.epoch | u32::from(is_user)
    }

    /// The block at `ip` if it needs no check. `guess` is tried first, and is then corrected.
    #[inline(always)]
    pub(super) fn find(&self, ip: u64, stamp: u32, guess: &Cell<u32>) -> Option<Decoded<'_>> {
        let is_right = |it: &Decoded| it.first.stamp.get() == stamp && it.first.address == ip;
        self.starting_with(guess.get()).filter(is_right).or_else(|| {
            guess.set(self.recent[slot(ip)]);
            self.starting_with(guess.get()).filter(is_right)
        })
    }

    #[inline(always)]
    fn starting_with(&self, index: u32) -> Option<Decoded<'_>> {
        let (first, ops) = (self.ops.get(index as usize)?, self.ops.get(index as usize..)?);
        let shape = self.shapes.get(index as usize).copied().unwrap_or_default();
        Some(Decoded { first, ops, shape, serial: self.dropped.wrapping_add(index) })
    }

    /// Makes the block at the instruction pointer one that [`Self::find`] finds, perhaps under a new
    /// stamp. `None` if its page may not be run, or it starts with no valid instruction.
    #[cold]
    pub(super) fn load(&mut self, core: &mut Core<'_>) -> Option<()> {
        if self.kept.len() == BLOCKS
            || self.ops.len() + MAX_OPS > OPS
            || self.bytes.len() + MAX_BYTES > BYTES
        {
            self.clear();
        }
        if core.memory.is_full() {
            core.memory.flush();
            self.mark_stale();
        }
        let (start, code) = (core.state.ip, fetch(core)?);
        let (key, bytes) = ((start, code.parts[0].0), &code.bytes[..code.length]);
        let is_same = |it: &Kept| bytes.starts_with(&self.bytes[it.first_byte..][..it.length]);
        let kept = match self.kept.get(&key).copied().filter(is_same) {
            Some(kept) => kept,
            None => {
                let (first_op, first_byte) = (self.ops.len(), self.bytes.len());
                let add = |op| self.ops.push(op);
                let Extent { shape, count, length } =
                    decode_block(start, bytes, MAX_COUNT, self.has_operations, add)?;
                self.ops[first_op].block_count = count;
                self.shapes.resize(self.ops.len(), shape);
                self.bytes.extend_from_slice(&bytes[..length.into()]);
                let kept = Kept { first_op: first_op as u32, first_byte, length: length.into() };
                self.kept.insert(key, kept);
                kept
            }
        };
        let mut left = kept.length;
        for (physical, length) in code.parts {
            if length.min(left) > 0 {
                core.memory.guard_code(physical, length.min(left) as u64);
            }
            left -= length.min(left);
        }
        self.ops[kept.first_op as usize].stamp.set(self.stamp(core.state.is_user()));
        self.recent[slot(start)] = kept.first_op;
        Some(())
    }

    /// A block of the one instruction at the instruction pointer, which is not kept.
    pub(super) fn decode_one(&mut self, core: &mut Core<'_>) -> Option<Decoded<'_>> {
        let (code, mut scratch) = (fetch(core)?, self.ops.iter_mut());
        let (start, bytes) = (core.state.ip, &code.bytes[..code.length]);
        let Extent { shape, .. } = decode_block(start, bytes, 1, self.has_operations, |op| {
            if let Some(slot) = scratch.next() {
                *slot = op;
            }
        })?;
        Some(Decoded { shape, serial: 0, ..self.starting_with(0)? })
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

/// Of a block: its instructions that can run, and the bytes that it was decoded from.
#[derive(Default)]
struct Extent {
    shape: Shape,
    count: u8,
    length: u8,
}

/// Gives `add` the ops of at most `max_count` instructions, and then one that ends the block.
/// `None` if the first instruction is not valid, or is cut short.
fn decode_block(
    start: u64,
    bytes: &[u8],
    max_count: u8,
    with_operations: bool,
    mut add: impl FnMut(Op),
) -> Option<Extent> {
    let (instructions, count) = read_block(start, bytes, max_count);
    let instructions = instructions.get(..count).filter(|it| !it.is_empty())?;
    let mut sets_flags = [true; MAX_COUNT as usize];
    for (index, it) in instructions.iter().enumerate().skip(1).rev() {
        sets_flags[index - 1] = decode::are_flags_live(it, sets_flags[index]);
    }
    let (mut block, mut not_taken, mut last) = (Extent::default(), 0u16, None);
    let place = |op, not_taken: u16, count| Op {
        count,
        not_taken,
        not_taken_count: not_taken.count_ones() as u8,
        ..op
    };
    for (it, sets_flags) in instructions.iter().zip(sets_flags) {
        let (op, length) = (decode::op(it, sets_flags, last), it.len() as u8);
        last = op.as_ref().filter(|it| it.form.target.is_register()).map(|it| it.target);
        let flow = op.as_ref().map(|it| it.flow);
        add(place(
            op.unwrap_or(Op { address: it.ip(), ..Op::refused() }),
            not_taken,
            block.count + 1,
        ));
        block.length += length;
        let Some(flow) = flow else { break };
        block.shape.lengths |= u64::from(length) << (4 * block.count);
        if with_operations {
            block.shape.operations |= (operation(it) as u64) << (4 * block.count);
        }
        not_taken |= u16::from(flow == Flow::Taken) << block.count;
        block.count += 1;
    }
    let mut end = Op { address: start.wrapping_add(block.length.into()), ..Op::refused() };
    end.handler = |core, ops, _| ops.first().inspect(|op| core.state.ip = op.address);
    add(place(end, not_taken, block.count));
    Some(block)
}

/// The instructions up to the first that always branches, and their number. One that is cut short
/// now is left out, since it may be whole once the next page is mapped.
fn read_block(
    start: u64,
    bytes: &[u8],
    max_count: u8,
) -> ([Instruction; MAX_COUNT as usize], usize) {
    // A branch with a size prefix differs by vendor. As AMD's it has 16 bits, and so is refused.
    let mut decoder = Decoder::with_ip(64, bytes, start, DecoderOptions::AMD);
    let (mut instructions, mut count) = ([Instruction::default(); MAX_COUNT as usize], 0);
    for it in &mut instructions[..max_count.into()] {
        decoder.decode_out(it);
        count += usize::from(!it.is_invalid());
        if it.is_invalid() || !matches!(flow(it, 0, true), Flow::Straight | Flow::Taken) {
            break;
        }
    }
    (instructions, count)
}
