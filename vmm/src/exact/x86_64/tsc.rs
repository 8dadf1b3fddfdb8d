//! The TSC that a vCPU reads while it counts reference cycles.
//!
//! Those come at a fixed ratio to the TSC, and drivers calibrate one by the other. An instruction
//! takes one cycle, so for that long the TSC advances by one for each instruction too. KVM's own
//! runs on, and the vCPU's catches up with it when the counter has stopped, or at a halt.

use iced_x86::Mnemonic;
use tprof_introspect::memory::VirtAddr;

use crate::arch::x86_64::instruction::Instruction;
use crate::{Block, Cpu};

pub(super) const TSC: u32 = 0x10;
const TSC_ADJUST: u32 = 0x3b;
/// The TSC stays counted for this many instructions after the counter has stopped, since a driver
/// reads it then.
const TAIL: u64 = 1000;

#[derive(Default)]
pub(super) struct CountedTsc {
    /// `None` while the vCPU reads KVM's.
    value: Option<u64>,
    is_wanted: bool,
    tail: u64,
    /// The last instruction was HLT, so real time is passing.
    is_halted: bool,
}

impl CountedTsc {
    /// Says whether a counter of reference cycles is running.
    pub(super) fn want(&mut self, is_wanted: bool) {
        self.is_wanted = is_wanted;
    }

    pub(super) fn value(&self) -> Option<u64> {
        self.value
    }

    /// Starts from KVM's TSC, if this is wanted. The kvmclock record must be frozen, for the guest
    /// cannot compute with a TSC that is older than the record.
    pub(super) fn start(&mut self, cpu: &Cpu) {
        if self.is_wanted && self.value.is_none() && !self.is_halted {
            self.value = cpu.read_msr(TSC);
        }
    }

    /// Goes back to KVM's TSC.
    pub(super) fn stop(&mut self) {
        self.value = None;
    }

    /// Follows `count` instructions that the interpreter has run. It may be faster than the real
    /// TSC, which must never be behind.
    pub(super) fn interpreted(&mut self, count: u64, cpu: &Cpu) {
        let Some(value) = self.advance(count) else { return };
        while cpu.read_msr(TSC).is_some_and(|real| (1..=count).contains(&value.wrapping_sub(real)))
        {
        }
    }

    /// Follows an instruction that KVM has run, and corrects what it has read.
    pub(super) fn stepped(&mut self, step: &Block, cpu: &mut Cpu) {
        let before = self.value;
        self.advance(1);
        if !self.is_wanted && before.is_none() {
            return;
        }
        let msr = u32::try_from(cpu.state().regs.rcx & 0xffff_ffff).unwrap_or_default();
        match (Instruction::at(cpu, VirtAddr(step.start)).decoded().mnemonic(), msr, before) {
            (Mnemonic::Rdtsc | Mnemonic::Rdtscp, _, Some(value))
            | (Mnemonic::Rdmsr, TSC, Some(value)) => {
                let regs = cpu.regs_mut();
                (regs.rax, regs.rdx) = (value & 0xffff_ffff, value >> 32);
            }
            (Mnemonic::Hlt, ..) => (self.value, self.is_halted) = (None, true),
            (Mnemonic::Wrmsr, TSC | TSC_ADJUST, _) => self.stop(),
            _ => {}
        }
    }

    /// Gives the value before these instructions ran, plus their number, unless the tail has ended.
    fn advance(&mut self, count: u64) -> Option<u64> {
        self.is_halted &= count == 0;
        self.tail = if self.is_wanted { TAIL } else { self.tail.saturating_sub(count) };
        self.value = self.value.filter(|_| self.tail > 0).map(|it| it.wrapping_add(count));
        self.value
    }
}
