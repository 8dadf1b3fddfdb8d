//! Steps to a caller on x86-64 where there is no call frame information.
//!
//! Code with frame pointers keeps `rbp` pointing at its caller's `rbp`, with the return address
//! above. Other code keeps anything there, and nothing says which kind this is. So a guess is
//! checked: a return address follows a call instruction. The innermost function may have no frame,
//! which its instructions show.

use super::state::{Isa, State, Value};
use crate::memory::{VirtAddr, VirtualMemory};
use crate::unwind::Frame;
use crate::unwind::x86_64::lookahead::{self, leaf_exit};
use crate::unwind::x86_64::{MAX_CALL_LENGTH, Registers, ends_with_call};

/// `mov $15, %rax; syscall`: the `rt_sigreturn` that every C library has its handlers return to.
const SIGRETURN: [u8; 9] = [0x48, 0xc7, 0xc0, 15, 0, 0, 0, 0x0f, 0x05];
/// Where `struct ucontext` has its `struct sigcontext` (Linux, asm/ucontext.h).
const SIGCONTEXT: u64 = 40;
/// The word of `struct sigcontext` that holds each register, in DWARF's order (asm/sigcontext.h).
const SIGCONTEXT_WORDS: [u64; 16] = [13, 12, 14, 11, 9, 8, 10, 15, 0, 1, 2, 3, 4, 5, 6, 7];
const SIGCONTEXT_IP: u64 = 16;

impl Isa for Registers {
    type General = [Value; 16];
    const SP: usize = Self::SP;
    const IP: usize = 16;

    fn prepare() {
        lookahead::prepare();
    }

    fn leaf(&self) -> State<Self> {
        let frame = Frame { address: VirtAddr(self.ip), is_return: false };
        State { frame, general: self.general.map(Value::Is) }
    }

    fn code_address(&self, saved: u64) -> VirtAddr {
        VirtAddr(saved)
    }

    fn guess(&self, memory: &impl VirtualMemory, state: &State<Self>) -> Option<State<Self>> {
        let sp = state.register(Self::SP).get(memory)?;
        let bp = state.register(Self::BP).get(memory);
        if !state.frame.is_return {
            let ip = state.frame.address;
            // The boundaries of the trampoline's two instructions.
            if [0, 7, 9]
                .iter()
                .any(|&past| Self::is_sigreturn(memory, VirtAddr(ip.0.wrapping_sub(past))))
            {
                return interrupted_by_signal(memory, sp);
            }
            // Unless the function has a frame, `rbp` is its caller's, or anything.
            if let Some(exit) = leaf_exit(memory, [ip.0, sp, bp.unwrap_or(0)], |_| false) {
                let bp = exit.saved_bp.map_or(state.register(Self::BP), Value::SavedAt);
                return returning(memory, exit.sp, bp);
            }
        }
        let bp = bp.filter(|&bp| bp >= sp && bp % 8 == 0)?;
        returning(memory, bp.checked_add(8)?, Value::SavedAt(bp))
    }

    fn is_sigreturn(memory: &impl VirtualMemory, at: VirtAddr) -> bool {
        let mut code = [0; SIGRETURN.len()];
        memory.read(at, &mut code).is_some() && code == SIGRETURN
    }

    fn follows_call(memory: &impl VirtualMemory, address: VirtAddr) -> Option<bool> {
        let mut code = [0; MAX_CALL_LENGTH];
        memory.read(VirtAddr(address.0.checked_sub(code.len() as u64)?), &mut code)?;
        Some(ends_with_call(&code))
    }
}

/// The caller whose return address is at `at`, unless its code shows that it made no call.
fn returning(memory: &impl VirtualMemory, at: u64, bp: Value) -> Option<State<Registers>> {
    let address = VirtAddr(memory.read_u64(VirtAddr(at))?);
    let is_called = Registers::follows_call(memory, address) != Some(false);
    if !is_called && !Registers::is_sigreturn(memory, address) {
        return None;
    }
    let mut general = [Value::Lost; 16];
    general[Registers::SP] = Value::Is(at.checked_add(8)?);
    general[Registers::BP] = bp;
    Some(State { frame: Frame { address, is_return: true }, general })
}

fn interrupted_by_signal(memory: &impl VirtualMemory, ucontext: u64) -> Option<State<Registers>> {
    let saved = |word| Value::SavedAt(ucontext.wrapping_add(SIGCONTEXT + 8 * word));
    let frame = Frame { address: VirtAddr(saved(SIGCONTEXT_IP).get(memory)?), is_return: false };
    Some(State { frame, general: SIGCONTEXT_WORDS.map(saved) })
}
