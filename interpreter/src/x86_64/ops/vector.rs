//! The SSE and AVX instructions of string functions and of compiled copies: moves, logic, integer
//! sums and comparisons, shuffles and masks. Floating point and AVX-512 are KVM's.
//!
//! An op's `third` is its first source: the target itself, unless a VEX prefix names another.

use iced_x86::{EncodingKind, Instruction, Mnemonic, OpKind};

use crate::x86_64::flags::{Flags, ZF};
use crate::x86_64::op::{Handler, Op, handler};
use crate::x86_64::operands::Operands;
use crate::x86_64::state::{CR0_EM, CR0_TS, CR4_OSFXSR, CR4_OSXSAVE, Control, ZERO, mask, signed};
use crate::x86_64::{Exit, Extended, Need};

/// A YMM register's two lanes.
type Vector = [u128; 2];

const XCR0_SSE_AND_AVX: u64 = 0b110;
const LOW_WORD: u128 = u64::MAX as u128;

pub(super) fn has_no_operand(it: &Instruction) -> bool {
    it.mnemonic() == Mnemonic::Vzeroupper
}

pub(super) fn handler(it: &Instruction, op: &mut Op) -> Option<Handler> {
    use Mnemonic::*;
    let is_vector = |index| it.op_register(index).is_vector_register();
    let has_memory = it.op_kinds().any(|kind| kind == OpKind::Memory);
    op.is_vex = it.encoding() == EncodingKind::VEX;
    op.memory_size = it.memory_size().size().try_into().ok()?;
    let must_be_aligned = match it.mnemonic() {
        Vmovdqa | Vmovaps | Vmovapd | Vmovntdq | Vmovntps => true,
        Movdqu | Movups | Movupd | Lddqu => false,
        _ => !op.is_vex && op.memory_size == 16,
    };
    op.alignment = if must_be_aligned { op.memory_size.max(1) } else { 1 };
    if op.third == ZERO {
        op.third = op.target;
    }
    if matches!(it.mnemonic(), Pslldq | Psrldq) {
        (op.form.source, op.source) = (op.form.target, op.target);
    }
    let form = op.form;
    macro_rules! lanes {
        ($combine:expr) => {
            handler!(rare, form, |it| lanes(it, $combine))
        };
    }
    macro_rules! elements {
        ($size:literal, $combine:expr) => {
            lanes!(|a, b, _| elements::<$size>(a, b, $combine))
        };
    }
    Some(match it.mnemonic() {
        Movdqa | Movdqu | Movaps | Movups | Movapd | Movupd | Movntdq | Movntps | Lddqu
        | Vmovdqa | Vmovdqu | Vmovaps | Vmovups | Vmovapd | Vmovupd | Vmovntdq | Vmovntps => {
            handler!(rare, form, mov)
        }
        Movd | Movq | Vmovd | Vmovq | Movss | Movsd | Vmovss | Vmovsd if has_memory => {
            handler!(rare, form, mov)
        }
        Movd | Movq | Vmovd | Vmovq if !is_vector(0) => handler!(rare, form, to_general),
        Movd | Vmovd => handler!(rare, form, |it| from_general(it, 4)),
        Movq | Vmovq if !is_vector(1) => handler!(rare, form, |it| from_general(it, 8)),
        Movq | Vmovq => lanes!(|_, b, _| b & LOW_WORD),
        Movlps | Movlpd | Vmovlps | Vmovlpd if !is_vector(0) => handler!(rare, form, mov),
        Movhps | Movhpd | Vmovhps | Vmovhpd if !is_vector(0) => handler!(rare, form, store_high),
        Movlps | Movlpd | Vmovlps | Vmovlpd | Movsd => {
            lanes!(|a, b, _| a & !LOW_WORD | b & LOW_WORD)
        }
        Movhps | Movhpd | Vmovhps | Vmovhpd | Movlhps => lanes!(|a, b, _| a & LOW_WORD | b << 64),
        Movhlps => lanes!(|a, b, _| a & !LOW_WORD | b >> 64),
        Pxor | Xorps | Xorpd | Vpxor | Vxorps | Vxorpd => lanes!(|a, b, _| a ^ b),
        Por | Orps | Orpd | Vpor => lanes!(|a, b, _| a | b),
        Pand | Andps | Andpd | Vpand => lanes!(|a, b, _| a & b),
        Pandn | Andnps | Andnpd | Vpandn => lanes!(|a, b, _| !a & b),
        Paddb | Vpaddb => elements!(1, u64::wrapping_add),
        Paddw | Vpaddw => elements!(2, u64::wrapping_add),
        Paddd | Vpaddd => elements!(4, u64::wrapping_add),
        Paddq | Vpaddq => elements!(8, u64::wrapping_add),
        Psubb | Vpsubb => elements!(1, u64::wrapping_sub),
        Psubw | Vpsubw => elements!(2, u64::wrapping_sub),
        Psubd | Vpsubd => elements!(4, u64::wrapping_sub),
        Psubq | Vpsubq => elements!(8, u64::wrapping_sub),
        Pminub | Vpminub => elements!(1, u64::min),
        Pminud | Vpminud => elements!(4, u64::min),
        Pmaxub | Vpmaxub => elements!(1, u64::max),
        Pcmpeqb | Vpcmpeqb => elements!(1, |a, b| all_if(a == b)),
        Pcmpeqw | Vpcmpeqw => elements!(2, |a, b| all_if(a == b)),
        Pcmpeqd | Vpcmpeqd => elements!(4, |a, b| all_if(a == b)),
        Pcmpeqq | Vpcmpeqq => elements!(8, |a, b| all_if(a == b)),
        Pcmpgtb | Vpcmpgtb => elements!(1, |a, b| all_if(signed(a, 1) > signed(b, 1))),
        Pcmpgtd | Vpcmpgtd => elements!(4, |a, b| all_if(signed(a, 4) > signed(b, 4))),
        Punpcklbw | Vpunpcklbw => lanes!(|a, b, _| interleave::<1>(a, b)),
        Punpcklwd | Vpunpcklwd => lanes!(|a, b, _| interleave::<2>(a, b)),
        Punpckldq | Vpunpckldq => lanes!(|a, b, _| interleave::<4>(a, b)),
        Punpcklqdq | Vpunpcklqdq | Unpcklpd => lanes!(|a, b, _| interleave::<8>(a, b)),
        Punpckhbw | Vpunpckhbw => lanes!(|a, b, _| interleave::<1>(a >> 64, b >> 64)),
        Punpckhwd | Vpunpckhwd => lanes!(|a, b, _| interleave::<2>(a >> 64, b >> 64)),
        Punpckhdq | Vpunpckhdq => lanes!(|a, b, _| interleave::<4>(a >> 64, b >> 64)),
        Punpckhqdq | Vpunpckhqdq | Unpckhpd => lanes!(|a, b, _| interleave::<8>(a >> 64, b >> 64)),
        Pshufb | Vpshufb => lanes!(|a, b, _| shuffle_bytes(a, b)),
        Pshufd | Vpshufd => lanes!(|_, b, order| shuffle_words(b, b, order)),
        Shufps | Vshufps => lanes!(shuffle_words),
        Shufpd => lanes!(|a, b, it| interleave::<8>(a >> (it % 2 * 64), b >> (it / 2 % 2 * 64))),
        Pslldq | Vpslldq => lanes!(|_, b, bytes| b.unbounded_shl(8 * bytes)),
        Psrldq | Vpsrldq => lanes!(|_, b, bytes| b.unbounded_shr(8 * bytes)),
        Palignr | Vpalignr => lanes!(align),
        Vpbroadcastb => handler!(rare, form, broadcast::<1>),
        Vpbroadcastd => handler!(rare, form, broadcast::<4>),
        Vpbroadcastq => handler!(rare, form, broadcast::<8>),
        Pmovmskb | Vpmovmskb if it.op1_register().is_xmm() => {
            handler!(rare, form, |it| gather_signs(it, 1))
        }
        Vpmovmskb => handler!(rare, form, |it| gather_signs(it, 2)),
        Ptest | Vptest => handler!(rare, form, ptest),
        Vzeroupper => handler!(rare, form, vzeroupper),
        _ => return None,
    })
}

/// The registers, if the instruction may use them.
#[inline]
fn registers<'a>(it: &'a mut Operands) -> Option<&'a mut Extended> {
    let Control { cr0, cr4, .. } = it.core.state.control;
    let is_on = match it.op.is_vex {
        true => cr4 & CR4_OSXSAVE != 0,
        false => cr4 & CR4_OSFXSR != 0 && cr0 & CR0_EM == 0,
    };
    if !is_on || cr0 & CR0_TS != 0 {
        return None;
    }
    if it.core.state.extended.is_none() {
        return it.core.decline(Exit::Needs(Need::Extended));
    }
    let is_vex = it.op.is_vex;
    it.core.state.extended.as_mut().filter(|it| !is_vex || !it.xcr0 & XCR0_SSE_AND_AVX == 0)
}

#[inline]
fn register(it: &mut Operands, number: u8) -> Option<Vector> {
    Some(registers(it)?.vectors[usize::from(number % 16)])
}

fn aligned_address(it: &Operands) -> Option<u64> {
    let place = if it.form.target.is_memory() { it.form.target } else { it.form.source };
    Some(it.address(place)).filter(|address| address & u64::from(it.op.alignment - 1) == 0)
}

/// One in memory is zero-extended.
#[inline]
fn source(it: &mut Operands) -> Option<Vector> {
    if !it.form.source.is_memory() {
        return register(it, it.op.source);
    }
    let (address, mut bytes) = (aligned_address(it)?, [[0; 16]; 2]);
    it.core.read(address, bytes.as_flattened_mut().get_mut(..it.op.memory_size.into())?)?;
    Some(bytes.map(u128::from_le_bytes))
}

/// In a register, SSE keeps all above the low lane, and VEX clears all above its size.
#[inline]
fn set_target(it: &mut Operands, value: Vector) -> Option<()> {
    let (op, form) = (it.op, it.form);
    let registers = registers(it)?;
    if form.target.is_memory() {
        let (address, bytes) = (aligned_address(it)?, value.map(u128::to_le_bytes));
        return it.core.write(address, bytes.as_flattened().get(..op.memory_size.into())?);
    }
    let target = &mut registers.vectors[usize::from(op.target % 16)];
    *target = match (op.is_vex, form.size) {
        (false, _) => [value[0], target[1]],
        (true, 16) => [value[0], 0],
        (true, _) => value,
    };
    registers.cleared_zmm |= u16::from(op.is_vex) << (op.target % 16);
    Some(())
}

fn mov(it: &mut Operands) -> Option<()> {
    let value = source(it)?;
    set_target(it, value)
}

fn store_high(it: &mut Operands) -> Option<()> {
    let [low, _] = source(it)?;
    set_target(it, [low >> 64, 0])
}

fn to_general(it: &mut Operands) -> Option<()> {
    let [low, _] = source(it)?;
    it.set_target(low as u64)
}

fn from_general(it: &mut Operands, size: u8) -> Option<()> {
    let value = it.source_of_size(size)?;
    set_target(it, [value.into(), 0])
}

/// Combines the two sources and the immediate, in each lane by itself.
#[inline]
fn lanes(it: &mut Operands, combine: impl Fn(u128, u128, u32) -> u128) -> Option<()> {
    let (a, b, immediate) = (register(it, it.op.third)?, source(it)?, it.op.immediate as u8);
    let lane = |index: usize| combine(a[index], b[index], immediate.into());
    set_target(it, [lane(0), if it.size() == 32 { lane(1) } else { 0 }])
}

#[inline(always)]
fn element<const SIZE: u8>(lane: u128, index: u8) -> u64 {
    (lane >> (8 * SIZE * index)) as u64 & mask(SIZE)
}

#[inline(always)]
fn lane<const SIZE: u8>(element: impl Fn(u8) -> u64) -> u128 {
    let placed = |index| u128::from(element(index) & mask(SIZE)) << (8 * SIZE * index);
    (0..16 / SIZE).map(placed).fold(0, |lane, it| lane | it)
}

#[inline(always)]
fn elements<const SIZE: u8>(a: u128, b: u128, combine: impl Fn(u64, u64) -> u64) -> u128 {
    lane::<SIZE>(|index| combine(element::<SIZE>(a, index), element::<SIZE>(b, index)))
}

fn all_if(is_true: bool) -> u64 {
    u64::from(is_true).wrapping_neg()
}

/// The elements of the low halves, in turn.
fn interleave<const SIZE: u8>(a: u128, b: u128) -> u128 {
    lane::<SIZE>(|index| element::<SIZE>(if index % 2 == 0 { a } else { b }, index / 2))
}

fn shuffle_bytes(a: u128, order: u128) -> u128 {
    lane::<1>(|index| match element::<1>(order, index) as u8 {
        0x80.. => 0,
        from => element::<1>(a, from % 16),
    })
}

/// Two elements of `a` and then two of `b`, each chosen by two bits of `order`.
fn shuffle_words(a: u128, b: u128, order: u32) -> u128 {
    lane::<4>(|index| element::<4>(if index < 2 { a } else { b }, (order >> (2 * index) & 3) as u8))
}

fn align(high: u128, low: u128, bytes: u32) -> u128 {
    match (8 * bytes).checked_sub(128) {
        Some(beyond) => high.unbounded_shr(beyond),
        None => low >> (8 * bytes) | high.unbounded_shl(128 - 8 * bytes),
    }
}

fn broadcast<const SIZE: u8>(it: &mut Operands) -> Option<()> {
    let first = element::<SIZE>(source(it)?[0], 0);
    set_target(it, [lane::<SIZE>(|_| first); 2])
}

fn gather_signs(it: &mut Operands, lanes: usize) -> Option<()> {
    let bytes = source(it)?.map(u128::to_le_bytes);
    let signs = bytes[..lanes].as_flattened().iter().rev();
    it.set_target(signs.fold(0, |all, byte| all << 1 | u64::from(byte >> 7)))
}

fn ptest(it: &mut Operands) -> Option<()> {
    let (a, b, lanes) = (register(it, it.op.target)?, source(it)?, usize::from(it.size() / 16));
    let is_zero = (0..lanes).all(|index| a[index] & b[index] == 0);
    let carry = (0..lanes).all(|index| !a[index] & b[index] == 0);
    it.set_flags(Flags::from_rflags(if is_zero { ZF } else { 0 }).with(carry, false))
}

fn vzeroupper(it: &mut Operands) -> Option<()> {
    let registers = registers(it)?;
    registers.vectors.iter_mut().for_each(|[_, high]| *high = 0);
    registers.cleared_zmm = u16::MAX;
    Some(())
}
