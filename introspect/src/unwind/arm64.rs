//! Stacks of AArch64.

/// What an AArch64 stack walk starts from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Registers {
    /// The program counter.
    pub ip: u64,
    /// The stack pointer in use.
    pub sp: u64,
    /// X29, the frame pointer.
    pub fp: u64,
    /// X30, the link register.
    pub lr: u64,
}
