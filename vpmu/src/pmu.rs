//! One CPU's PMU, of either architecture.

use fastrand::Rng;

use crate::arm::{self, ArmPmu, Undefined};
use crate::controls::Controls;
use crate::journal::Trace;
use crate::x86::X86Pmu;
use crate::{Entry, Event, Journal, Refusal, Running, Spec};

/// One CPU's PMU. No method allocates, and no argument makes one panic.
///
/// Counts come from [`retire`](Self::retire) or from [`advance`](Self::advance). Call the latter
/// before each register access, so that what has happened so far is counted under the settings that
/// it happened under. Either, and a write, may raise the interrupt.
///
/// A model has none of the other architecture's registers, and never raises its kind of interrupt.
#[derive(Clone, Debug)]
pub struct Pmu {
    core: Core,
    gives_findings: bool,
}

#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "a vCPU has one, which is never moved")]
enum Core {
    X86(X86Pmu),
    Arm(ArmPmu),
}

/// Evaluates one expression for whichever architecture's PMU this is.
macro_rules! either {
    ($core:expr, $it:ident => $body:expr) => {
        match $core {
            Core::X86($it) => $body,
            Core::Arm($it) => $body,
        }
    };
}

impl Pmu {
    /// The PMU as it is after reset.
    pub fn new(spec: &Spec) -> Self {
        Self::for_cpu(spec, 0)
    }

    /// The PMU of one CPU among several, each of which has its own random numbers for the quirks.
    pub fn for_cpu(spec: &Spec, index: u8) -> Self {
        let rng = Rng::with_seed(spec.seed ^ u64::from(index).reverse_bits());
        let core = match Controls::new(spec) {
            Some(controls) => Core::X86(X86Pmu::new(spec, controls, rng)),
            None => Core::Arm(ArmPmu::new(spec, rng)),
        };
        Self { core, gives_findings: false }
    }

    /// Says which events the owner can count. On Arm, PMCEID then lists only those. On x86, tells
    /// the checker what [`Spec::edit_cpuid`] was told.
    pub fn limit_events(&mut self, countable: impl Fn(Event) -> bool) {
        either!(&mut self.core, it => it.limit_events(countable));
    }

    /// Chooses what [`take_entry`](Self::take_entry) gives.
    pub fn keep_journal(&mut self, journal: Journal) {
        self.trace().is_on = journal.trace;
        self.gives_findings = journal.check;
    }

    /// The next entry of the journal: activities in order, then findings. Only the latest
    /// activities are kept, so take them after every call. A finding is never dropped.
    pub fn take_entry(&mut self) -> Option<Entry> {
        match self.trace().pop() {
            Some(activity) => Some(Entry::Activity(activity)),
            None if self.gives_findings => {
                either!(&mut self.core, it => it.checker.findings.take()).map(Entry::Finding)
            }
            None => None,
        }
    }

    /// The counters that count now: the general ones in order, then the fixed ones or the cycle
    /// counter. Arm's software increments and chained overflows need no clock, and are left out.
    pub fn running(&self) -> impl Iterator<Item = Running> {
        either!(&self.core, it => it.running).iter().filter_map(|slot| match &self.core {
            Core::X86(x86) => x86.running_in(slot),
            Core::Arm(arm) => Some(arm.running_in(slot)),
        })
    }

    /// Whether [`retire`](Self::retire) has anything to do: a counter runs, or an interrupt skids.
    #[inline]
    pub fn is_counting(&self) -> bool {
        either!(&self.core, it => !it.running.is_empty() || it.line.is_skidding())
    }

    /// Adds to each running counter the `amount` of its event that has happened.
    ///
    /// The amounts cover one stretch of time, so all of them count, even if an overflow among them
    /// freezes the PMU.
    pub fn advance(&mut self, amount: impl FnMut(&Running) -> u64) {
        either!(&mut self.core, it => it.advance(amount));
    }

    /// One instruction has retired, in `user` mode or in the kernel's. Adds 1 to each running
    /// counter of that mode whose event it `is`.
    pub fn retire(&mut self, user: bool, is: impl Fn(Event) -> bool) {
        either!(&mut self.core, it => it.retire(user, is));
    }

    /// The run is over: what the driver has left undone becomes a finding.
    pub fn finish(&mut self) {
        either!(&mut self.core, it => it.checker.finish());
    }

    fn trace(&mut self) -> &mut Trace {
        either!(&mut self.core, it => &mut it.trace)
    }
}

/// # x86
impl Pmu {
    /// RDMSR.
    pub fn read_msr(&mut self, msr: u32) -> Result<u64, Refusal> {
        self.x86().ok_or(Refusal::NotMine)?.read_msr(msr)
    }

    /// WRMSR.
    pub fn write_msr(&mut self, msr: u32, value: u64) -> Result<(), Refusal> {
        self.x86().ok_or(Refusal::NotMine)?.write_msr(msr, value)
    }

    /// RDPMC; `None` is #GP. The caller checks the privilege level and CR4.PCE.
    pub fn rdpmc(&mut self, ecx: u32) -> Option<u64> {
        self.x86()?.rdpmc(ecx)
    }

    /// What [`rdpmc`](Self::rdpmc) would give, with nothing put in the journal.
    pub fn read_counter(&self, ecx: u32) -> Option<u64> {
        let Core::X86(x86) = &self.core else { return None };
        x86.read_counter(ecx)
    }

    /// How many instructions, at least 1, may retire before one that could overflow a counter or
    /// raise the interrupt has.
    pub fn headroom(&self) -> u64 {
        let Core::X86(x86) = &self.core else { return 1 };
        x86.headroom()
    }

    /// Like [`retire`](Self::retire), for from 1 to [`headroom`](Self::headroom) instructions, of
    /// which `amount` are each event.
    pub fn retire_many(&mut self, user: bool, amount: impl Fn(Event) -> u64) {
        if let Some(x86) = self.x86() {
            x86.retire_many(user, amount);
        }
    }

    /// Whether the interrupt has been raised since the last call.
    #[inline]
    pub fn take_interrupt(&mut self) -> bool {
        self.x86().is_some_and(X86Pmu::take_interrupt)
    }

    /// What became of the interrupt just taken: it is lost if LVTPC is masked or the APIC off.
    pub fn note_delivery(&mut self, delivered: bool) {
        if let Some(x86) = self.x86() {
            x86.note_delivery(delivered);
        }
    }

    /// Whether delivering the interrupt sets the mask bit in the local APIC's LVTPC.
    pub fn masks_on_delivery(&self) -> bool {
        matches!(&self.core, Core::X86(x86) if x86.masks_on_delivery())
    }

    #[inline]
    fn x86(&mut self) -> Option<&mut X86Pmu> {
        let Core::X86(x86) = &mut self.core else { return None };
        Some(x86)
    }
}

/// # Arm
impl Pmu {
    /// MRS or MRC. PMUSERENR applies `at_el0`.
    pub fn read_register(
        &mut self,
        register: arm::Register,
        at_el0: bool,
    ) -> Result<u64, Undefined> {
        let Core::Arm(arm) = &mut self.core else { return Err(Undefined) };
        arm.read(register, at_el0)
    }

    /// MSR or MCR. PMUSERENR applies `at_el0`.
    pub fn write_register(
        &mut self,
        register: arm::Register,
        value: u64,
        at_el0: bool,
    ) -> Result<(), Undefined> {
        let Core::Arm(arm) = &mut self.core else { return Err(Undefined) };
        arm.write(register, value, at_el0)
    }

    /// Whether the overflow interrupt is asserted. A write or a count may change that.
    #[inline]
    pub fn interrupt_level(&self) -> bool {
        matches!(&self.core, Core::Arm(arm) if arm.level)
    }
}
