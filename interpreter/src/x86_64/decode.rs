//! Turns iced-x86's instructions into ops.

use iced_x86::{CpuidFeature, EncodingKind, Instruction, Mnemonic, OpKind, Register};

use super::op::{Op, handler};
use super::operands::Place;
use super::state::{FS_BASE, GS_BASE, ZERO};
use super::{flow, ops};

/// Whether the flags may be seen before `it` has run, given whether they may be after it.
///
/// Only an instruction that can neither decline nor branch keeps them hidden.
pub(super) fn are_flags_live(it: &Instruction, are_live_after: bool) -> bool {
    use Mnemonic::*;
    let is_plain = |index| match it.op_kind(index) {
        OpKind::Register => it.op_register(index).is_gpr(),
        OpKind::Memory => it.mnemonic() == Lea && set_address(it, &mut Op::refused()).is_some(),
        _ => true,
    };
    match it.mnemonic() {
        _ if it.is_invalid() || !(0..it.op_count()).all(is_plain) => true,
        Add | Sub | Cmp | Neg | And | Or | Xor | Test | Imul => false,
        Mov | Movzx | Movsx | Lea | Not | Inc | Dec | Shl | Shr | Sar | Rol | Ror => are_live_after,
        _ => true,
    }
}

/// `None` if the instruction is left to KVM. `last` is the register of [`Place::Last`], if any.
pub(super) fn op(it: &Instruction, sets_flags: bool, last: Option<u8>) -> Option<Op> {
    let is_known = matches!(it.encoding(), EncodingKind::Legacy | EncodingKind::VEX);
    if it.is_invalid() || !is_known || !it.cpuid_features().iter().copied().all(host_has) {
        return None;
    }
    let (length, address) = (it.len() as u8, it.ip());
    let mut op = Op { flow: flow(it, 0, true), length, address, ..Op::refused() };
    op.form.sets_flags = sets_flags;
    op.handler = match does_nothing(it) {
        true => handler!(on_words, op.form, |_| Some(())),
        false => {
            set_operands(it, &mut op)?;
            for (place, register) in
                [(&mut op.form.target, op.target), (&mut op.form.source, op.source)]
            {
                if *place == Place::Register && Some(register) == last {
                    *place = Place::Last;
                }
            }
            ops::handler(it, &mut op)?
        }
    };
    Some(op)
}

/// Without CET, ENDBR and RDSSP are NOPs. And our loads and stores are never reordered.
fn does_nothing(it: &Instruction) -> bool {
    use Mnemonic::*;
    matches!(it.mnemonic(), Nop | Endbr32 | Endbr64 | Rdsspd | Rdsspq | Lfence | Sfence)
        || matches!(it.mnemonic(), Prefetcht0 | Prefetcht1 | Prefetcht2 | Prefetchnta | Prefetchw)
}

/// Whether the CPU that would otherwise run the instruction has one of its optional features. A
/// feature that a control register turns on is checked there.
fn host_has(feature: CpuidFeature) -> bool {
    match feature {
        CpuidFeature::AVX => is_x86_feature_detected!("avx"),
        CpuidFeature::AVX2 => is_x86_feature_detected!("avx2"),
        CpuidFeature::BMI1 => is_x86_feature_detected!("bmi1"),
        CpuidFeature::BMI2 => is_x86_feature_detected!("bmi2"),
        CpuidFeature::CMPXCHG16B => is_x86_feature_detected!("cmpxchg16b"),
        CpuidFeature::LZCNT => is_x86_feature_detected!("lzcnt"),
        CpuidFeature::MOVBE => is_x86_feature_detected!("movbe"),
        CpuidFeature::POPCNT => is_x86_feature_detected!("popcnt"),
        CpuidFeature::SSE3 => is_x86_feature_detected!("sse3"),
        CpuidFeature::SSE4_1 => is_x86_feature_detected!("sse4.1"),
        CpuidFeature::SSE4_2 => is_x86_feature_detected!("sse4.2"),
        CpuidFeature::SSSE3 => is_x86_feature_detected!("ssse3"),
        _ => true,
    }
}

/// The first three operands become the target, the source and the third. Where only the last of
/// them may be in memory, as in most VEX encodings, that one is the source.
fn set_operands(it: &Instruction, op: &mut Op) -> Option<()> {
    if it.is_string_instruction() {
        op.form.size = it.memory_size().size() as u8;
        return Some(());
    }
    let mut operands = [(Place::Immediate, ZERO); 4];
    for (index, slot) in (0..it.op_count()).zip(&mut operands) {
        *slot = operand(it, index, op)?;
    }
    let [target, mut source, mut third, _] = operands;
    if is_source_third(it) {
        (source, third) = (third, source);
    }
    ((op.form.target, op.target), (op.form.source, op.source)) = (target, source);
    op.third = third.1;
    match it.op0_kind() {
        _ if it.op_count() == 0 => {}
        OpKind::Register => op.form.size = it.op0_register().size() as u8,
        OpKind::Memory => op.form.size = it.memory_size().size().try_into().ok()?,
        _ => {}
    }
    Some(())
}

fn is_source_third(it: &Instruction) -> bool {
    let has_three =
        it.op_count() >= 3 && matches!(it.op2_kind(), OpKind::Register | OpKind::Memory);
    let is_vector = it.op0_register().is_vector_register();
    has_three && (is_vector || matches!(it.mnemonic(), Mnemonic::Andn | Mnemonic::Mulx))
}

fn operand(it: &Instruction, index: u32, op: &mut Op) -> Option<(Place, u8)> {
    Some(match it.op_kind(index) {
        OpKind::Register => match it.op_register(index) {
            register @ (Register::AH | Register::CH | Register::DH | Register::BH) => {
                (Place::HighByte, number(register))
            }
            register => (Place::Register, number(register)),
        },
        OpKind::Memory => (set_address(it, op)?, ZERO),
        OpKind::NearBranch64 => {
            op.immediate = it.near_branch64();
            (Place::Immediate, ZERO)
        }
        _ => {
            op.immediate = it.try_immediate(index).ok()?;
            (Place::Immediate, ZERO)
        }
    })
}

fn number(register: Register) -> u8 {
    register.full_register().number() as u8
}

fn set_address(it: &Instruction, op: &mut Op) -> Option<Place> {
    // The displacement of a RIP-relative operand is already its address.
    let part = |register: Register| match register {
        Register::None | Register::RIP => Some(ZERO),
        _ => register.is_gpr64().then(|| number(register)),
    };
    (op.base, op.index) = (part(it.memory_base())?, part(it.memory_index())?);
    (op.scale, op.displacement) =
        (it.memory_index_scale().ilog2() as u8, it.memory_displacement64());
    op.segment = match it.memory_segment() {
        _ if it.mnemonic() == Mnemonic::Lea => ZERO,
        Register::FS => FS_BASE,
        Register::GS => GS_BASE,
        _ => ZERO,
    };
    // A segment's base takes the place of a register that is absent, which makes a quicker form.
    if op.base == ZERO {
        op.base = std::mem::replace(&mut op.segment, ZERO);
    } else if op.index == ZERO {
        (op.index, op.scale) = (std::mem::replace(&mut op.segment, ZERO), 0);
    }
    Some(match (op.index, op.segment) {
        _ if it.has_lock_prefix() || it.mnemonic() == Mnemonic::Xchg => Place::Locked,
        (ZERO, ZERO) => Place::Based,
        (_, ZERO) => Place::Indexed,
        _ => Place::Segmented,
    })
}
