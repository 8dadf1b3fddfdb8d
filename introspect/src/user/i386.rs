//! 32-bit x86 programs on a 64-bit kernel. Their frames are x86-64's, with words of half the size.

use super::state::{CachedExit, Isa, State, Value};
use super::x86_64::{X86, guess_caller};
use crate::memory::{VirtAddr, VirtualMemory};
use crate::unwind::Frame;
use crate::unwind::x86_64::Registers;

/// The index in [`Registers::general`] of eax, ecx, edx, ebx, esp, ebp, esi and edi.
const ORDER: [usize; 8] = [0, 2, 1, 3, 7, 6, 4, 5];
/// `pop %eax; mov $119, %eax; int $0x80`, and `mov $173, %eax; int $0x80`.
const SIGRETURNS: [&[u8]; 2] = [b"\x58\xb8\x77\0\0\0\xcd\x80", b"\xb8\xad\0\0\0\xcd\x80"];

/// The registers of 32-bit code.
pub struct I386(pub(super) Registers);

impl X86 for I386 {
    const BP: usize = 5;
}

impl Isa for I386 {
    type General = [Value; 8];
    type Narrow = Self;
    const WORD: u8 = 4;
    const SP: usize = 4;
    const IP: usize = 8;

    fn leaf(&self) -> State<Self> {
        let frame = Frame { address: VirtAddr(self.0.ip), is_return: false };
        let low_half = |index: usize| Value::Is(self.0.general[index] & u64::from(u32::MAX));
        State { frame, general: ORDER.map(low_half) }
    }

    fn code_address(&self, saved: u64) -> VirtAddr {
        VirtAddr(saved)
    }

    /// The vDSO's call frame information is the only way through a signal's frame.
    fn guess(
        &self,
        memory: &impl VirtualMemory,
        state: &State<Self>,
        cache: Option<&mut CachedExit>,
    ) -> Option<State<Self>> {
        (!Self::is_sigreturn(memory, state.frame.address))
            .then(|| guess_caller(memory, state, cache))?
    }

    fn is_sigreturn(memory: &impl VirtualMemory, at: VirtAddr) -> bool {
        let mut code = [0; 8];
        memory.read(at, &mut code).is_some() && SIGRETURNS.iter().any(|it| code.starts_with(it))
    }

    fn follows_call(memory: &impl VirtualMemory, address: VirtAddr) -> Option<bool> {
        Registers::follows_call(memory, address)
    }
}
