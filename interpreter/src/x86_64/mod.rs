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

mod block_cache;
mod branch;
mod decode;
mod flags;
mod memory;
mod op;
mod operands;
mod ops;
mod paging;
mod state;
#[cfg(test)]
mod tests;
mod tlb;

use std::ops::Range;

use self::block_cache::{BlockCache, Decoded};
pub use self::branch::flow;
pub use self::memory::Bank;
use self::memory::Memory;
use self::op::{End, Op};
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
}

/// What a run has done.
#[derive(Clone, Copy, Debug)]
pub struct Outcome {
    /// All of it is in the mode that the run began in.
    pub counts: Counts,
    /// Why it has ended.
    pub exit: Exit,
    /// Whether the last instruction was an STI, right after which no interrupt may come.
    pub is_in_shadow: bool,
}

/// It is shown each block with the state after it, and says whether to go on.
pub type BlockHook<'a> = &'a mut dyn FnMut(&Block, &State) -> bool;

/// What an instruction works on.
struct Core<'m> {
    state: State,
    memory: Memory<'m>,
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
        let core = Core { state, memory, exit: Exit::Refused, string_bytes: 0, is_only_cpu };
        Self { core, blocks: BlockCache::new() }
    }

    /// The registers. Call [`Self::flush`] after a change to those that control paging.
    pub fn state(&mut self) -> &mut State {
        &mut self.core.state
    }

    /// Forgets translations, and compares each block with memory before it next runs. Call it
    /// whenever the real CPU has run, or another has changed code that this one must see.
    pub fn flush(&mut self) {
        self.core.memory.flush();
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
        let counts = Counts { is_user: self.core.state.is_user(), ..Counts::default() };
        let mut outcome = Outcome { counts, exit: Exit::Refused, is_in_shadow: false };
        if !self.core.state.is_supported() {
            return outcome;
        }
        self.core.memory.set_mode(counts.is_user);
        self.core.string_bytes = STRING_BYTES;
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
        loop {
            let Self { core, blocks } = self;
            let Some(slot) = blocks.find(core, outcome.counts.is_user) else {
                return Exit::Refused;
            };
            let decoded = blocks.found(slot);
            if u64::from(decoded.count) > limits.instructions - outcome.counts.instructions {
                return Exit::Paused;
            }
            let (end, may_go_on) = core.run_block(decoded, blocks.ops(decoded), outcome, &mut hook);
            match end {
                End::Retired if may_go_on => {}
                End::Declined => {
                    let exit = std::mem::take(&mut self.core.exit);
                    return if may_go_on { exit } else { Exit::Paused };
                }
                End::Enabled | End::Shadowed if may_go_on && !limits.stops_for_interrupts => {}
                _ => return Exit::Paused,
            }
        }
    }

    /// Runs one instruction, as memory now has it, and lets it write anywhere.
    fn run_alone(&mut self, outcome: &mut Outcome, mut hook: Option<BlockHook<'_>>) -> Exit {
        let Some(decoded) = self.blocks.decode_one(&mut self.core) else { return Exit::Refused };
        self.core.memory.lift_guards();
        let hook = |block: &Block, state: &State| hook.as_mut().is_none_or(|it| it(block, state));
        let (end, _) = self.core.run_block(&decoded, self.blocks.ops(&decoded), outcome, hook);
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
    /// Says how the block has ended, and what `hook` has answered.
    #[inline(always)]
    fn run_block(
        &mut self,
        decoded: &Decoded,
        ops: &[Op],
        outcome: &mut Outcome,
        mut hook: impl FnMut(&Block, &State) -> bool,
    ) -> (End, bool) {
        let (core, start) = (self, decoded.start);
        let (last, end) = Op::run_all(core, ops);
        let (count, flow) = match end {
            End::Declined => {
                core.state.ip = start.wrapping_add(last.offset.into());
                (last.count - 1, Flow::Straight)
            }
            _ => (last.count, last.flow),
        };
        if count == 0 {
            return (end, true);
        }
        let Counts { is_user, instructions, branches } = &mut outcome.counts;
        *instructions += u64::from(count);
        branches[flow as usize] += 1;
        branches[Flow::NotTaken as usize] += u64::from(last.not_taken_count);
        outcome.is_in_shadow = end == End::Shadowed;

        let sp_after = core.state.sp();
        let sp_before = match flow {
            Flow::Call => sp_after.wrapping_add(8),
            Flow::Return => sp_after.wrapping_sub(8),
            _ => sp_after,
        };
        let Decoded { lengths, serial, .. } = *decoded;
        let (is_user, target, not_taken) = (*is_user, core.state.ip, last.not_taken);
        #[rustfmt::skip]
        let block = Block {
            start, is_user, flow, target, sp_before, sp_after, count, lengths, not_taken, serial,
        };
        (end, hook(&block, &core.state))
    }
}
