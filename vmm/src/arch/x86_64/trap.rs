//! Breakpoints that work on every KVM: a two-byte `out` in the guest's code.
//!
//! Guest-debug breakpoints would leave the guest's memory alone, but the emulated host delivers
//! neither kind. To get past a trap its bytes are put back for a single step, with the other vCPUs
//! paused so that none slips through.

use std::sync::{Mutex, MutexGuard, PoisonError};

use kvm_bindings::{
    KVM_GUESTDBG_BLOCKIRQ, KVM_GUESTDBG_ENABLE, KVM_GUESTDBG_SINGLESTEP, kvm_guest_debug,
};
use tprof_introspect::memory::{PhysAddr, PhysicalMemory, VirtAddr};

use super::layout::{PAGE, port};
use crate::control::Shared;
use crate::error::Doing;
use crate::pause::Paused;
use crate::{Cpu, Error, Site};

/// `out %al, $TRAP`.
pub(super) const INSTRUCTION: [u8; 2] = [0xe6, port::TRAP.to_le_bytes()[0]];
const LENGTH: u64 = INSTRUCTION.len() as u64;
/// A trap is never forgotten, since a vCPU may be on its way out of it.
const MAX_TRAPS: usize = 1024;
/// Two bytes are two instructions at most, each of which may exit and then report its step.
const MAX_STEPS: u32 = 4;

/// The places where we have changed the guest's code, and what was there.
#[derive(Default)]
pub(crate) struct Traps(Mutex<Vec<(PhysAddr, [u8; 2])>>);

/// A trap that a vCPU has run into.
pub(crate) struct Hit {
    address: VirtAddr,
    place: PhysAddr,
    original: [u8; 2],
}

impl Traps {
    fn list(&self) -> MutexGuard<'_, Vec<(PhysAddr, [u8; 2])>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes sure of a trap at `address`, also if the guest has written over an earlier one.
    pub(super) fn set(cpu: &mut Cpu, address: VirtAddr, shared: &Shared) -> Option<()> {
        let place = cpu.translate(address).filter(|it| it.0 % PAGE <= PAGE - LENGTH)?;
        let unset = || {
            let mut bytes = [0; 2];
            cpu.ram.read(place, &mut bytes).map(|()| bytes).filter(|&bytes| bytes != INSTRUCTION)
        };
        unset()?;
        let _others = shared.turnstile.pause(&shared.vcpus);
        let original = unset()?;
        let mut list = shared.traps.list();
        list.retain(|trap| trap.0 != place);
        (list.len() < MAX_TRAPS).then(|| list.push((place, original)))?;
        cpu.ram.write(place, &INSTRUCTION)
    }

    /// The trap that made `cpu` exit, if it was one of ours.
    pub(super) fn hit(&self, cpu: &mut Cpu) -> Option<Hit> {
        Self::candidates(cpu).into_iter().find_map(|address| {
            let place = cpu.translate(address)?;
            let original = self.list().iter().find(|trap| trap.0 == place)?.1;
            Some(Hit { address, place, original })
        })
    }

    /// Where the `out` is. KVM has moved past it only if it had to interpret it.
    pub(super) fn candidates(cpu: &mut Cpu) -> [VirtAddr; 2] {
        [cpu.ip(), VirtAddr(cpu.ip().0.wrapping_sub(LENGTH))]
    }
}

impl Hit {
    /// Makes the vCPU's next entry run the guest's own instruction.
    pub(crate) fn step_over<'a>(
        self,
        cpu: &mut Cpu,
        shared: &'a Shared,
    ) -> Result<StepOver<'a>, Error> {
        let others = shared.turnstile.pause(&shared.vcpus);
        // The `out` must be over before RIP goes back, or KVM would skip it once more.
        cpu.settle();
        cpu.regs_mut().rip = self.address.0;
        cpu.settle();
        cpu.ram.write(self.place, &self.original);
        single_step(cpu, true)?;
        Ok(StepOver { trap: self, steps: 0, _others: others })
    }
}

/// A trap is lifted, and one vCPU alone runs.
pub(crate) struct StepOver<'a> {
    trap: Hit,
    steps: u32,
    _others: Paused<'a>,
}

impl StepOver<'_> {
    /// After each exit: puts the trap back once the vCPU is clear of it. If the vCPU halts or
    /// loops right there, the trap stays lifted and the others run on.
    pub(crate) fn go_on(mut self, cpu: &mut Cpu, site: Site) -> Result<Option<Self>, Error> {
        let is_inside = cpu.ip().0.wrapping_sub(self.trap.address.0) < LENGTH;
        self.steps += u32::from(site == Site::Vmm);
        if is_inside && (self.steps > MAX_STEPS || cpu.is_idle()) {
            return single_step(cpu, false).map(|()| None);
        }
        single_step(cpu, is_inside)?;
        if !is_inside {
            cpu.ram.write(self.trap.place, &INSTRUCTION);
        }
        Ok(is_inside.then_some(self))
    }
}

fn single_step(cpu: &Cpu, on: bool) -> Result<(), Error> {
    let step = KVM_GUESTDBG_ENABLE | KVM_GUESTDBG_SINGLESTEP | KVM_GUESTDBG_BLOCKIRQ;
    let debug = kvm_guest_debug { control: if on { step } else { 0 }, ..Default::default() };
    cpu.fd.set_guest_debug(&debug).doing("single-step a vCPU")
}
