//! The VMM's vCPU, as capture sees it.

use tprof_introspect::memory::VirtAddr;
use tprof_machine::{Cpu, Ram};

use super::arch::{self, Host, Registers};
use super::{Capturer, Position};
use crate::capture::{Architecture, Vcpu};
use crate::ring::Writer;

impl Vcpu for Cpu {
    type Arch = Host;
    type Memory = Ram;

    fn ip(&mut self) -> VirtAddr {
        Cpu::ip(self)
    }

    fn is_user(&mut self) -> bool {
        Cpu::is_user(self)
    }

    fn code_bits(&mut self) -> u32 {
        arch::code_bits(self)
    }

    #[cfg(target_arch = "aarch64")]
    fn has_aarch32_kernel(&self) -> bool {
        self.is_32_bit()
    }

    fn registers(&mut self) -> Registers {
        Cpu::registers(self)
    }

    fn register(&mut self, register: <Host as Architecture>::Register) -> Option<u64> {
        arch::register(self, register)
    }

    fn paging(&mut self) -> <Host as Architecture>::Paging {
        Cpu::paging(self)
    }

    fn guest_memory(&self) -> Ram {
        self.ram()
    }
}

/// A vCPU, with the means to capture it.
pub(super) struct Context<'a, 'guest> {
    pub(super) cpu: &'a mut Cpu,
    pub(super) capturer: &'a mut Capturer<'guest>,
    pub(super) ring: &'a mut Writer,
}

impl Context<'_, '_> {
    /// Captures the vCPU on entry to the function at `start`. Where its first instruction lies
    /// under a breakpoint and would mislead a walk, the walk begins in its caller.
    pub(super) fn capture_entry(&mut self, start: VirtAddr, call_graph: bool) {
        let (cpu, capturer, ring) = (&mut *self.cpu, &mut *self.capturer, &mut *self.ring);
        let mut at = Position::of(cpu);
        at.registers.ip = start.0;
        let caller = if call_graph { arch::caller(at.registers, cpu) } else { None };
        let Some(registers) = caller else { return capturer.capture_at(&at, cpu, ring) };
        capturer.capture_leaf(&at, cpu, ring);
        capturer.capture_at(&Position { registers, ..at }, cpu, ring);
        if let Some(call) = ring.sample.frames.get_mut(1) {
            *call = call.returning_to(call.address() + 1);
        }
    }
}
