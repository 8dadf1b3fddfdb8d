//! From an exclusive load to its store.
//!
//! Any exception between the two makes the store fail, so a stepped guest would try for ever. The
//! sequence is run in one go instead, up to a breakpoint on each way out. Such code is short and
//! runs straight through, so the way that it took says what it ran.

use tprof_introspect::memory::{VirtAddr, VirtualMemory};

use super::instruction::{Instruction, LENGTH};
use crate::Flow;

/// The architecture promises progress only if the two are within 128 bytes.
pub(super) const LONGEST: usize = 32;

#[derive(Clone, Copy)]
pub(super) struct Sequence {
    pub(super) start: VirtAddr,
    /// Just past the store.
    pub(super) end: VirtAddr,
    /// A conditional branch that leaves it, and where to.
    pub(super) escape: Option<(VirtAddr, VirtAddr)>,
}

impl Sequence {
    /// `None` for a load that no store follows, as in a loop that waits with WFE.
    pub(super) fn at(start: VirtAddr, memory: &impl VirtualMemory) -> Option<Self> {
        let mut escape = None;
        for address in (1..LONGEST as u64).map(|n| start + n * LENGTH) {
            let instruction = Instruction(memory.read_u32(address)?);
            if instruction.is_exclusive_store() {
                return Some(Self { start, end: address + LENGTH, escape });
            }
            let target = instruction.condition_target(address);
            let leaves = target.is_some_and(|to| to > address) && escape.is_none();
            if instruction.spins() || instruction.flow(false) != Flow::Straight && !leaves {
                return None;
            }
            escape = escape.or(target.map(|to| (address, to)));
        }
        None
    }
}
