//! String instructions. One that is repeated may decline between two elements.

use iced_x86::{Instruction, Mnemonic, OpKind, Register};

use crate::x86_64::Exit;
use crate::x86_64::flags::Flags;
use crate::x86_64::op::{Handler, Op, handler};
use crate::x86_64::operands::Operands;
use crate::x86_64::paging::{Access, PAGE};
use crate::x86_64::state::{DF, RAX, RCX, RDI, RSI, mask};

/// Handles some elements, no more than it is given, and says how many.
trait Elements: Fn(&mut Operands, u64) -> Option<u64> {}
impl<F: Fn(&mut Operands, u64) -> Option<u64>> Elements for F {}

pub(super) fn handler(it: &Instruction, op: &mut Op) -> Option<Handler> {
    use Mnemonic::*;
    let is_plain =
        |kind| matches!(kind, OpKind::Register | OpKind::MemorySegRSI | OpKind::MemoryESRDI);
    if !it.op_kinds().all(is_plain) || matches!(it.segment_prefix(), Register::FS | Register::GS) {
        return None;
    }
    let form = op.form;
    macro_rules! repeated {
        ($elements:ident, $while_zero:expr) => {
            match (it.has_rep_prefix(), it.has_repne_prefix()) {
                (false, false) => handler!(rare, form, |it| $elements(it, 1).map(drop)),
                (true, _) => handler!(rare, form, |it| repeat(it, $elements, $while_zero)),
                _ => handler!(rare, form, |it| repeat(it, $elements, Some(!$while_zero?))),
            }
        };
    }
    Some(match it.mnemonic() {
        Movsb | Movsw | Movsd | Movsq => repeated!(movs, None::<bool>),
        Stosb | Stosw | Stosd | Stosq => repeated!(stos, None::<bool>),
        Lodsb | Lodsw | Lodsd | Lodsq => repeated!(lods, None::<bool>),
        Cmpsb | Cmpsw | Cmpsd | Cmpsq => repeated!(cmps, Some(true)),
        Scasb | Scasw | Scasd | Scasq => repeated!(scas, Some(true)),
        _ => return None,
    })
}

/// A comparison goes on only while ZF is `while_zero`.
fn repeat(it: &mut Operands, elements: impl Elements, while_zero: Option<bool>) -> Option<()> {
    while let left @ 1.. = it.state()[RCX] {
        if it.core.string_bytes == 0 {
            return it.core.decline(Exit::Paused);
        }
        let done = elements(it, left.min(PAGE))?;
        it.state()[RCX] = left - done;
        it.core.string_bytes = it.core.string_bytes.saturating_sub(done * u64::from(it.size()));
        if while_zero.is_some_and(|zero| zero != it.flags().zero()) {
            break;
        }
    }
    Some(())
}

/// Moves `registers` past `count` elements.
fn advance(it: &mut Operands, registers: &[u8], count: u64) -> Option<u64> {
    let bytes = count * u64::from(it.size());
    let step = if it.state().system_flags & DF == 0 { bytes } else { bytes.wrapping_neg() };
    for &register in registers {
        it.state()[register] = it.state()[register].wrapping_add(step);
    }
    Some(count)
}

/// How many of `count` elements lie upwards of each of `addresses` in its page.
fn in_pages(it: &mut Operands, addresses: &[u64], count: u64) -> u64 {
    let room = addresses.iter().map(|address| PAGE - address % PAGE).min().unwrap_or(0);
    if it.state().system_flags & DF == 0 { count.min(room / u64::from(it.size())) } else { 0 }
}

fn movs(it: &mut Operands, count: u64) -> Option<u64> {
    let (from, to, size) = (it.state()[RSI], it.state()[RDI], it.size());
    let count = in_pages(it, &[from, to], count);
    if count > 1 {
        let length = count * u64::from(size);
        let source = it.core.span(from, length, Access::Read)?;
        let target = it.core.span(to, length, Access::Write)?;
        // A target that starts inside the source repeats its first bytes, under any mapping.
        let [from, to] = [source, target].map(|span| span.ptr_guard().as_ptr().addr());
        if to.wrapping_sub(from) >= source.len() {
            source.copy_to_volatile_slice(target);
            return advance(it, &[RSI, RDI], count);
        }
    }
    let value = it.core.load(from, size)?;
    it.core.store(to, size, value)?;
    advance(it, &[RSI, RDI], 1)
}

fn stos(it: &mut Operands, count: u64) -> Option<u64> {
    let (to, size, value) = (it.state()[RDI], it.size(), it.register(RAX));
    let count = in_pages(it, &[to], count).max(1);
    if count == 1 {
        it.core.store(to, size, value)?;
        return advance(it, &[RDI], 1);
    }
    let target = it.core.span(to, count * u64::from(size), Access::Write)?;
    let word = (value * (u64::MAX / mask(size))).to_le_bytes();
    let pattern = [word; 64];
    let pattern = pattern.as_flattened();
    for start in (0..target.len()).step_by(pattern.len()) {
        target.offset(start).ok()?.copy_from(pattern);
    }
    advance(it, &[RDI], count)
}

fn lods(it: &mut Operands, _: u64) -> Option<u64> {
    let value = element(it, RSI)?;
    it.set_register(RAX, value);
    advance(it, &[RSI], 1)
}

fn cmps(it: &mut Operands, _: u64) -> Option<u64> {
    let (a, b) = (element(it, RSI)?, element(it, RDI)?);
    it.set_flags(Flags::of_difference(a, b, false, it.size()));
    advance(it, &[RSI, RDI], 1)
}

fn scas(it: &mut Operands, _: u64) -> Option<u64> {
    let b = element(it, RDI)?;
    it.set_flags(Flags::of_difference(it.register(RAX), b, false, it.size()));
    advance(it, &[RDI], 1)
}

fn element(it: &mut Operands, register: u8) -> Option<u64> {
    it.load(it.core.state[register], it.size())
}
