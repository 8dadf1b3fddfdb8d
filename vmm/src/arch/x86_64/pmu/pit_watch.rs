//! Detects a tick of the PIT that comes while the APIC's state is rewritten, and so is erased.
//!
//! The PIT is KVM's, and cannot be held back. But each tick also sets a bit in the PIC, masked or
//! not. Sending such a tick again does no harm if it was not erased: no vCPU has run since, so the
//! two merge in the APIC.

use std::io;

use kvm_bindings::kvm_pic_state;

use crate::sys::ioctl::Vm;

const PIT_IRQ: u8 = 0;
const PIT_BIT: u8 = 1 << PIT_IRQ;
/// In an entry of the I/O APIC: any delivery mode but fixed and lowest priority.
const NOT_A_VECTOR: u64 = 0b110 << 8;
const MASKED: u64 = 1 << 16;

/// Lives from before the APIC's state is read until after it is written, with all vCPUs stopped.
pub(super) struct PitWatch {
    was_requested: bool,
}

impl PitWatch {
    /// `None` if the PIT's ticks do not go to an APIC.
    pub(super) fn start(vm: &Vm) -> io::Result<Option<Self>> {
        if vm.ioapic_entry(PIT_IRQ)? & (NOT_A_VECTOR | MASKED) != 0 {
            return Ok(None);
        }
        let pic = vm.pic()?;
        let was_requested = pic.irr & PIT_BIT != 0;
        if was_requested {
            set_requests(vm, pic, pic.irr & !PIT_BIT)?;
        }
        Ok(Some(Self { was_requested }))
    }

    /// The caller holds [`Vm::hold_irqs`].
    pub(super) fn finish(self, vm: &Vm) -> io::Result<()> {
        let pic = vm.pic()?;
        if pic.irr & PIT_BIT != 0 {
            vm.set_irq_line(PIT_IRQ.into(), true)?;
            vm.set_irq_line(PIT_IRQ.into(), false)?;
        } else if self.was_requested {
            set_requests(vm, pic, pic.irr | PIT_BIT)?;
        }
        Ok(())
    }
}

/// `pic` may be from the middle of a tick. The line is left low, or the next would be no edge.
fn set_requests(vm: &Vm, pic: kvm_pic_state, irr: u8) -> io::Result<()> {
    vm.set_pic(kvm_pic_state { irr, last_irr: pic.last_irr & !PIT_BIT, ..pic })
}
