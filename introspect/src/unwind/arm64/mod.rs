//! Stacks of AArch64.
//!
//! A call leaves its return address in the link register. A function that makes calls of its own
//! saves that and the frame pointer side by side, as a *frame record*, and points the frame pointer
//! at them (AAPCS64, "The Frame Pointer"). So the records make a chain, which holds every caller
//! but one: that of a function which has no record, or none yet, or none any more. Its instructions
//! tell whether that is so.
//!
//! A return address may be signed, with the signature in the bits that no address uses.

mod code;
mod entry;
mod ftrace;
mod saved;
#[cfg(test)]
mod tests;
mod walker;

pub(crate) use code::{follows_call, is_caller_in_link_register};
pub use walker::KernelWalker;

use crate::memory::{VirtAddr, VirtualMemory, words};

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

/// What the walk of a 32-bit program's stack starts from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Aarch32 {
    /// With the Thumb bit.
    pub(crate) pc: u32,
    pub(crate) r7: u32,
    pub(crate) r11: u32,
    pub(crate) sp: u32,
    pub(crate) lr: u32,
}

impl Aarch32 {
    /// From the program counter, PSTATE, and X0 to X14 by number.
    pub fn new(ip: u64, state: u64, mut x: impl FnMut(u8) -> Option<u64>) -> Option<Self> {
        let low = |value: u64| u32::try_from(value & u64::from(u32::MAX)).ok();
        let [r7, r11, sp, lr] = [7, 11, 13, 14].map(|number| low(x(number)?));
        let is_thumb = state >> 5 & 1;
        Some(Self { pc: low(ip | is_thumb)?, r7: r7?, r11: r11?, sp: sp?, lr: lr? })
    }
}

/// A register that a walk asks for only in entry code or a tracer's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Register {
    /// X0 to X30.
    X(u8),
    /// SP_EL0.
    SpEl0,
    /// ELR_EL1, the address at which the last exception was taken.
    Elr,
    /// SPSR_EL1, the state in which it was.
    Spsr,
}

/// Registers, with what it takes to read the return addresses that they lead to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Thread {
    /// Where it is.
    pub registers: Registers,
    /// The width of an address in the lower half of memory, and in the upper.
    pub address_bits: [u32; 2],
    /// Its other registers, if it is a 32-bit program and they are known.
    pub aarch32: Option<Aarch32>,
}

impl Thread {
    /// A Linux thread that is switched out, from its `struct cpu_context`: X19 to X29, the stack
    /// pointer, and where `cpu_switch_to` returns to.
    pub fn of_switched_out(
        memory: &impl VirtualMemory,
        context: VirtAddr,
        address_bits: [u32; 2],
    ) -> Option<Self> {
        let [fp, sp, returns_to] = words(memory, (context + 10 * 8).0)?;
        let registers = Registers { ip: 0, sp, fp, lr: 0 };
        let mut thread = Self { registers, address_bits, aarch32: None };
        thread.registers.ip = thread.strip(returns_to);
        thread.registers.lr = thread.registers.ip;
        Some(thread)
    }

    /// `address` without its signature. Bit 55 still says which half it is in.
    pub(crate) fn strip(&self, address: u64) -> u64 {
        let is_upper = address >> 55 & 1 == 1;
        let unused = u64::MAX << self.address_bits[usize::from(is_upper)].min(55);
        if is_upper { address | unused } else { address & !unused }
    }
}
