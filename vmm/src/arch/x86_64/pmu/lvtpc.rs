//! The overflow interrupt, through the local APIC's LVTPC register.
//!
//! KVM has no call that fires an LVT entry, so we read the register and send what it asks for.
//! Intel's APIC also sets the mask bit as it delivers (SDM volume 3, "Local Vector Table"). The bit
//! has to be set in KVM's copy, or the guest's write that clears it could not be seen.
//!
//! In x2APIC mode the register is an MSR that we may write. In xAPIC mode it can only be written
//! with the APIC's whole state, and that has two faults:
//!
//! - It erases any interrupt that came since the state was read. So the other vCPUs are paused, our
//!   devices are held back, and a [`PitWatch`] sends the PIT's tick again.
//! - It restarts the timer from its current count. An expiry that KVM has noted but not yet turned
//!   into an interrupt is forgotten, and a spent one-shot timer fires again. So a [`DryRun`] first
//!   has KVM catch up, and a spent timer is written back as stopped.
//!
//! [`DryRun`]: crate::sys::dry_run::DryRun

use std::time::Duration;
use std::{io, thread};

use kvm_bindings::{kvm_lapic_state, kvm_msi};
use tprof_sys::{Kick, Kicks};
use zerocopy::IntoBytes;

use super::pit_watch::PitWatch;
use crate::Cpu;
use crate::arch::x86_64::idt;
use crate::arch::x86_64::layout::LOCAL_APIC;
use crate::control::Shared;
use crate::sys::ioctl::Vm;

const APIC_BASE_X2APIC: u64 = 1 << 10;
const APIC_BASE_ENABLED: u64 = 1 << 11;
const X2APIC_ID: u32 = 0x802;
const X2APIC_LVTPC: u32 = 0x834;
const TSC_DEADLINE: u32 = 0x6e0;

// Offsets in the xAPIC's page.
const ID: usize = 0x20;
const LVT_TIMER: usize = 0x320;
const LVTPC: usize = 0x340;
const INITIAL_COUNT: usize = 0x380;
const CURRENT_COUNT: usize = 0x390;

const MASKED: u32 = 1 << 16;
const DELIVERY_MODE: u32 = 7 << 8;
const FIXED: u32 = 0;
const NMI: u32 = 4 << 8;
const TIMER_PERIODIC: u32 = 1 << 17;

/// A timer so fast that it expires during each of these loses a tick.
const MAX_DRY_RUNS: u32 = 16;

pub(super) enum Delivery {
    /// To this vector.
    Delivered(u8),
    Masked,
    /// Try again after one.
    NeedsDryRun,
}

pub(super) struct Lvtpc {
    masks_on_delivery: bool,
    /// The timer's count before the dry run that has just been made.
    count_before: Option<u32>,
    dry_runs: u32,
}

/// The xAPIC's registers.
struct Page(kvm_lapic_state);

impl Page {
    fn get(&self, offset: usize) -> u32 {
        u32::from_le_bytes(std::array::from_fn(|n| self.0.regs.as_bytes()[offset + n]))
    }

    fn set(&mut self, offset: usize, value: u32) {
        self.0.regs.as_mut_bytes()[offset..offset + 4].copy_from_slice(&value.to_le_bytes());
    }
}

impl Lvtpc {
    pub(super) fn new(masks_on_delivery: bool) -> Self {
        Self { masks_on_delivery, count_before: None, dry_runs: 0 }
    }

    /// What should have been a dry run ended in an exit, so the timer may have been set anew.
    pub(super) fn guest_ran(&mut self) {
        self.count_before = None;
    }

    pub(super) fn deliver(
        &mut self,
        cpu: &mut Cpu,
        last_kicks: Kicks,
        vm: &Vm,
        shared: &Shared,
    ) -> io::Result<Delivery> {
        let base = cpu.state().sregs.apic_base;
        if base & APIC_BASE_ENABLED == 0 {
            return Ok(Delivery::Masked);
        }
        if base & APIC_BASE_X2APIC != 0 {
            let read = |msr| cpu.read_msr(msr).and_then(|value| u32::try_from(value).ok());
            let entry = read(X2APIC_LVTPC).unwrap_or(MASKED);
            if self.masks_on_delivery && entry & MASKED == 0 {
                cpu.write_msr(X2APIC_LVTPC, (entry | MASKED).into());
            }
            return send(entry, || read(X2APIC_ID).unwrap_or(0), cpu, vm);
        }

        let page = Page(cpu.fd.get_lapic()?);
        // Any other kick may have ended the dry run before it began.
        let before = self.count_before.take();
        let before = if last_kicks.is_only(Kick::LEAVE) { before } else { None };
        if self.masks_on_delivery && page.get(LVTPC) & MASKED == 0 {
            let _held = (shared.pause_gate.pause(), vm.hold_irqs());
            let pit = PitWatch::start(vm)?;
            let page = Page(cpu.fd.get_lapic()?);
            let needs_dry_run = may_hide_an_expiry(&page, before) && self.dry_runs < MAX_DRY_RUNS;
            let count = page.get(CURRENT_COUNT);
            if !needs_dry_run {
                mask(page, cpu)?;
            }
            if let Some(pit) = pit {
                pit.finish(vm)?;
            }
            if needs_dry_run {
                self.count_before = Some(count);
                self.dry_runs += 1;
                // The host's timer may be overdue. Its timers go off in order, so ours comes after.
                thread::sleep(Duration::from_micros(1));
                return Ok(Delivery::NeedsDryRun);
            }
        }
        self.dry_runs = 0;
        send(page.get(LVTPC), || page.get(ID) >> 24, cpu, vm)
    }
}

/// Whether the timer may have expired since KVM last caught up, when its count was `before`.
fn may_hide_an_expiry(page: &Page, before: Option<u32>) -> bool {
    let count = page.get(CURRENT_COUNT);
    match page.get(LVT_TIMER) & TIMER_PERIODIC != 0 {
        _ if page.get(INITIAL_COUNT) == 0 => false,
        true => before.is_none_or(|before| count > before),
        false => count == 0 && before != Some(0),
    }
}

fn mask(mut page: Page, cpu: &Cpu) -> io::Result<()> {
    page.set(LVTPC, page.get(LVTPC) | MASKED);
    if page.get(LVT_TIMER) & TIMER_PERIODIC == 0 && page.get(CURRENT_COUNT) == 0 {
        page.set(INITIAL_COUNT, 0);
    }
    // A deadline reads as zero only once its interrupt has been raised.
    let deadline = cpu.read_msr(TSC_DEADLINE).filter(|&deadline| deadline != 0);
    cpu.fd.set_lapic(&page.0)?;
    if let Some(deadline) = deadline {
        cpu.write_msr(TSC_DEADLINE, deadline);
    }
    Ok(())
}

fn send(entry: u32, apic_id: impl Fn() -> u32, cpu: &Cpu, vm: &Vm) -> io::Result<Delivery> {
    let vector = match entry & (MASKED | DELIVERY_MODE) {
        NMI => cpu.fd.nmi().map(|()| idt::NMI)?,
        FIXED => {
            let address_lo = LOCAL_APIC | apic_id() << 12;
            let _guard = vm.hold_irqs();
            // A guest that has turned its APIC off or renamed it only gets no interrupt.
            let _ = vm.signal_msi(kvm_msi { address_lo, data: entry & 0xff, ..Default::default() });
            entry.to_le_bytes()[0]
        }
        _ => return Ok(Delivery::Masked),
    };
    Ok(Delivery::Delivered(vector))
}
