//! The two callers of `ftrace_caller` (arch/arm64/kernel/entry-ftrace.S).
//!
//! A traced function calls it before making a record, with its own return address in X9.
//! `ftrace_caller` makes a record for each of them, and takes both down again before it returns.

use super::Registers;
use super::code::{is_link, popped_bytes, straight_line};
use crate::memory::{VirtualMemory, words};

/// `ldr x29, [sp, #n]`, under its mask.
const RESTORE_FP: (u32, u32) = (0xffc0_03ff, 0xf940_03fd);
/// `ret x9`
const RETURN_BY_X9: u32 = 0xd65f_0120;
/// `br x17`, to a tracer that is called directly.
const DIRECT_JUMP: u32 = 0xd61f_0220;

/// The return addresses of `ftrace_caller` and of the traced function, at the instructions where
/// the frame pointer leads to neither.
pub(super) fn unrecorded_callers(
    memory: &impl VirtualMemory,
    now: Registers,
    x9: impl FnOnce() -> Option<u64>,
) -> Option<[u64; 2]> {
    let mut links = 0;
    for word in straight_line(memory, now.ip) {
        links += u8::from(is_link(word));
        if links == 2 || word == DIRECT_JUMP {
            return Some([now.lr, x9()?]);
        } else if word == RETURN_BY_X9 {
            return Some([x9()?, now.lr]);
        } else if word & RESTORE_FP.0 == RESTORE_FP.1 {
            return None;
        } else if let Some(size) = popped_bytes(word) {
            // The records are still on the stack. The outer one is last, and the inner points to
            // it.
            let outer = now.sp.wrapping_add(size).wrapping_sub(16);
            let mut near =
                [16, 32].into_iter().filter_map(|it| words(memory, outer.wrapping_sub(it)));
            let [_, traced] = near.find(|&[fp, _]| fp == outer)?;
            return words(memory, outer).map(|[_, caller]| [traced, caller]);
        }
    }
    None
}
