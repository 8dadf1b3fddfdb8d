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

    /// The events that can be counted. An instruction takes one cycle.
    pub const EVENTS: [Event; 8] = [
        Event::Cycles,
        Event::RefCycles,
        Event::Instructions,
        Event::Branches,
        Event::ConditionalBranches,
        Event::TakenBranches,
        Event::Calls,
        Event::Returns,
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
            (Event::Branches, _)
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

/// How many instructions of each flow have retired in one mode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// Whether they began unprivileged.
    pub is_user: bool,
    /// All of them.
    pub instructions: u64,
    /// By [`Flow`]. The slot of the straight ones is not read.
    pub(crate) branches: [u64; 1 + Flow::BRANCHES.len()],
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
            not_taken: 0,
            serial: 0,
        }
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

    /// Its instructions, by flow.
    pub fn counts(&self) -> Counts {
        let (is_user, instructions) = (self.is_user, self.count.into());
        let mut counts = Counts { is_user, instructions, ..Counts::default() };
        for instruction in self.instructions() {
            counts.branches[instruction.flow as usize] += 1;
        }
        counts
    }
}
