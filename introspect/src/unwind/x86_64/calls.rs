//! Whether the call before a return address can have led to a given function.
//!
//! A direct call leads to its target, and to all that the target jumps or runs on to: its tail
//! calls and its cold part. An indirect call or jump may lead to any function whose address is
//! taken.

use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions, FlowControl, Mnemonic};
use rustc_hash::{FxHashMap, FxHashSet};

use super::follows_call;
use crate::memory::{VirtAddr, VirtualMemory};

/// Only so much of a function is decoded.
const MAX_FUNCTION_BYTES: u64 = 32 << 10;
/// A dispatcher of system calls jumps to some 400.
const MAX_TARGETS: usize = 1024;
/// The most jumps that are followed from one call.
const MAX_STEPS: usize = 2 * MAX_TARGETS;
/// When this many functions' jumps are known, all are forgotten.
const MAX_REMEMBERED: usize = 1 << 14;

/// What [`Calls`] needs to know of a function.
#[derive(Clone, Debug)]
pub struct Function {
    /// Its addresses.
    pub range: Range<u64>,
    /// Whether it stands in for an indirect branch.
    pub is_thunk: bool,
    /// False if nothing is known to hold its address.
    pub is_address_taken: bool,
}

/// How well a call explains a function.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    /// Not at all.
    Never,
    /// Only by a pointer that nothing is known to hold.
    Unlikely,
    /// By a pointer.
    Possibly,
    /// By direct branches alone.
    Surely,
}

/// The ways out of a function, other than by a return.
#[derive(Default)]
struct Jumps {
    targets: Vec<u64>,
    is_indirect: bool,
}

/// Remembers the jumps of the functions that it has read.
#[derive(Default)]
pub struct Calls {
    jumps: FxHashMap<u64, Jumps>,
    answers: FxHashMap<[u64; 2], Reach>,
}

impl Calls {
    /// Whether a call that returns to `returns_to` can be running the code at `address`.
    pub fn reach(
        &mut self,
        memory: &impl VirtualMemory,
        function_at: &mut impl FnMut(u64) -> Option<Function>,
        [returns_to, address]: [u64; 2],
    ) -> Reach {
        if self.answers.len().max(self.jumps.len()) >= MAX_REMEMBERED {
            *self = Self::default();
        }
        if let Some(&known) = self.answers.get(&[returns_to, address]) {
            return known;
        }
        let answer = match function_at(address) {
            _ if !follows_call(memory, returns_to) => Reach::Never,
            Some(callee) => self.search(memory, function_at, returns_to, &callee),
            None => Reach::Possibly,
        };
        *self.answers.entry([returns_to, address]).or_insert(answer)
    }

    fn search(
        &mut self,
        memory: &impl VirtualMemory,
        function_at: &mut impl FnMut(u64) -> Option<Function>,
        returns_to: u64,
        callee: &Function,
    ) -> Reach {
        let by_pointer = if callee.is_address_taken { Reach::Possibly } else { Reach::Unlikely };
        let mut call = [0; 5];
        let (Some(()), [0xe8, distance @ ..]) =
            (memory.read(VirtAddr(returns_to.wrapping_sub(5)), &mut call), call)
        else {
            return by_pointer;
        };
        let mut targets = vec![returns_to.wrapping_add_signed(i32::from_le_bytes(distance).into())];
        let (mut seen, mut answer) = (FxHashSet::default(), Reach::Never);
        for _ in 0..MAX_STEPS {
            let Some(target) = targets.pop() else { return answer };
            if callee.range.contains(&target) {
                return Reach::Surely;
            }
            match function_at(target) {
                Some(it) if seen.contains(&it.range.start) => {}
                Some(it) if !it.is_thunk => {
                    seen.insert(it.range.start);
                    let jumps = self
                        .jumps
                        .entry(it.range.start)
                        .or_insert_with(|| Jumps::of(memory, it.range));
                    targets.extend(&jumps.targets);
                    answer = if jumps.is_indirect { by_pointer } else { answer };
                }
                _ => answer = by_pointer,
            }
        }
        by_pointer
    }
}

impl Jumps {
    fn of(memory: &impl VirtualMemory, function: Range<u64>) -> Self {
        let length = function.end.saturating_sub(function.start).min(MAX_FUNCTION_BYTES);
        let mut code = vec![0; length.try_into().unwrap_or_default()];
        let is_indirect = memory.read(VirtAddr(function.start), &mut code).is_none();
        let (mut jumps, mut runs_on) = (Self { is_indirect, ..Self::default() }, true);
        let decoder = Decoder::with_ip(64, &code, function.start, DecoderOptions::NONE);
        for instruction in decoder.into_iter().filter(|it| it.mnemonic() != Mnemonic::Nop) {
            let flow = instruction.flow_control();
            runs_on = matches!(flow, FlowControl::Next | FlowControl::ConditionalBranch);
            jumps.is_indirect |= flow == FlowControl::IndirectBranch;
            let target = instruction.near_branch_target();
            if matches!(flow, FlowControl::UnconditionalBranch | FlowControl::ConditionalBranch)
                && !function.contains(&target)
            {
                jumps.targets.push(target);
            }
        }
        jumps.targets.extend(runs_on.then_some(function.end));
        jumps.targets.sort_unstable();
        jumps.targets.dedup();
        jumps.is_indirect |= jumps.targets.len() > MAX_TARGETS;
        jumps.targets.truncate(MAX_TARGETS);
        jumps.targets.shrink_to_fit();
        jumps
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Functions of 16 bytes each, from address 0.
    struct Text(Vec<[u8; 16]>);

    impl VirtualMemory for Text {
        fn read(&self, at: VirtAddr, into: &mut [u8]) -> Option<()> {
            into.copy_from_slice(crate::bytes::slice_at(
                self.0.as_flattened(),
                at.0,
                into.len() as u64,
            )?);
            Some(())
        }
    }

    #[test]
    fn a_call_reaches_its_target_its_tail_calls_and_by_a_pointer_what_has_one() {
        let function =
            |code: &[u8]| std::array::from_fn(|at| code.get(at).copied().unwrap_or(0xcc));
        let text = Text(vec![
            function(&[0xc3]),
            // call 0x20; call *%rax; call 0x40
            function(&[0xe8, 0x0b, 0, 0, 0, 0xff, 0xd0, 0xe8, 0x24, 0, 0, 0, 0x90]),
            // jmp 0x30
            function(&[0xeb, 0x0e]),
            function(&[0xc3]),
            // jmp *%rax
            function(&[0xff, 0xe0]),
        ]);
        let mut function_at = |address: u64| {
            let start = address & !15;
            Some(Function {
                range: start..start + 16,
                is_thunk: false,
                is_address_taken: start == 0,
            })
        };
        let mut calls = Calls::default();
        let mut reach = |returns_to| {
            [0, 0x20, 0x30].map(|it| calls.reach(&text, &mut function_at, [returns_to, it]))
        };
        assert_eq!(reach(0x15), [Reach::Never, Reach::Surely, Reach::Surely]);
        assert_eq!(reach(0x17), [Reach::Possibly, Reach::Unlikely, Reach::Unlikely]);
        assert_eq!(reach(0x1c), [Reach::Possibly, Reach::Unlikely, Reach::Unlikely]);
        assert_eq!(reach(0x1d), [Reach::Never; 3]);
    }
}
