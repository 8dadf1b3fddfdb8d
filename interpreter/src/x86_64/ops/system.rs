//! The flags' instructions, system calls, and the other instructions on a kernel's hot paths.

use iced_x86::{Code, Instruction, Register};

use crate::x86_64::flags::ARITHMETIC;
use crate::x86_64::op::{End, Handler, Op, handler};
use crate::x86_64::operands::Operands;
use crate::x86_64::state::{
    AC, CR4_FSGSBASE, CR4_SMAP, CR4_TSD, CS, Control, DF, EFER_SCE, FS_BASE, GS_BASE, IF, IOPL,
    R11, RAX, RCX, RDX, SS, TF,
};
use crate::x86_64::{Exit, Msrs, Need};

const NT: u64 = 1 << 14;
const ID: u64 = 1 << 21;
/// What POPF changes in any ring.
const USER_FLAGS: u64 = ARITHMETIC | DF | NT | AC | ID;
const KERNEL_FLAGS: u64 = USER_FLAGS | IF | IOPL;

pub(super) fn handler(it: &Instruction, op: &mut Op) -> Option<Handler> {
    use Code::*;
    let form = op.form;
    Some(match it.code() {
        Clc => handler!(rare, form, |it| set_carry(it, false)),
        Stc => handler!(rare, form, |it| set_carry(it, true)),
        Cmc => handler!(rare, form, |it| set_carry(it, !it.flags().carry)),
        Cld => handler!(rare, form, |it| set_flag(it, DF, false)),
        Std => handler!(rare, form, |it| set_flag(it, DF, true)),
        Clac => handler!(rare, form, |it| set_ac(it, false)),
        Stac => handler!(rare, form, |it| set_ac(it, true)),
        Cli => handler!(rare, form, |it| in_kernel(it).and_then(|()| set_flag(it, IF, false))),
        Sti => handler!(rare, form, sti),
        Pushfq => handler!(on_words, form, |it| it.push(it.core.state.rflags())),
        Popfq => handler!(rare, form, popf),
        Syscall => handler!(rare, form, syscall),
        Sysretq => handler!(rare, form, sysret),
        Swapgs => handler!(rare, form, swapgs),
        Rdtsc => handler!(rare, form, rdtsc),
        Rdtscp => handler!(rare, form, rdtscp),
        Rdfsbase_r32 | Rdfsbase_r64 => handler!(rare, form, |it| read_base(it, FS_BASE)),
        Rdgsbase_r32 | Rdgsbase_r64 => handler!(rare, form, |it| read_base(it, GS_BASE)),
        Wrfsbase_r32 | Wrfsbase_r64 => handler!(rare, form, |it| write_base(it, FS_BASE)),
        Wrgsbase_r32 | Wrgsbase_r64 => handler!(rare, form, |it| write_base(it, GS_BASE)),
        _ => return None,
    })
}

/// A MOV from a segment register or a control register.
pub(super) fn read_special_register(it: &Instruction, op: &Op) -> Option<Handler> {
    Some(match (it.code(), it.op1_register()) {
        (Code::Mov_rm16_Sreg | Code::Mov_r32m16_Sreg | Code::Mov_r64m16_Sreg, _) => {
            handler!(rare, op.form, read_selector)
        }
        (Code::Mov_r64_cr, Register::CR0 | Register::CR2 | Register::CR3 | Register::CR4) => {
            handler!(rare, op.form, read_control)
        }
        _ => return None,
    })
}

fn in_kernel(it: &mut Operands) -> Option<()> {
    (!it.state().is_user()).then_some(())
}

fn with_cr4(it: &mut Operands, bit: u64) -> Option<()> {
    (it.state().control.cr4 & bit != 0).then_some(())
}

fn msrs(it: &mut Operands) -> Option<Msrs> {
    it.state().msrs.or_else(|| it.core.decline(Exit::Needs(Need::Msrs)))
}

fn set_carry(it: &mut Operands, carry: bool) -> Option<()> {
    it.state().flags.carry = carry;
    Some(())
}

fn set_flag(it: &mut Operands, flag: u64, is_set: bool) -> Option<()> {
    let flags = &mut it.state().system_flags;
    *flags = if is_set { *flags | flag } else { *flags & !flag };
    Some(())
}

fn set_ac(it: &mut Operands, is_set: bool) -> Option<()> {
    in_kernel(it).and(with_cr4(it, CR4_SMAP))?;
    set_flag(it, AC, is_set)
}

/// Sets the flags, and ends the block with `end` if that turns interrupts on.
fn load_flags(it: &mut Operands, rflags: u64, end: End) -> Option<Option<End>> {
    let enables = rflags & !it.state().system_flags & IF != 0;
    it.state().set_rflags(rflags);
    it.state().ip = it.op.next();
    Some(enables.then_some(end))
}

fn sti(it: &mut Operands) -> Option<Option<End>> {
    in_kernel(it)?;
    load_flags(it, it.core.state.rflags() | IF, End::Shadowed)
}

fn popf(it: &mut Operands) -> Option<Option<End>> {
    let (new, old, is_user) = (it.top()?, it.state().rflags(), it.state().is_user());
    // Each of these starts a mode that is not followed here.
    if new & TF != 0 || is_user && (new & AC != 0 || old & IOPL != 0) {
        return None;
    }
    it.drop_top();
    let changed = if is_user { USER_FLAGS } else { KERNEL_FLAGS };
    load_flags(it, old & !changed | new & changed, End::Enabled)
}

/// The vendors differ in what they make of a selector whose ring is not the one that is entered.
fn syscall(it: &mut Operands) -> Option<End> {
    let (Msrs { star, lstar, fmask, .. }, next) = (msrs(it)?, it.op.next());
    let (state, code) = (it.state(), (star >> 32) as u16);
    if !state.is_user() || state.control.efer & EFER_SCE == 0 || code & 3 != 0 {
        return None;
    }
    (state[RCX], state[R11], state.ip) = (next, state.rflags(), lstar);
    state.set_rflags(state[R11] & !fmask);
    (state.selectors[CS], state.selectors[SS]) = (code, code.wrapping_add(8));
    Some(End::Switched)
}

fn sysret(it: &mut Operands) -> Option<End> {
    in_kernel(it)?;
    let base = (msrs(it)?.star >> 48) as u16;
    let state = it.state();
    let is_plain = state[R11] & !KERNEL_FLAGS <= 2 && state.is_canonical(state[RCX]);
    if !is_plain || state.control.efer & EFER_SCE == 0 || base & 3 != 3 {
        return None;
    }
    state.ip = state[RCX];
    state.set_rflags(state[R11] & KERNEL_FLAGS);
    (state.selectors[CS], state.selectors[SS]) = (base.wrapping_add(16), base.wrapping_add(8));
    Some(End::Switched)
}

fn swapgs(it: &mut Operands) -> Option<()> {
    in_kernel(it)?;
    let (mut msrs, state) = (msrs(it)?, it.state());
    std::mem::swap(&mut state[GS_BASE], &mut msrs.kernel_gs_base);
    state.msrs = Some(msrs);
    Some(())
}

fn rdtsc(it: &mut Operands) -> Option<()> {
    if it.state().is_user() && with_cr4(it, CR4_TSD).is_some() {
        return None;
    }
    let tsc = it.state().tsc.take().or_else(|| it.core.decline(Exit::Needs(Need::Tsc)))?;
    it.state().write(RDX, 4, tsc >> 32);
    it.state().write(RAX, 4, tsc);
    Some(())
}

fn rdtscp(it: &mut Operands) -> Option<()> {
    let aux = msrs(it)?.tsc_aux?;
    rdtsc(it).map(|()| it.state().write(RCX, 4, aux))
}

fn read_base(it: &mut Operands, base: u8) -> Option<()> {
    with_cr4(it, CR4_FSGSBASE)?;
    it.set_target(it.register(base))
}

fn write_base(it: &mut Operands, base: u8) -> Option<()> {
    with_cr4(it, CR4_FSGSBASE)?;
    it.state()[base] = it.target().filter(|&value| it.state().is_canonical(value))?;
    Some(())
}

fn read_selector(it: &mut Operands) -> Option<()> {
    let selector = *it.core.state.selectors.get(usize::from(it.op.source))?;
    it.set_target(selector.into())
}

fn read_control(it: &mut Operands) -> Option<()> {
    in_kernel(it)?;
    let Control { cr0, cr2, cr3, cr4, .. } = it.state().control;
    it.set_target(*[cr0, 0, cr2, cr3, cr4].get(usize::from(it.op.source))?)
}
