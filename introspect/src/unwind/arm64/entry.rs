//! What an exception has interrupted, seen from within Linux's entry code.
//!
//! `kernel_entry` (arch/arm64/kernel/entry.S) moves the registers into a `struct pt_regs` at the
//! stack pointer, and `kernel_exit` moves them back. The instructions that are still to come show
//! where each one is.

use super::code::{popped_bytes, straight_line};
use super::saved::{FP, Interrupted, LR, SP};
use super::{Register, Registers};
use crate::memory::{VirtAddr, VirtualMemory};
use crate::unwind::Visitor;

/// `stp x28, x29, [sp, #224]`
const SAVE_FP: u32 = 0xa90e_77fc;
/// `stp x30, x21, [sp, #240]`, where X21 holds the interrupted stack pointer.
const SAVE_LR_AND_SP: u32 = 0xa90f_57fe;
/// `stp x22, x23, [sp, #256]`, the last of the stores that a walk needs.
const SAVE_PC: u32 = 0xa910_5ff6;
/// `mrs x30, tpidrro_el0`: the trampoline of page-table isolation has put X30 there.
const RECOVER_LR: u32 = 0xd53b_d07e;
const ERET: u32 = 0xd69f_03e0;

/// `now` are the registers in entry code. `None` if the code is not as described, or if it was
/// itself interrupted before it had saved all.
pub(super) fn interrupted(
    memory: &impl VirtualMemory,
    now: Registers,
    is_leaf: bool,
    visitor: &mut impl Visitor,
) -> Option<Interrupted> {
    let mut live = |register| if is_leaf { visitor.register(register) } else { None };
    let saved = |offset| memory.read_u64(VirtAddr(now.sp) + offset);
    let (mut saves_fp, mut saves_lr, mut lacks_lr) = (false, false, false);
    for word in straight_line(memory, now.ip) {
        let (fp, lr) = match word {
            SAVE_PC => {
                let fp = if saves_fp { now.fp } else { saved(FP)? };
                let lr = if saves_lr { now.lr } else { saved(LR)? };
                (fp, if lacks_lr { 0 } else { lr })
            }
            ERET => (now.fp, now.lr),
            _ if popped_bytes(word).is_some() => {
                return Interrupted::at(memory, now.sp);
            }
            _ => {
                saves_fp |= word == SAVE_FP;
                saves_lr |= word == SAVE_LR_AND_SP;
                lacks_lr |= word == RECOVER_LR;
                continue;
            }
        };
        // Linux replaces the user's stack pointer with that of its current task.
        let sp = match live(Register::SpEl0)? {
            sp if sp.cast_signed() >= 0 => sp,
            _ if word == ERET => now.sp,
            _ if saves_lr => live(Register::X(21))?,
            _ => saved(SP)?,
        };
        let registers = Registers { ip: live(Register::Elr)?, sp, fp, lr };
        return Interrupted::new(registers, live(Register::Spsr)?, None);
    }
    None
}
