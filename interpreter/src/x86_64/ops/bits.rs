//! Shifts, rotations, and the instructions that test, find or count bits.

use iced_x86::{Instruction, Mnemonic};

use crate::x86_64::flags::{Flags, ZF};
use crate::x86_64::op::{Handler, Op, handler};
use crate::x86_64::operands::{Operands, Place};
use crate::x86_64::state::{mask, signed, unused_bits};

pub(super) fn handler(it: &Instruction, op: &mut Op) -> Option<Handler> {
    use Mnemonic::*;
    let form = op.form;
    Some(match it.mnemonic() {
        Shl | Sal => handler!(in_registers, form, |it| shift(it, left)),
        Shr => handler!(in_registers, form, |it| shift(it, right)),
        Sar => handler!(in_registers, form, |it| shift(it, right_signed)),
        Rol => handler!(in_registers, form, |it| rotate(it, rotated_left)),
        Ror => handler!(in_registers, form, |it| rotate(it, rotated_right)),
        Shlx => handler!(loading, form, |it| shift_without_flags(it, left)),
        Shrx => handler!(loading, form, |it| shift_without_flags(it, right)),
        Sarx => handler!(loading, form, |it| shift_without_flags(it, right_signed)),
        Rorx => handler!(loading, form, |it| shift_without_flags(it, rotated_right)),
        // With 16 bits, a long shift's result is undefined.
        Shld if form.size > 2 => handler!(rare, form, |it| shift_double(it, true)),
        Shrd if form.size > 2 => handler!(rare, form, |it| shift_double(it, false)),
        Bt => handler!(in_registers, form, test_bit),
        Bts => handler!(in_registers, form, |it| change_bit(it, |word, bit| word | bit)),
        Btr => handler!(rare, form, |it| change_bit(it, |word, bit| word & !bit)),
        Btc => handler!(rare, form, |it| change_bit(it, |word, bit| word ^ bit)),
        Bsf => handler!(loading, form, |it| scan(it, u64::trailing_zeros)),
        Bsr => handler!(loading, form, |it| scan(it, u64::ilog2)),
        Tzcnt => handler!(loading, form, |it| count_zeros(it, |a, _| a.trailing_zeros())),
        Lzcnt => handler!(rare, form, |it| count_zeros(it, |a, unused| a.leading_zeros() - unused)),
        Popcnt => handler!(loading, form, popcnt),
        Andn => handler!(loading, form, andn),
        Bzhi => handler!(rare, form, bzhi),
        Blsi => handler!(rare, form, |it| lowest_bit(it, |a| (a & a.wrapping_neg(), a != 0))),
        Blsr => handler!(rare, form, |it| lowest_bit(it, |a| (a & a.wrapping_sub(1), a == 0))),
        Blsmsk => handler!(rare, form, |it| lowest_bit(it, |a| (a ^ a.wrapping_sub(1), a == 0))),
        _ => return None,
    })
}

/// A shift's result, and its CF and OF if the count was not 0.
type Shifted = (u64, bool, bool);

#[inline(always)]
fn is_negative(value: u64, size: u8) -> bool {
    signed(value, size) < 0
}

#[inline(always)]
fn left(a: u64, count: u32, size: u8) -> Shifted {
    let carry = is_negative(a.wrapping_shl(count.wrapping_sub(1)), size);
    (a << count, carry, carry != is_negative(a << count, size))
}

#[inline(always)]
fn right(a: u64, count: u32, size: u8) -> Shifted {
    (a >> count, a.wrapping_shr(count.wrapping_sub(1)) & 1 != 0, is_negative(a, size))
}

#[inline(always)]
fn right_signed(a: u64, count: u32, size: u8) -> Shifted {
    let a = signed(a, size);
    ((a >> count).cast_unsigned(), a.wrapping_shr(count.wrapping_sub(1)) & 1 != 0, false)
}

#[inline(always)]
fn rotated_left(a: u64, count: u32, size: u8) -> Shifted {
    let bits = 8 * u32::from(size);
    let result = a << (count % bits) | a >> (count.wrapping_neg() % bits);
    (result, result & 1 != 0, (result & 1 != 0) != is_negative(result, size))
}

#[inline(always)]
fn rotated_right(a: u64, count: u32, size: u8) -> Shifted {
    let (result, ..) = rotated_left(a, count.wrapping_neg(), size);
    (result, is_negative(result, size), is_negative(result ^ result << 1, size))
}

#[inline(always)]
fn masked_count(count: u64, size: u8) -> u32 {
    count as u32 & if size == 8 { 63 } else { 31 }
}

/// Changes the target. A count of 0 still writes it, but leaves the flags, and so gives `None`.
#[inline(always)]
fn shift_target(
    it: &mut Operands,
    count: u64,
    by: impl Fn(u64, u32, u8) -> Shifted,
) -> Option<Option<Shifted>> {
    let (count, size) = (masked_count(count, it.size()), it.size());
    let a = it.update(|a| by(a, count, size).0)?;
    Some((count != 0).then(|| by(a, count, size)))
}

#[inline(always)]
fn shift_by(it: &mut Operands, count: u64, by: impl Fn(u64, u32, u8) -> Shifted) -> Option<()> {
    if let Some((result, carry, overflow)) = shift_target(it, count, by)? {
        it.set_flags(Flags::of(result, it.size()).with(carry, overflow));
    }
    Some(())
}

#[inline(always)]
fn shift(it: &mut Operands, by: impl Fn(u64, u32, u8) -> Shifted) -> Option<()> {
    let count = it.source()?;
    shift_by(it, count, by)
}

#[inline(always)]
fn rotate(it: &mut Operands, by: impl Fn(u64, u32, u8) -> Shifted) -> Option<()> {
    let count = it.source()?;
    if let Some((_, carry, overflow)) = shift_target(it, count, by)? {
        let flags = &mut it.state().flags;
        (flags.carry, flags.overflow) = (carry, overflow);
    }
    Some(())
}

#[inline(always)]
fn shift_without_flags(it: &mut Operands, by: impl Fn(u64, u32, u8) -> Shifted) -> Option<()> {
    let (a, size) = (it.source()?, it.size());
    it.set_target(by(a, masked_count(it.third(), size), size).0)
}

fn shift_double(it: &mut Operands, is_left: bool) -> Option<()> {
    let (filler, bits) = (u128::from(it.source()?), it.bits());
    shift_by(it, it.third(), |a, count, size| {
        let (result, carry) = match is_left {
            true => ((u128::from(a) << bits | filler) << count >> bits, left(a, count, size).1),
            false => ((filler << bits | u128::from(a)) >> count, right(a, count, size).1),
        };
        (result as u64, carry, is_negative(a ^ result as u64, size))
    })
}

/// The bit that the source numbers. In memory, a register's number reaches beyond the operand.
#[inline(always)]
fn select_bit(it: &mut Operands) -> Option<u64> {
    let number = it.source()?;
    if it.form.target.is_memory() && it.form.source != Place::Immediate {
        let bytes = signed(number, it.size()) >> 3;
        it.extra_offset = bytes.cast_unsigned() & !(u64::from(it.size()) - 1);
    }
    Some(1 << (number & (it.bits() - 1)))
}

#[inline(always)]
fn test_bit(it: &mut Operands) -> Option<()> {
    let bit = select_bit(it)?;
    it.state().flags.carry = it.target()? & bit != 0;
    Some(())
}

#[inline(always)]
fn change_bit(it: &mut Operands, change: impl Fn(u64, u64) -> u64) -> Option<()> {
    let bit = select_bit(it)?;
    it.state().flags.carry = it.update(|word| change(word, bit))? & bit != 0;
    Some(())
}

/// If there is no bit to find, the target keeps its value. Linux relies on that.
#[inline(always)]
fn scan(it: &mut Operands, find: impl Fn(u64) -> u32) -> Option<()> {
    let a = it.source()?;
    if a != 0 {
        it.set_target(find(a).into())?;
    }
    it.set_flags(Flags::of(a, it.size()))
}

#[inline(always)]
fn count_zeros(it: &mut Operands, count: impl Fn(u64, u32) -> u32) -> Option<()> {
    let a = it.source()?;
    let zeros = u64::from(count(a, unused_bits(it.size()))).min(it.bits());
    set_result(it, zeros, a == 0)
}

#[inline(always)]
fn popcnt(it: &mut Operands) -> Option<()> {
    let a = it.source()?;
    it.set_target(a.count_ones().into())?;
    // All flags but ZF are cleared, and that takes a result of odd parity.
    it.set_flags(if a == 0 { Flags::from_rflags(ZF) } else { Flags::of(1, 8) })
}

#[inline(always)]
fn andn(it: &mut Operands) -> Option<()> {
    let result = !it.third() & it.source()?;
    set_result(it, result, false)
}

fn bzhi(it: &mut Operands) -> Option<()> {
    let (a, kept) = (it.source()?, it.third() & mask(1));
    let keeps_all = kept >= it.bits();
    set_result(it, if keeps_all { a } else { a & ((1 << kept) - 1) }, keeps_all)
}

/// `change` gives the result and CF.
fn lowest_bit(it: &mut Operands, change: impl Fn(u64) -> (u64, bool)) -> Option<()> {
    let (result, carry) = change(it.source()?);
    set_result(it, result, carry)
}

#[inline(always)]
fn set_result(it: &mut Operands, result: u64, carry: bool) -> Option<()> {
    it.set_target(result)?;
    it.set_flags(Flags::of(result, it.size()).with(carry, false))
}
