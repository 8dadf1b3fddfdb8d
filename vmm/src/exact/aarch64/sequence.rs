//! Code that cannot be stepped.
//!
//! Any exception between an exclusive load and its store makes the store fail, so a stepped guest
//! would try for ever. And a stepped WFI need not wait. Each is run in one go instead, up to a
//! breakpoint on each way out. Such code runs straight through, so the way out says what it ran.

use tprof_introspect::memory::{VirtAddr, VirtualMemory};

use super::instruction::{Instruction, LENGTH};
use crate::Flow;

/// The architecture promises progress only if the two are within 128 bytes.
pub(super) const MAX_INSTRUCTIONS: usize = 32;

#[derive(Clone, Copy)]
pub(super) struct Sequence {
    pub(super) start: VirtAddr,
    /// Just past its last instruction.
    pub(super) end: VirtAddr,
    /// A conditional branch that leaves it, and where to.
    pub(super) escape: Option<(VirtAddr, VirtAddr)>,
}

impl Sequence {
    /// The one that begins with `first`. A load that no store follows, as in a loop that waits
    /// with WFE, begins none.
    pub(super) fn at(
        first: Instruction,
        start: VirtAddr,
        memory: &impl VirtualMemory,
    ) -> Option<Self> {
        if !first.is_exclusive_load() {
            return first.is_wfi().then_some(Self { start, end: start + LENGTH, escape: None });
        }
        let mut escape = None;
        for address in (1..MAX_INSTRUCTIONS as u64).map(|n| start + n * LENGTH) {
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
