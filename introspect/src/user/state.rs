//! The registers of one frame, as far as a walk can tell them.

use crate::memory::{VirtAddr, VirtualMemory};
use crate::unwind::{Frame, Registers};

/// What is known of a register. A saved one is seldom needed, so it is not read until then.
#[derive(Clone, Copy)]
pub(super) enum Value {
    Is(u64),
    SavedAt(u64),
    Lost,
}

impl Value {
    pub fn get(self, memory: &impl VirtualMemory) -> Option<u64> {
        match self {
            Self::Is(value) => Some(value),
            Self::SavedAt(address) => memory.read_u64(VirtAddr(address)),
            Self::Lost => None,
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct State {
    pub frame: Frame,
    /// In DWARF's order.
    pub general: [Value; 16],
}

impl State {
    /// DWARF's number for the return address, which doubles as the instruction pointer.
    pub const IP: usize = 16;

    pub fn new(registers: &Registers) -> Self {
        let frame = Frame { address: VirtAddr(registers.ip), is_return: false };
        Self { frame, general: registers.general.map(Value::Is) }
    }

    pub fn register(&self, number: usize) -> Value {
        match number {
            Self::IP => Value::Is(self.frame.address.0),
            _ => self.general.get(number).copied().unwrap_or(Value::Lost),
        }
    }
}
