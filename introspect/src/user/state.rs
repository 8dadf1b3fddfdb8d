//! The registers of one frame, as far as a walk can tell them.

use crate::memory::{VirtAddr, VirtualMemory};
use crate::unwind::Frame;
use crate::unwind::x86_64::lookahead::FarExit;

/// What a walk needs to know of an architecture. It is implemented by what the walk starts from.
pub trait Isa: Sized {
    /// The general registers, in DWARF's order.
    type General: Copy + AsRef<[Value]> + AsMut<[Value]>;
    /// What 32-bit programs run as.
    type Narrow: Isa;
    /// The bytes in an address.
    const WORD: u8 = 8;
    /// DWARF's number for the stack pointer.
    const SP: usize;
    /// DWARF's number for the instruction pointer.
    const IP: usize;

    /// Allocates what a walk would otherwise allocate on first use.
    fn prepare() {}

    /// The registers of the 32-bit program, if one is running.
    fn narrow(&self) -> Option<Self::Narrow> {
        None
    }

    /// A register that is saved at `address`.
    #[inline]
    fn saved_at(address: u64) -> Value {
        if Self::WORD == 4 { Value::NarrowAt(address) } else { Value::SavedAt(address) }
    }

    /// The state of the innermost frame.
    fn leaf(&self) -> State<Self>;

    /// The address that a saved return address stands for.
    fn code_address(&self, saved: u64) -> VirtAddr;

    /// The state of the caller, or of the code that a signal interrupted, without call frame
    /// information. Code of a known file has a `cache`.
    fn guess(
        &self,
        memory: &impl VirtualMemory,
        state: &State<Self>,
        cache: Option<&mut CachedExit>,
    ) -> Option<State<Self>>;

    /// Whether the code that signal handlers return to starts `at`.
    fn is_sigreturn(memory: &impl VirtualMemory, at: VirtAddr) -> bool;

    /// Whether a call instruction ends at `address`; `None` if the code is not present.
    fn follows_call(memory: &impl VirtualMemory, address: VirtAddr) -> Option<bool>;
}

/// What is known of a register. A saved one is seldom needed, so it is not read until then.
#[derive(Clone, Copy)]
pub enum Value {
    Is(u64),
    SavedAt(u64),
    /// The same in 32 bits.
    NarrowAt(u64),
    /// All that a frame record tells of the stack pointer, since it may be anywhere in its frame.
    AtLeast(u64),
    Lost,
}

impl Value {
    #[inline]
    pub fn get(self, memory: &impl VirtualMemory) -> Option<u64> {
        match self {
            Self::Is(value) => Some(value),
            Self::SavedAt(address) => memory.read_u64(VirtAddr(address)),
            Self::NarrowAt(address) => memory.read_u32(VirtAddr(address)).map(u64::from),
            Self::AtLeast(_) | Self::Lost => None,
        }
    }

    pub fn least(self, memory: &impl VirtualMemory) -> Option<u64> {
        if let Self::AtLeast(value) = self { Some(value) } else { self.get(memory) }
    }
}

/// What reading ahead from one place in x86 code has shown.
#[derive(Clone, Copy, Default)]
pub struct CachedExit {
    found: Option<FarExit>,
    misses: u32,
}

impl CachedExit {
    /// Code that was not present may be so later, so a failure is repeated, less and less often.
    pub(super) fn get(&mut self, read: impl FnOnce() -> Option<FarExit>) -> Option<FarExit> {
        if self.found.is_none_or(|it| !it.is_certain) {
            self.misses = self.misses.wrapping_add(1);
            if self.misses.is_power_of_two() {
                self.found = read();
            }
        }
        self.found
    }
}

pub struct State<A: Isa> {
    pub frame: Frame,
    pub general: A::General,
}

impl<A: Isa> State<A> {
    pub fn register(&self, number: usize) -> Value {
        match number == A::IP {
            true => Value::Is(self.frame.address.0),
            false => self.general.as_ref().get(number).copied().unwrap_or(Value::Lost),
        }
    }
}
