//! Steps to a caller on x86-64 where there is no call frame information.
//!
//! Code with frame pointers keeps `rbp` pointing at its caller's `rbp`, with the return address
//! above. Other code keeps anything there, and only its instructions say which kind it is. Those
//! are read for the innermost function, and for any in a known file. Every guess is checked: a
//! return address follows a call instruction.

use super::i386::I386;
use super::state::{CachedExit, Isa, State, Value};
use crate::memory::{VirtAddr, VirtualMemory};
use crate::unwind::Frame;
use crate::unwind::x86_64::lookahead::{self, Exit, Lookahead};
use crate::unwind::x86_64::{MAX_CALL_LENGTH, Registers, ends_with_call};

/// `mov $15, %rax; syscall`: the `rt_sigreturn` that every C library has its handlers return to.
const SIGRETURN: [u8; 9] = [0x48, 0xc7, 0xc0, 15, 0, 0, 0, 0x0f, 0x05];
/// Where `struct ucontext` has its `struct sigcontext` (Linux, asm/ucontext.h).
const SIGCONTEXT: u64 = 40;
/// The word of `struct sigcontext` that holds each register, in DWARF's order (asm/sigcontext.h).
const SIGCONTEXT_WORDS: [u64; 16] = [13, 12, 14, 11, 9, 8, 10, 15, 0, 1, 2, 3, 4, 5, 6, 7];
const SIGCONTEXT_IP: u64 = 16;

/// x86 of either width.
pub(super) trait X86: Isa {
    /// DWARF's number for the frame pointer.
    const BP: usize;
}

impl X86 for Registers {
    const BP: usize = Self::BP;
}

impl Isa for Registers {
    type General = [Value; 16];
    type Narrow = I386;
    const SP: usize = Self::SP;
    const IP: usize = 16;

    fn prepare() {
        lookahead::prepare();
    }

    fn narrow(&self) -> Option<I386> {
        self.is_32_bit.then_some(I386(*self))
    }

    fn leaf(&self) -> State<Self> {
        let frame = Frame { address: VirtAddr(self.ip), is_return: false };
        State { frame, general: self.general.map(Value::Is) }
    }

    fn code_address(&self, saved: u64) -> VirtAddr {
        VirtAddr(saved)
    }

    fn guess(
        &self,
        memory: &impl VirtualMemory,
        state: &State<Self>,
        cache: Option<&mut CachedExit>,
    ) -> Option<State<Self>> {
        // The boundaries of the trampoline's two instructions.
        let mut starts = [0, 7, 9].into_iter().map(|past| state.frame.address.0.wrapping_sub(past));
        if !state.frame.is_return && starts.any(|at| Self::is_sigreturn(memory, VirtAddr(at))) {
            return interrupted_by_signal(memory, state.register(Self::SP).get(memory)?);
        }
        guess_caller(memory, state, cache)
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

pub(super) fn guess_caller<A: X86>(
    memory: &impl VirtualMemory,
    state: &State<A>,
    cache: Option<&mut CachedExit>,
) -> Option<State<A>> {
    let (frame, word) = (state.frame, u64::from(A::WORD));
    let (sp, bp) = (state.register(A::SP).get(memory)?, state.register(A::BP).get(memory));
    let code = Lookahead { memory, bits: 8 * u32::from(A::WORD) };
    let take = |exit: Exit| {
        returning(memory, state, exit.sp, exit.saved_bp.map_or(state.register(A::BP), A::saved_at))
    };
    // Unless the function has a frame, `rbp` is its caller's, or anything.
    if !frame.is_return
        && let Some(exit) = code.leaf_exit([frame.address.0, sp, bp.unwrap_or(0)], |_| false)
    {
        return take(exit);
    }
    let by_frame_pointer = || {
        let bp = bp.filter(|&bp| bp >= sp && bp.is_multiple_of(word))?;
        returning(memory, state, bp.checked_add(word)?, A::saved_at(bp))
    };
    let Some(cache) = cache else { return by_frame_pointer() };
    let far = cache.get(|| code.far_exit(frame));
    let by_code = |is_certain| take(far.filter(|it| it.is_certain == is_certain)?.with_sp(sp));
    by_code(true)
        .or_else(|| take(code.exit_without_prologue(frame.address.0, sp)?))
        .or_else(by_frame_pointer)
        .or_else(|| by_code(false))
}

/// The caller whose return address is at `at`, unless its code shows that it made no call.
fn returning<A: X86>(
    memory: &impl VirtualMemory,
    callee: &State<A>,
    at: u64,
    bp: Value,
) -> Option<State<A>> {
    let address = VirtAddr(A::saved_at(at).get(memory)?);
    if A::follows_call(memory, address) == Some(false) && !A::is_sigreturn(memory, address) {
        return None;
    }
    let mut caller = State::<A> { frame: Frame { address, is_return: true }, ..*callee };
    let general = caller.general.as_mut();
    general.fill(Value::Lost);
    (general[A::SP], general[A::BP]) = (Value::Is(at.checked_add(A::WORD.into())?), bp);
    Some(caller)
}

fn interrupted_by_signal(memory: &impl VirtualMemory, ucontext: u64) -> Option<State<Registers>> {
    let saved = |word| Value::SavedAt(ucontext.wrapping_add(SIGCONTEXT + 8 * word));
    let frame = Frame { address: VirtAddr(saved(SIGCONTEXT_IP).get(memory)?), is_return: false };
    Some(State { frame, general: SIGCONTEXT_WORDS.map(saved) })
}
