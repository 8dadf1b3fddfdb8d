//! Breakpoints, in the CPU's own debug registers. The guest's memory is left alone.

use kvm_bindings::{KVM_CAP_GUEST_DEBUG_HW_BPS, KVM_GUESTDBG_USE_HW, kvm_guest_debug};
use tprof_introspect::memory::VirtAddr;

use crate::control::Shared;
use crate::sys::ioctl::Vm;
use crate::{Cpu, Error, Observer};

/// DBGBCR_EL1: on, at EL0 and EL1, for a whole instruction.
const ON: u64 = 1 | 0b11 << 1 | 0b1111 << 5;

/// A breakpoint that a vCPU has reached.
pub(crate) struct Hit {
    pub(crate) address: VirtAddr,
}

/// Follows the addresses that a vCPU's observer asks for.
#[derive(Default)]
pub(crate) struct Breakpoints(Vec<VirtAddr>);

impl Breakpoints {
    /// The guest cannot overwrite a debug register, so no breakpoint is ever lost.
    pub(crate) fn check(&mut self, _: &mut impl Observer, _: &Cpu, _: &Shared) {}

    pub(crate) fn follow(
        &mut self,
        observer: &mut impl Observer,
        cpu: &mut Cpu,
        vm: &Vm,
        _: &Shared,
    ) -> Result<(), Error> {
        let now = observer.breakpoints(cpu);
        if now == self.0 {
            return Ok(());
        }
        let max = vm.check_extension_raw(KVM_CAP_GUEST_DEBUG_HW_BPS.into());
        if now.len() > max.try_into().unwrap_or(0) {
            let count = now.len();
            return Err(Error::Probes(format!(
                "{count} functions are asked for, and this host's CPU watches {max}"
            )));
        }
        if cpu.is_32_bit() {
            return Err(Error::Probes("the guest is a 32-bit Arm one".to_owned()));
        }
        cpu.debug = with_breakpoints(cpu.debug, now);
        now.clone_into(&mut self.0);
        Ok(())
    }
}

/// `debug` with just these breakpoints. Any at all take the place of the guest's own.
pub(crate) fn with_breakpoints(debug: kvm_guest_debug, addresses: &[VirtAddr]) -> kvm_guest_debug {
    let used = if addresses.is_empty() { 0 } else { KVM_GUESTDBG_USE_HW };
    let control = debug.control & !KVM_GUESTDBG_USE_HW | used;
    let mut debug = kvm_guest_debug { control, ..Default::default() };
    let slots = debug.arch.dbg_bcr.iter_mut().zip(&mut debug.arch.dbg_bvr);
    for ((control, value), at) in slots.zip(addresses) {
        (*control, *value) = (ON, at.0);
    }
    debug
}

impl Cpu {
    /// At a function's entry, its first two arguments.
    pub fn arguments(&mut self) -> [VirtAddr; 2] {
        [0, 1].map(|index| VirtAddr(self.general(index)))
    }

    pub(crate) fn has_breakpoint_at(&self, address: VirtAddr) -> bool {
        self.debug.arch.dbg_bcr.iter().zip(self.debug.arch.dbg_bvr).any(|it| it == (&ON, address.0))
    }
}
