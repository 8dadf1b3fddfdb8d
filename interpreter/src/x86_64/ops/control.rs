//! Near branches. One to an address that is not canonical faults itself, and so is KVM's.

use iced_x86::{Code, ConditionCode, Instruction};

use crate::x86_64::op::{End, Handler, Op, conditional_handler, handler};
use crate::x86_64::operands::{Operands, Place};
use crate::x86_64::state::{RCX, State};

pub(super) fn handler(it: &Instruction, op: &mut Op) -> Option<Handler> {
    use Code::*;
    let form = op.form;
    // A fixed target is checked once, against the narrowest address space.
    let is_fixed = it.op0_kind() == iced_x86::OpKind::NearBranch64;
    if is_fixed && !State::is_always_canonical(op.immediate) {
        return None;
    }
    Some(match it.code() {
        Jmp_rel8_64 | Jmp_rel32_64 | Jmp_rm64 => handler!(on_words, form, jump),
        Call_rel32_64 | Call_rm64 => handler!(on_words, form, call),
        Retnq => handler!(on_words, form, ret),
        Jrcxz_rel8_64 => handler!(on_words, form, jrcxz),
        // On AMD, a repeat prefix changes the condition.
        Loop_rel8_64_RCX | Loope_rel8_64_RCX | Loopne_rel8_64_RCX
            if !it.has_rep_prefix() && !it.has_repne_prefix() =>
        {
            conditional_handler!(rare, form, it.condition_code(), count_down)
        }
        _ if is_fixed && it.is_jcc_short_or_near() => {
            conditional_handler!(on_words, form, it.condition_code(), jcc)
        }
        _ => return None,
    })
}

#[inline(always)]
fn destination(it: &mut Operands) -> Option<u64> {
    let target = it.target()?;
    (it.form.target == Place::Immediate || it.state().is_canonical(target)).then_some(target)
}

#[inline(always)]
fn go_to(it: &mut Operands, target: u64) -> End {
    it.state().ip = target;
    End::Retired
}

#[inline(always)]
fn jump(it: &mut Operands) -> Option<End> {
    destination(it).map(|target| go_to(it, target))
}

#[inline(always)]
fn call(it: &mut Operands) -> Option<End> {
    let target = destination(it)?;
    it.push(it.op.next())?;
    Some(go_to(it, target))
}

#[inline(always)]
fn ret(it: &mut Operands) -> Option<End> {
    let target = it.top().filter(|&target| it.state().is_canonical(target))?;
    it.drop_top();
    Some(go_to(it, target))
}

#[inline(always)]
fn branch_if(it: &mut Operands, is_taken: bool) -> Option<Option<End>> {
    Some(is_taken.then(|| go_to(it, it.op.immediate)))
}

#[inline(always)]
fn jcc(it: &mut Operands, condition: ConditionCode) -> Option<Option<End>> {
    branch_if(it, it.flags().meet(condition))
}

#[inline(always)]
fn jrcxz(it: &mut Operands) -> Option<Option<End>> {
    branch_if(it, it.register(RCX) == 0)
}

fn count_down(it: &mut Operands, condition: ConditionCode) -> Option<Option<End>> {
    let left = it.register(RCX).wrapping_sub(1);
    it.set_register(RCX, left);
    branch_if(it, left != 0 && it.flags().meet(condition))
}
