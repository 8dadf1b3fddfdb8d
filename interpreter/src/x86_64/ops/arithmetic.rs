//! Sums, logic, products and quotients.

use iced_x86::{Instruction, Mnemonic};

use crate::x86_64::flags::Flags;
use crate::x86_64::op::{Handler, Op, handler};
use crate::x86_64::operands::Operands;
use crate::x86_64::state::{RAX, RDX, mask, signed};

pub(super) fn handler(it: &Instruction, op: &mut Op) -> Option<Handler> {
    use Mnemonic::*;
    let form = op.form;
    Some(match (it.mnemonic(), it.op_count()) {
        (Add, _) => handler!(anywhere, form, |it| add(it, false)),
        (Adc, _) => handler!(in_registers, form, |it| add(it, it.flags().carry)),
        (Sub, _) => handler!(anywhere, form, |it| subtract(it, false)),
        (Sbb, _) => handler!(in_registers, form, |it| subtract(it, it.flags().carry)),
        (Cmp, _) => handler!(anywhere, form, compare),
        (Inc, _) => handler!(in_registers, form, increment),
        (Dec, _) => handler!(in_registers, form, decrement),
        (Neg, _) => handler!(in_registers, form, negate),
        (Xadd, _) => handler!(rare, form, xadd),
        (And, _) => handler!(anywhere, form, |it| logic(it, |a, b| a & b)),
        (Or, _) => handler!(anywhere, form, |it| logic(it, |a, b| a | b)),
        (Xor, _) => handler!(anywhere, form, |it| logic(it, |a, b| a ^ b)),
        (Test, _) => handler!(anywhere, form, test),
        (Not, _) => handler!(in_registers, form, |it| it.update(|a| !a).map(drop)),
        (Mul, _) => handler!(in_registers, form, multiply_wide),
        (Mulx, _) => handler!(rare, form, mulx),
        (Imul, 1) => handler!(in_registers, form, multiply_wide_signed),
        (Imul, 2) => handler!(loading, form, |it| it.target().and_then(|by| multiply(it, by))),
        (Imul, _) => handler!(loading, form, |it| multiply(it, it.third())),
        (Div, _) => handler!(in_registers, form, divide),
        (Idiv, _) => handler!(in_registers, form, divide_signed),
        _ => return None,
    })
}

#[inline(always)]
fn add(it: &mut Operands, carry: bool) -> Option<()> {
    let b = it.source()?;
    let a = it.update(|a| a.wrapping_add(b).wrapping_add(carry.into()))?;
    it.set_flags(Flags::of_sum(a, b, carry, it.size()))
}

#[inline(always)]
fn subtract(it: &mut Operands, borrow: bool) -> Option<()> {
    let b = it.source()?;
    let a = it.update(|a| a.wrapping_sub(b).wrapping_sub(borrow.into()))?;
    it.set_flags(Flags::of_difference(a, b, borrow, it.size()))
}

#[inline(always)]
fn compare(it: &mut Operands) -> Option<()> {
    let (a, b) = (it.target()?, it.source()?);
    it.set_flags(Flags::of_difference(a, b, false, it.size()))
}

#[inline(always)]
fn increment(it: &mut Operands) -> Option<()> {
    let flags = Flags::of_sum(it.update(|a| a.wrapping_add(1))?, 1, false, it.size());
    it.set_flags(flags.with(it.flags().carry, flags.overflow))
}

#[inline(always)]
fn decrement(it: &mut Operands) -> Option<()> {
    let flags = Flags::of_difference(it.update(|a| a.wrapping_sub(1))?, 1, false, it.size());
    it.set_flags(flags.with(it.flags().carry, flags.overflow))
}

#[inline(always)]
fn negate(it: &mut Operands) -> Option<()> {
    let a = it.update(u64::wrapping_neg)?;
    it.set_flags(Flags::of_difference(0, a, false, it.size()))
}

fn xadd(it: &mut Operands) -> Option<()> {
    let b = it.source()?;
    let a = it.update(|a| a.wrapping_add(b))?;
    it.set_source(a)?;
    // If both are one register, it gets the sum.
    if !it.form.target.is_memory() {
        it.set_target(a.wrapping_add(b))?;
    }
    it.set_flags(Flags::of_sum(a, b, false, it.size()))
}

#[inline(always)]
fn logic(it: &mut Operands, combine: impl Fn(u64, u64) -> u64) -> Option<()> {
    let b = it.source()?;
    let a = it.update(|a| combine(a, b))?;
    it.set_flags(Flags::of(combine(a, b), it.size()))
}

#[inline(always)]
fn test(it: &mut Operands) -> Option<()> {
    let (a, b) = (it.target()?, it.source()?);
    it.set_flags(Flags::of(a & b, it.size()))
}

#[inline(always)]
fn multiply(it: &mut Operands, by: u64) -> Option<()> {
    let size = it.size();
    let (product, has_wrapped) = signed(it.source()?, size).overflowing_mul(signed(by, size));
    let overflow = has_wrapped || signed(product.cast_unsigned(), size) != product;
    it.set_target(product.cast_unsigned())?;
    it.set_flags(Flags::of(product.cast_unsigned(), size).with(overflow, overflow))
}

#[inline(always)]
fn multiply_wide(it: &mut Operands) -> Option<()> {
    let product = u128::from(it.target()?) * u128::from(it.register(RAX));
    set_product(it, product, product >> it.bits() != 0)
}

#[inline(always)]
fn multiply_wide_signed(it: &mut Operands) -> Option<()> {
    let size = it.size();
    let product =
        i128::from(signed(it.target()?, size)) * i128::from(signed(it.register(RAX), size));
    set_product(it, product.cast_unsigned(), !fits(product, size))
}

#[inline(always)]
fn set_product(it: &mut Operands, product: u128, overflow: bool) -> Option<()> {
    set_pair(it, (product >> it.bits()) as u64, product as u64);
    it.set_flags(Flags::of(product as u64, it.size()).with(overflow, overflow))
}

fn mulx(it: &mut Operands) -> Option<()> {
    let product = u128::from(it.source()?) * u128::from(it.register(RDX));
    it.set_register(it.op.third, product as u64);
    it.set_target((product >> it.bits()) as u64)
}

#[inline(always)]
fn divide(it: &mut Operands) -> Option<()> {
    let (dividend, divisor) = (pair(it), it.target()?);
    // A quotient that would not fit is a fault, as is a divisor of 0.
    if dividend >> it.bits() >= divisor.into() {
        return None;
    }
    let quotient = match u64::try_from(dividend) {
        Ok(narrow) => narrow / divisor,
        Err(_) => (dividend / u128::from(divisor)) as u64,
    };
    set_pair(it, (dividend as u64).wrapping_sub(quotient.wrapping_mul(divisor)), quotient);
    Some(())
}

#[inline(always)]
fn divide_signed(it: &mut Operands) -> Option<()> {
    let (unused, divisor) = (128 - 2 * it.bits(), signed(it.target()?, it.size()));
    let dividend = (pair(it) << unused).cast_signed() >> unused;
    let quotient = match i64::try_from(dividend) {
        Ok(narrow) => narrow.checked_div(divisor)?,
        Err(_) => dividend.checked_div(divisor.into())?.try_into().ok()?,
    };
    let remainder = (dividend as i64).wrapping_sub(quotient.wrapping_mul(divisor));
    fits(quotient.into(), it.size())
        .then(|| set_pair(it, remainder.cast_unsigned(), quotient.cast_unsigned()))
}

#[inline(always)]
fn fits(value: i128, size: u8) -> bool {
    i128::from(signed(value.cast_unsigned() as u64, size)) == value
}

/// RDX and RAX as one number. For bytes they are AH and AL.
#[inline(always)]
fn pair(it: &mut Operands) -> u128 {
    match it.size() {
        1 => (it.state()[RAX] & mask(2)).into(),
        _ => u128::from(it.register(RDX)) << it.bits() | u128::from(it.register(RAX)),
    }
}

#[inline(always)]
fn set_pair(it: &mut Operands, high: u64, low: u64) {
    if it.size() == 1 {
        it.state().write(RAX, 2, high << 8 | low & mask(1));
    } else {
        it.set_register(RDX, high);
        it.set_register(RAX, low);
    }
}
