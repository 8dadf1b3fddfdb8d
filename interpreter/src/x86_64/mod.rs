//! The interpreter of 64-bit x86 code.
//!
//! An instruction either runs whole, or is left untouched for KVM to step. That holds for any that
//! is unknown here, would fault, reaches a device, or would set a page's accessed or dirty bit. So
//! the interpreter raises no exception and changes no page table by itself. A repeated string
//! instruction may stop between two elements, as it may on a CPU.
//!
//! ```text
//! bytes -> decode -> Ops of a block -> BlockCache -> run -> Counts, and a Block for each
//! ```

#![expect(clippy::cast_possible_truncation, reason = "an operand is the low bytes of a word")]

mod block_cache;
mod branch;
mod decode;
mod flags;
mod memory;
mod op;
mod operands;
mod operation;
mod ops;
mod paging;
mod state;
#[cfg(test)]
mod tests;
mod tlb;

use std::cell::Cell;
use std::ops::Range;

use self::block_cache::{BlockCache, Decoded, Shape};
pub use self::branch::flow;
pub use self::memory::Bank;
use self::memory::Memory;
use self::op::{End, Op};
pub use self::operation::operation;
pub use self::state::{Control, Extended, Msrs, State};
use crate::{Block, Counts, Flow};

/// The most bytes that string instructions handle in one [`Interpreter::run`].
const STRING_BYTES: u64 = 1 << 18;

/// A part of the [`State`] that is dear to get, and so is asked for only when it is used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// [`State::msrs`].
    Msrs,
    /// [`State::extended`].
    Extended,
    /// [`State::tsc`].
    Tsc,
}

/// Why [`Interpreter::run`] has returned.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Exit {
    /// The next instruction is KVM's.
    #[default]
    Refused,
    /// It can run once the state has this part.
    Needs(Need),
    /// It can go on: a limit is near, the mode has changed, or the caller has asked for a stop.
    Paused,
    /// The last instruction has written to code, or to a watched address.
    Wrote,
}

/// How far a run may go.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The most instructions, at least 1.
    pub instructions: u64,
    /// Whether to stop after an instruction that turns interrupts on.
    pub stops_for_interrupts: bool,
    /// Whether to count operations too, which is slower.
    pub counts_operations: bool,
}

/// What a run has done.
#[derive(Clone, Copy, Debug)]
pub struct Outcome {
    /// All of it is in the mode that the run began in.
    pub counts: Counts,
    /// Why it has ended.
    pub exit: Exit,
    /// How many instructions had retired with the last STI that turned interrupts on.
    last_sti: Option<u64>,
}

impl Outcome {
    /// Whether that STI was the last instruction, right after which no interrupt may come.
    pub fn is_in_shadow(&self) -> bool {
        self.last_sti == Some(self.counts.instructions)
    }
}

/// It is shown each block with the state after it, and says whether to go on.
pub type BlockHook<'a> = &'a mut dyn FnMut(&Block, &State) -> bool;

/// What an instruction works on.
struct Core<'m> {
    state: State,
    memory: Memory<'m>,
    /// How the block that has just run has ended.
    end: End,
    /// Why the instruction that has just declined to run did so.
    exit: Exit,
    /// What is left of [`STRING_BYTES`].
    string_bytes: u64,
    is_only_cpu: bool,
}

impl Core<'_> {
    /// Leaves the instruction for later.
    #[cold]
    fn decline<T>(&mut self, exit: Exit) -> Option<T> {
        self.exit = exit;
        None
    }
}

/// One vCPU's interpreter. It allocates only as it is made.
pub struct Interpreter<'m> {
    core: Core<'m>,
    blocks: BlockCache,
}

impl<'m> Interpreter<'m> {
    /// `is_only_cpu` says that no other CPU uses this RAM.
    pub fn new(ram: Vec<Bank<'m>>, is_only_cpu: bool) -> Self {
        let (state, memory) = (State::default(), Memory::new(ram));
        let core = Core {
            state,
            memory,
            end: End::Retired,
            exit: Exit::Refused,
            string_bytes: 0,
            is_only_cpu,
        };
        Self { core, blocks: BlockCache::new() }
    }

    /// The registers. Call [`Self::flush`] after a change to those that control paging.
    pub fn state(&mut self) -> &mut State {
        &mut self.core.state
    }

    /// Forgets translations, and checks code as [`Self::recheck_code`] does.
    pub fn flush(&mut self) {
        self.core.memory.flush();
        self.blocks.mark_stale();
    }

    /// Compares each block with memory before it next runs. Call it when another may have changed
    /// code that this CPU must see.
    pub fn recheck_code(&mut self) {
        self.blocks.mark_stale();
    }

    /// Ends each run after a write to one of these virtual addresses.
    pub fn watch(&mut self, ranges: &[Range<u64>; 2]) {
        self.core.memory.watch(ranges);
    }

    /// Whether it may have written to RAM since the last call.
    pub fn take_has_written(&mut self) -> bool {
        self.core.memory.take_has_written()
    }

    /// Runs 64-bit code from the state's instruction pointer.
    pub fn run(&mut self, limits: Limits, mut hook: Option<BlockHook<'_>>) -> Outcome {
        if !limits.counts_operations {
            return self.run_with_hook(limits, hook);
        }
        self.blocks.keep_operations();
        let mut counts = Counts::default();
        let count = &mut |block: &Block, state: &State| {
            counts.add_operations(block);
            hook.as_mut().is_none_or(|it| it(block, state))
        };
        let mut outcome = self.run_with_hook(limits, Some(count));
        outcome.counts.operations = counts.operations;
        outcome
    }

    fn run_with_hook(&mut self, limits: Limits, mut hook: Option<BlockHook<'_>>) -> Outcome {
        let counts = Counts { is_user: self.core.state.is_user(), ..Counts::default() };
        let mut outcome = Outcome { counts, exit: Exit::Refused, last_sti: None };
        if !self.core.state.is_supported() {
            return outcome;
        }
        self.core.memory.set_mode(counts.is_user);
        (self.core.string_bytes, self.core.exit) = (STRING_BYTES, Exit::Refused);
        if limits.instructions > 1 {
            outcome.exit = match &mut hook {
                None => self.run_blocks(limits, &mut outcome, |_, _| true),
                Some(hook) => self.run_blocks(limits, &mut outcome, hook),
            };
        }
        let is_too_long = limits.instructions == 1 || outcome.exit == Exit::Paused;
        if outcome.exit == Exit::Wrote || is_too_long && outcome.counts.instructions == 0 {
            outcome.exit = self.run_alone(&mut outcome, hook);
        }
        outcome
    }

    /// Runs whole blocks. [`Exit::Wrote`] here means that the next instruction would.
    #[inline(always)]
    fn run_blocks(
        &mut self,
        limits: Limits,
        outcome: &mut Outcome,
        mut hook: impl FnMut(&Block, &State) -> bool,
    ) -> Exit {
        let (Self { core, blocks }, no_guess) = (self, Cell::new(0));
        loop {
            let (stamp, mut guess) = (blocks.stamp(outcome.counts.is_user), &no_guess);
            while let Some(decoded) = blocks.find(core.state.ip, stamp, guess) {
                if u64::from(decoded.first.block_count) + outcome.counts.instructions
                    > limits.instructions
                {
                    return Exit::Paused;
                }
                let Some(last) = (decoded.first.handler)(core, decoded.ops, 0) else {
                    return Exit::Refused;
                };
                guess = &last.successor;
                if core.end == End::Retired {
                    if core.retire(decoded, last, last.count, last.flow, outcome, &mut hook) {
                        continue;
                    }
                    return Exit::Paused;
                }
                match core.end_block(decoded, last, outcome, &mut hook) {
                    (End::Declined, true) => return std::mem::take(&mut core.exit),
                    (End::Enabled | End::Shadowed, true) if !limits.stops_for_interrupts => {}
                    _ => return Exit::Paused,
                }
            }
            if blocks.load(core).is_none() {
                return Exit::Refused;
            }
        }
    }

    /// Runs one instruction, as memory now has it, and lets it write anywhere.
    fn run_alone(&mut self, outcome: &mut Outcome, mut hook: Option<BlockHook<'_>>) -> Exit {
        let Some(decoded) = self.blocks.decode_one(&mut self.core) else { return Exit::Refused };
        self.core.memory.lift_guards();
        let hook = |block: &Block, state: &State| hook.as_mut().is_none_or(|it| it(block, state));
        let last = (decoded.first.handler)(&mut self.core, decoded.ops, 0).unwrap_or(decoded.first);
        let (end, _) = self.core.end_block(decoded, last, outcome, hook);
        let passed = self.core.memory.restore_guards();
        if passed.code {
            self.flush();
        }
        match end {
            End::Declined => std::mem::take(&mut self.core.exit),
            _ if passed.code || passed.watch => Exit::Wrote,
            _ => Exit::Paused,
        }
    }
}

impl Core<'_> {
    /// Follows a block that has ended in any way at `last`. Says how, and what `hook` has answered.
    #[inline(always)]
    fn end_block(
        &mut self,
        decoded: Decoded<'_>,
        last: &Op,
        outcome: &mut Outcome,
        hook: impl FnMut(&Block, &State) -> bool,
    ) -> (End, bool) {
        let end = std::mem::replace(&mut self.end, End::Retired);
        let (count, flow) = match end {
            End::Declined => {
                self.state.ip = last.address;
                (last.count - 1, Flow::Straight)
            }
            _ => (last.count, last.flow),
        };
        if count == 0 {
            return (end, true);
        }
        if end == End::Shadowed {
            outcome.last_sti = Some(outcome.counts.instructions + u64::from(count));
        }
        (end, self.retire(decoded, last, count, flow, outcome, hook))
    }

    /// Counts a block's first `count` instructions, and shows them to `hook`.
    #[inline(always)]
    fn retire(
        &self,
        Decoded { first, shape: Shape { lengths, operations, .. }, serial, .. }: Decoded<'_>,
        last: &Op,
        count: u8,
        flow: Flow,
        outcome: &mut Outcome,
        mut hook: impl FnMut(&Block, &State) -> bool,
    ) -> bool {
        let Counts { is_user, instructions, branches, .. } = &mut outcome.counts;
        *instructions += u64::from(count);
        branches[flow as usize] += 1;
        branches[Flow::NotTaken as usize] += u64::from(last.not_taken_count);

        let sp_after = self.state.sp();
        let sp_before = match flow {
            Flow::Call => sp_after.wrapping_add(8),
            Flow::Return => sp_after.wrapping_sub(8),
            _ => sp_after,
        };
        let (start, is_user, target, not_taken) =
            (first.address, *is_user, self.state.ip, last.not_taken);
        #[rustfmt::skip]
        let block = Block {
            start, is_user, flow, target, sp_before, sp_after, count, lengths, operations,
            not_taken, serial,
        };
        hook(&block, &self.state)
    }
}
