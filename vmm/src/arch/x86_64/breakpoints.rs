//! Keeps traps at the addresses that a vCPU's observer asks for.

use tprof_introspect::memory::VirtAddr;

use super::trap::{self, TrapError};
use crate::control::Shared;
use crate::sys::ioctl::Vm;
use crate::{Cpu, Error, Observer};

#[derive(Default)]
pub(crate) struct Breakpoints {
    asked_for: Vec<VirtAddr>,
    /// Those of them that this vCPU could not reach.
    unmapped: Vec<VirtAddr>,
    /// Whether one of them has lost its trap.
    is_stale: bool,
}

impl Breakpoints {
    /// Tells `observer` of the breakpoints that the guest has written over.
    pub(crate) fn check(&mut self, observer: &mut impl Observer, cpu: &Cpu, shared: &Shared) {
        while let Some(address) = shared.traps.take_overwritten(&cpu.ram) {
            observer.lost_breakpoint(address, "the guest wrote over its breakpoint");
            self.is_stale = true;
        }
    }

    pub(crate) fn follow(
        &mut self,
        observer: &mut impl Observer,
        cpu: &mut Cpu,
        _: &Vm,
        shared: &Shared,
    ) -> Result<(), Error> {
        let can_reach_more =
            self.unmapped.iter().any(|&it| trap::physical_address(cpu, it).is_ok());
        if observer.breakpoints(cpu) == self.asked_for && !self.is_stale && !can_reach_more {
            return Ok(());
        }
        // The observer is asked again inside the pause, so the vCPU that is last to change the
        // traps has the newest answer.
        let others = shared.pause_gate.pause();
        self.check(observer, cpu, shared);
        observer.breakpoints(cpu).clone_into(&mut self.asked_for);
        self.is_stale = false;
        self.unmapped.clear();
        for (address, why) in shared.traps.set_breakpoints(&self.asked_for, cpu, &others) {
            match why {
                TrapError::Unmapped => self.unmapped.push(address),
                _ => observer.lost_breakpoint(address, why.reason()),
            }
        }
        Ok(())
    }
}
