//! Finds what FreeBSD's entry code has interrupted (sys/amd64/amd64/exception.S).
//!
//! That code links no frame and never changes `rbp`, and it makes its calls with a `struct
//! trapframe` on top of the stack. So the frame pointer saved there must be the present one.

use super::Registers;
use super::saved::{FREEBSD, IRET_IN_TRAPFRAME, Interrupted, TRAPFRAME_SIZE};
use crate::memory::{VirtAddr, VirtualMemory, words};

const SYSCALL: [u8; 2] = [0x0f, 0x05];
/// The bits of RFLAGS that never change.
const FIXED_FLAGS: u64 = !0x003f_7fd5;
const FLAGS_ALWAYS_SET: u64 = 1 << 1;

/// For code that has made a call, if it is entry code.
pub(super) fn under_call(memory: &impl VirtualMemory, now: &Registers) -> Option<Interrupted> {
    let (sp, bp) = (now.general[Registers::SP], now.general[Registers::BP]);
    // Most functions have a frame too small to be taken for one.
    if bp.wrapping_sub(sp) < TRAPFRAME_SIZE {
        return None;
    }
    Interrupted::from_trapframe(memory, sp).filter(|it| it.registers.general[Registers::BP] == bp)
}

/// For entry code of a trap or an interrupt that is stopped, perhaps with only the CPU's part of
/// the trapframe pushed.
pub(super) fn in_handler(memory: &impl VirtualMemory, now: &Registers) -> Option<Interrupted> {
    let at = |offset| now.general[Registers::SP].wrapping_add(offset);
    let iret = |offset| Interrupted::from_iret(memory, at(offset), now, &FREEBSD);
    // A trapframe that is being filled has registers there, which may look like selectors.
    let on_top = |offset| iret(offset).filter(|_| is_pushed_by_cpu(memory, at(offset)));
    let under_error_code = 8;
    under_call(memory, now)
        .or_else(|| on_top(0))
        .or_else(|| on_top(under_error_code))
        .or_else(|| iret(IRET_IN_TRAPFRAME))
}

/// Whether an iret frame has possible flags and, if it is the kernel's, a stack just above it.
fn is_pushed_by_cpu(memory: &impl VirtualMemory, at: u64) -> bool {
    words(memory, at).is_some_and(|[_ip, cs, flags, sp, _ss]| {
        let has_same_stack = sp & !0xf == at.wrapping_add(5 * 8);
        flags & FIXED_FLAGS == FLAGS_ALWAYS_SET && (cs & 3 != 0 || has_same_stack)
    })
}

/// The same for a system call. Until its trapframe is filled, that is an earlier call's. But `rcx`
/// has the user's instruction pointer for that long, and again on the way out.
pub(super) fn in_system_call(memory: &impl VirtualMemory, now: &Registers) -> Option<Interrupted> {
    let (ip, sp) = (now.general[Registers::CX], now.general[Registers::SP]);
    let saved = under_call(memory, now);
    let follows_syscall = ip.cast_signed() > 0
        && memory.read_u16(VirtAddr(ip.wrapping_sub(2))) == Some(u16::from_le_bytes(SYSCALL));
    if !follows_syscall || saved.as_ref().is_some_and(|it| it.registers.ip == ip) {
        return saved;
    }
    let mut registers = Registers { ip, ..*now };
    registers.general[Registers::SP] = if sp.cast_signed() > 0 { sp } else { 0 };
    Some(Interrupted { registers, is_user: true })
}
