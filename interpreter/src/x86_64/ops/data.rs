//! Moves, exchanges, and the stack.

use std::sync::atomic::{Ordering::SeqCst, fence};

use iced_x86::{ConditionCode, FlowControl, Instruction, Mnemonic, OpKind};

use crate::x86_64::flags::{Flags, ZF};
use crate::x86_64::op::{Handler, Op, conditional_handler, handler};
use crate::x86_64::operands::{Operands, Place};
use crate::x86_64::state::{RAX, RBP, RBX, RCX, RDX, RSP, signed, unused_bits};

pub(super) fn handler(it: &Instruction, op: &mut Op) -> Option<Handler> {
    use Mnemonic::*;
    let (form, condition) = (op.form, it.condition_code());
    let source_size = match it.op1_kind() {
        OpKind::Memory => it.memory_size().size(),
        _ => it.op1_register().size(),
    };
    let moves_words = it.stack_pointer_increment().abs() == 8;
    Some(match (it.mnemonic(), source_size) {
        (Mov | Movnti, _) => handler!(anywhere, form, mov),
        (Movzx, 1) => handler!(loading, form, |it| zero_extend(it, 1)),
        (Movzx, 2) => handler!(loading, form, |it| zero_extend(it, 2)),
        (Movsx, 1) => handler!(loading, form, |it| sign_extend(it, 1)),
        (Movsx, 2) => handler!(loading, form, |it| sign_extend(it, 2)),
        (Movsxd, 4) if form.size == 8 => handler!(loading, form, |it| sign_extend(it, 4)),
        (Movbe, _) => handler!(rare, form, movbe),
        (Bswap, _) if form.size > 2 => handler!(in_registers, form, bswap),
        (Lea, _) => handler!(loading, form, |it| it.set_target(it.address(it.form.source))),
        (Push, _) if moves_words => handler!(on_words, form, push),
        // An address that POP writes to is worked out after the stack pointer has moved.
        (Pop, _) if moves_words && op.base != RSP => handler!(on_words, form, pop),
        (Leave, _) if it.code() == iced_x86::Code::Leaveq => handler!(on_words, form, leave),
        (Xchg, _) => handler!(in_registers, form, xchg),
        (Cmpxchg, _) => handler!(rare, form, cmpxchg),
        (Cmpxchg16b, _) => handler!(rare, form, cmpxchg16b),
        (Cbw, _) => handler!(rare, form, |it| widen(it, 2)),
        (Cwde, _) => handler!(on_words, form, |it| widen(it, 4)),
        (Cdqe, _) => handler!(on_words, form, |it| widen(it, 8)),
        (Cwd, _) => handler!(rare, form, |it| spread_sign(it, 2)),
        (Cdq, _) => handler!(on_words, form, |it| spread_sign(it, 4)),
        (Cqo, _) => handler!(on_words, form, |it| spread_sign(it, 8)),
        (Mfence, _) => handler!(rare, form, mfence),
        _ if condition == ConditionCode::None || it.flow_control() != FlowControl::Next => {
            return None;
        }
        _ if it.op_count() == 1 => conditional_handler!(in_registers, form, condition, set),
        _ if it.op_count() == 2 => conditional_handler!(loading, form, condition, cmov),
        _ => return None,
    })
}

#[inline(always)]
fn mov(it: &mut Operands) -> Option<()> {
    let value = it.source()?;
    it.set_target(value)
}

#[inline(always)]
fn zero_extend(it: &mut Operands, from: u8) -> Option<()> {
    let value = it.source_of_size(from)?;
    it.set_target(value)
}

#[inline(always)]
fn sign_extend(it: &mut Operands, from: u8) -> Option<()> {
    let value = it.source_of_size(from)?;
    it.set_target(signed(value, from).cast_unsigned())
}

fn movbe(it: &mut Operands) -> Option<()> {
    let value = it.source()?;
    it.set_target(value.swap_bytes() >> unused_bits(it.size()))
}

#[inline(always)]
fn bswap(it: &mut Operands) -> Option<()> {
    let unused = unused_bits(it.size());
    it.update(|value| value.swap_bytes() >> unused).map(drop)
}

#[inline(always)]
fn push(it: &mut Operands) -> Option<()> {
    let value = it.target()?;
    it.push(value)
}

#[inline(always)]
fn pop(it: &mut Operands) -> Option<()> {
    let value = it.top()?;
    if it.form.target.is_memory() {
        it.set_target(value)?;
        it.drop_top();
        return Some(());
    }
    it.drop_top();
    it.set_target(value)
}

#[inline(always)]
fn leave(it: &mut Operands) -> Option<()> {
    let frame = it.state()[RBP];
    it.state()[RBP] = it.load(frame, 8)?;
    it.state()[RSP] = frame.wrapping_add(8);
    Some(())
}

#[inline(always)]
fn xchg(it: &mut Operands) -> Option<()> {
    let new = it.source()?;
    let old = it.update(|_| new)?;
    it.set_source(old)
}

/// Of the two registers that it may write, the other keeps its upper half.
fn cmpxchg(it: &mut Operands) -> Option<()> {
    let (expected, new) = (it.register(RAX), it.source()?);
    let old = match it.form.target.is_memory() || it.target()? == expected {
        true => it.update(|old| if old == expected { new } else { old })?,
        false => it.target()?,
    };
    if old != expected {
        it.set_register(RAX, old);
    }
    it.set_flags(Flags::of_difference(expected, old, false, it.size()))
}

/// Safe Rust has no atomic of 16 bytes, so with other CPUs the locked form is KVM's.
fn cmpxchg16b(it: &mut Operands) -> Option<()> {
    let address = it.address(it.form.target);
    if !address.is_multiple_of(16) || it.form.target == Place::Locked && !it.core.is_only_cpu {
        return None;
    }
    let state = &it.core.state;
    let pair = |high, low| u128::from(state[high]) << 64 | u128::from(state[low]);
    let (expected, new, mut bytes) = (pair(RDX, RAX), pair(RCX, RBX), [0; 16]);
    it.core.read(address, &mut bytes)?;
    let old = u128::from_le_bytes(bytes);
    it.core.write(address, &(if old == expected { new } else { old }).to_le_bytes())?;
    (it.state()[RDX], it.state()[RAX]) = ((old >> 64) as u64, old as u64);
    let others = it.flags().to_rflags() & !ZF;
    it.set_flags(Flags::from_rflags(if old == expected { others | ZF } else { others }))
}

/// Extends the sign of the accumulator's lower half to `size`.
#[inline(always)]
fn widen(it: &mut Operands, size: u8) -> Option<()> {
    let value = signed(it.state()[RAX], size / 2);
    it.state().write(RAX, size, value.cast_unsigned());
    Some(())
}

/// Fills RDX with the accumulator's sign.
#[inline(always)]
fn spread_sign(it: &mut Operands, size: u8) -> Option<()> {
    let sign = signed(it.state()[RAX], size) >> 63;
    it.state().write(RDX, size, sign.cast_unsigned());
    Some(())
}

fn mfence(_: &mut Operands) -> Option<()> {
    fence(SeqCst);
    Some(())
}

#[inline(always)]
fn set(it: &mut Operands, condition: ConditionCode) -> Option<()> {
    it.set_target(it.flags().meet(condition).into())
}

/// It reads its source and writes its target whatever the condition.
#[inline(always)]
fn cmov(it: &mut Operands, condition: ConditionCode) -> Option<()> {
    let (old, new) = (it.target()?, it.source()?);
    it.set_target(std::hint::select_unpredictable(it.flags().meet(condition), new, old))
}
