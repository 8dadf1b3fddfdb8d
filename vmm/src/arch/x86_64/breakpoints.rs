//! Keeps traps at the addresses that a vCPU's observer asks for.

use tprof_introspect::memory::VirtAddr;

use super::trap::{Purpose, Traps, Unfit};
use crate::control::Shared;
use crate::sys::ioctl::Vm;
use crate::{Client, Cpu, Error};

#[derive(Default)]
pub(crate) struct Breakpoints {
    asked_for: Vec<VirtAddr>,
    /// Whether one of them may lack its trap.
    is_stale: bool,
}

impl Breakpoints {
    /// A trap may have gone by now, or the guest may have written over it.
    pub(crate) fn doubt(&mut self) {
        self.is_stale = true;
    }

    pub(crate) fn follow(
        &mut self,
        now: &[VirtAddr],
        cpu: &mut Cpu,
        _: &Vm,
        shared: &Shared,
        to: &dyn Client,
    ) -> Result<(), Error> {
        if now == self.asked_for && !self.is_stale {
            return Ok(());
        }
        self.is_stale = false;
        for &address in now {
            match Traps::set(cpu, address, Purpose::Breakpoint, shared) {
                Ok(_) => {}
                Err(Unfit::Unmapped) => self.is_stale = true,
                Err(why) if shared.traps.is_first_refusal(address) => {
                    to.notice(&format!("entries at {address} are not seen: {why}"));
                }
                Err(_) => {}
            }
        }
        now.clone_into(&mut self.asked_for);
        Ok(())
    }
}
