//! Instructions that have retired, and the events that they count as.

use tprof_vpmu::Event;

/// Where an instruction has sent the CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Flow {
    /// To the one after it.
    Straight,
    /// Elsewhere, as it always does.
    Jump,
    /// Elsewhere, because its condition held.
    Taken,
    /// To the one after it, because its condition did not hold.
    NotTaken,
    /// Into a function.
    Call,
    /// Out of one.
    Return,
    /// Into the kernel: a system call or a software interrupt.
    Enter,
    /// Back from a system call or a handler.
    Leave,
    /// To another code segment.
    Far,
}

impl Flow {
    const BRANCHES: [Self; 8] = {
        use Flow::*;
        [Jump, Taken, NotTaken, Call, Return, Enter, Leave, Far]
    };

    /// The events that flows tell. An instruction takes one cycle, so no cycle is a stall.
    pub const EVENTS: [Event; 14] = [
        Event::Cycles,
        Event::RefCycles,
        Event::Instructions,
        Event::Branches,
        Event::ConditionalBranches,
        Event::TakenBranches,
        Event::Calls,
        Event::Returns,
        Event::TakenConditionalBranches,
        Event::NotTakenBranches,
        Event::FarBranches,
        Event::ExceptionReturns,
        Event::FrontendStalls,
        Event::BackendStalls,
    ];

    /// That of a conditional branch.
    pub fn conditional(is_taken: bool) -> Self {
        if is_taken { Self::Taken } else { Self::NotTaken }
    }

    /// Whether an instruction with this flow counts as one `event`.
    #[inline]
    pub fn is(self, event: Event) -> bool {
        match (event, self) {
            (Event::Cycles | Event::RefCycles | Event::Instructions, _) => true,
            (_, Self::Straight) => false,
            (Event::TakenBranches, flow) => flow != Self::NotTaken,
            (Event::FarBranches, flow) => flow.is_far(),
            (Event::Branches, _)
            | (Event::TakenConditionalBranches, Self::Taken)
            | (Event::NotTakenBranches, Self::NotTaken)
            | (Event::ExceptionReturns, Self::Leave)
            | (Event::ConditionalBranches, Self::Taken | Self::NotTaken)
            | (Event::Calls, Self::Call)
            | (Event::Returns, Self::Return) => true,
            _ => false,
        }
    }

    /// Whether it may change the code segment or the privilege.
    pub fn is_far(self) -> bool {
        matches!(self, Self::Enter | Self::Leave | Self::Far)
    }
}

/// What an instruction does, as far as a PMU has an event for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Operation {
    /// None of the rest.
    #[default]
    Other,
    /// It reads memory, be that the stack.
    Load,
    /// It writes memory.
    Store,
    /// It does both.
    LoadAndStore,
    /// It only hints that memory will be used.
    Prefetch,
    /// NOP or ENDBR.
    Nop,
    /// CPUID.
    Cpuid,
    /// CLFLUSH.
    CacheFlush,
}

impl Operation {
    const ALL: [Self; 8] = {
        use Operation::*;
        [Other, Load, Store, LoadAndStore, Prefetch, Nop, Cpuid, CacheFlush]
    };

    /// The events that operations tell.
    pub const EVENTS: [Event; 6] = {
        use Event::*;
        [Loads, Stores, MemoryAccesses, Nops, Cpuids, CacheFlushes]
    };

    /// That of an instruction which is none of the special ones.
    pub fn of_accesses(loads: bool, stores: bool) -> Self {
        Self::ALL[usize::from(loads) | usize::from(stores) << 1]
    }

    /// Whether an instruction with this operation counts as one `event`.
    pub fn is(self, event: Event) -> bool {
        matches!(
            (event, self),
            (Event::Loads | Event::MemoryAccesses, Self::Load | Self::LoadAndStore)
                | (Event::Stores | Event::MemoryAccesses, Self::Store | Self::LoadAndStore)
                | (Event::Nops, Self::Nop)
                | (Event::Cpuids, Self::Cpuid)
                | (Event::CacheFlushes, Self::CacheFlush)
        )
    }
}

/// How many instructions of each flow and operation have retired in one mode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// Whether they began unprivileged.
    pub is_user: bool,
    /// All of them.
    pub instructions: u64,
    /// By [`Flow`]. The slot of the straight ones is not read.
    pub(crate) branches: [u64; 1 + Flow::BRANCHES.len()],
    /// By [`Operation`]. The interpreter fills these only when it is asked to.
    pub(crate) operations: [u64; Operation::ALL.len()],
}

impl Counts {
    /// How many have a flow that passes `test`.
    #[inline]
    pub fn matching(&self, test: impl Fn(Flow) -> bool) -> u64 {
        let branches = Flow::BRANCHES.map(|flow| (flow, self.branches[flow as usize]));
        let straight = self.instructions - branches.iter().map(|it| it.1).sum::<u64>();
        let all = branches.into_iter().chain([(Flow::Straight, straight)]);
        all.filter(|&(flow, _)| test(flow)).map(|(_, count)| count).sum()
    }

    /// How many have an operation that passes `test`.
    pub fn performing(&self, test: impl Fn(Operation) -> bool) -> u64 {
        Operation::ALL
            .into_iter()
            .filter(|&it| test(it))
            .map(|it| self.operations[it as usize])
            .sum()
    }

    /// Adds the operations of a block that has been counted.
    #[inline]
    pub(crate) fn add_operations(&mut self, block: &Block) {
        for index in 0..block.count {
            self.operations[(block.operations >> (4 * index) & 7) as usize] += 1;
        }
    }
}

/// From 1 to 16 instructions that lie next to each other, and have retired in that order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    /// The address of the first.
    pub start: u64,
    /// Whether they began unprivileged.
    pub is_user: bool,
    /// Where the last has led. The others went straight on, or were branches that were not taken.
    pub flow: Flow,
    /// The address of the instruction that is to run next.
    pub target: u64,
    /// The stack pointer just before the last one, if that was a branch.
    pub sp_before: u64,
    /// The stack pointer after it.
    pub sp_after: u64,
    pub(crate) count: u8,
    /// Four bits for each instruction, from the low ones.
    pub(crate) lengths: u64,
    /// Likewise, each one's [`Operation`].
    pub(crate) operations: u64,
    /// One bit for each that is a branch that was not taken.
    pub(crate) not_taken: u16,
    /// The same for two blocks only if they start with the same code in the same page. 0 if that is
    /// not known.
    pub(crate) serial: u32,
}

/// One of a block's instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Instruction {
    /// Where it starts.
    pub address: u64,
    /// The address just past it.
    pub next: u64,
    /// Where it has led.
    pub flow: Flow,
}

impl Block {
    /// One instruction, with the stack pointer before and after it.
    pub fn single(it: Instruction, is_user: bool, target: u64, sp: [u64; 2]) -> Self {
        Self {
            start: it.address,
            is_user,
            flow: it.flow,
            target,
            sp_before: sp[0],
            sp_after: sp[1],
            count: 1,
            lengths: it.next.wrapping_sub(it.address),
            operations: 0,
            not_taken: 0,
            serial: 0,
        }
    }

    /// This block of one instruction, which performs `operation`.
    pub fn performing(self, operation: Operation) -> Self {
        Self { operations: operation as u64, ..self }
    }

    /// A number that two blocks share only if they are the same instructions with the same flows.
    /// A block that has run alone has none.
    #[inline]
    pub fn id(&self) -> Option<u64> {
        let end = u64::from(self.count) << 8 | self.flow as u64;
        (self.serial != 0).then_some(u64::from(self.serial) << 16 | end)
    }

    /// In the order in which they ran.
    pub fn instructions(&self) -> impl Iterator<Item = Instruction> + use<> {
        let Self { start, flow, count, lengths, not_taken, .. } = *self;
        (0..count).scan(start, move |next, index| {
            let address = *next;
            *next = address.wrapping_add(lengths >> (4 * index) & 15);
            let flow = match not_taken >> index & 1 {
                1 => Flow::NotTaken,
                _ if index + 1 == count => flow,
                _ => Flow::Straight,
            };
            Some(Instruction { address, next: *next, flow })
        })
    }

    /// Its instructions, by flow and operation.
    pub fn counts(&self) -> Counts {
        let (is_user, instructions) = (self.is_user, self.count.into());
        let mut counts = Counts { is_user, instructions, ..Counts::default() };
        for instruction in self.instructions() {
            counts.branches[instruction.flow as usize] += 1;
        }
        counts.add_operations(self);
        counts
    }
}
