//! The guest's interrupt descriptor table (Intel SDM volume 3, "IDT Descriptors" and "64-Bit Mode
//! IDT").

use tprof_introspect::memory::{VirtAddr, VirtualMemory};

use crate::Cpu;

pub(crate) const NMI: u8 = 2;
pub(crate) const GENERAL_PROTECTION: u8 = 13;
pub(crate) const GATE_PRESENT: u64 = 1 << 47;
/// Set in the type of an interrupt or a trap gate, and clear in a task gate's.
const GATE_HAS_HANDLER: u64 = 1 << 41;

/// Where the table is, and the size of its gates. In real mode there are none.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Idt {
    base: u64,
    gates: usize,
    gate_size: usize,
}

impl Idt {
    /// The size of a table of 256 long-mode gates.
    pub(crate) const LARGEST: usize = 4096;

    pub(crate) fn of(cpu: &mut Cpu) -> Self {
        let (table, gate_size) = (cpu.state().sregs.idt, if cpu.in_long_mode() { 16 } else { 8 });
        let gates = ((usize::from(table.limit) + 1) / gate_size).min(256);
        Self { base: table.base, gates: if cpu.is_protected() { gates } else { 0 }, gate_size }
    }

    /// Copies all of the gates to the start of `buffer`.
    pub(crate) fn read<'a>(&self, cpu: &mut Cpu, buffer: &'a mut [u8; Self::LARGEST]) -> &'a [u8] {
        let bytes = &mut buffer[..self.gates * self.gate_size];
        cpu.memory().read(VirtAddr(self.base), bytes).map_or(&[], |()| bytes)
    }

    /// Where `vector` would lead now. Code segments are taken to start at 0.
    pub(crate) fn handler(&self, cpu: &mut Cpu, vector: u8) -> Option<VirtAddr> {
        let index = Some(usize::from(vector)).filter(|&index| index < self.gates)?;
        let (memory, gate) = (cpu.memory(), VirtAddr(self.base) + (index * self.gate_size) as u64);
        let low = memory.read_u64(gate)?;
        let high = if self.gate_size == 16 { memory.read_u64(gate + 8)? } else { 0 };
        let is_usable = low & GATE_PRESENT != 0 && low & GATE_HAS_HANDLER != 0;
        is_usable.then_some(VirtAddr(low & 0xffff | low >> 48 << 16 | high << 32))
    }
}
