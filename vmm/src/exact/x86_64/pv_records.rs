//! Keeps KVM from rewriting its paravirtual records while a vCPU is stepped.
//!
//! A guest reads such a record between two reads of its version, and starts again if that has
//! changed. KVM rewrites the steal time at every entry, and kvmclock too where the host's TSC is
//! unstable. Each step is an entry, so the guest would never get through.
//!
//! So the records are switched off in their MSRs, and stay as they are. The clock runs on, since
//! the guest adds the TSC to it. See Linux's `Documentation/virt/kvm/x86/msr.rst`.
//!
//! By that clock a stepped vCPU seems stuck, and Linux's reports of it would fill the profile. The
//! clock's record has a flag for a vCPU that the host has held up, which restarts the detectors.

use tprof_introspect::memory::{PhysAddr, PhysicalMemory};

use crate::Cpu;

const OLD_SYSTEM_TIME: u32 = 0x12;
const SYSTEM_TIME: u32 = 0x4b56_4d01;
const STEAL_TIME: u32 = 0x4b56_4d03;
const MSRS: [u32; 2] = [SYSTEM_TIME, STEAL_TIME];
const ENABLED: u64 = 1;
/// The offset of `preempted` in `struct kvm_steal_time`.
const PREEMPTED: u64 = 16;
/// The offset of `flags` in `struct pvclock_vcpu_time_info`, and `PVCLOCK_GUEST_STOPPED`.
const CLOCK_FLAGS: u64 = 29;
const GUEST_STOPPED: u8 = 1 << 1;
/// Fewer than this, even if all are stepped, take too little time to look like a stall.
const INSTRUCTIONS_BEFORE_STALL: u64 = 10_000;

/// Whether an access to the MSR in `rcx` is to one of the records.
pub(super) fn is_named_by(rcx: u64) -> bool {
    [OLD_SYSTEM_TIME, SYSTEM_TIME, STEAL_TIME].map(u64::from).contains(&(rcx & 0xffff_ffff))
}

#[derive(Default)]
pub(super) struct PvRecords {
    /// While the records are frozen: the guest's value of each of [`MSRS`] that it has switched on.
    frozen: Option<[Option<u64>; 2]>,
    /// Since the guest was last told that it had been held up.
    instructions: u64,
}

impl PvRecords {
    /// Until they are, another vCPU may leave a flush of this one's TLB to KVM's next entry.
    pub(super) fn are_frozen(&self) -> bool {
        self.frozen.is_some()
    }

    /// Notes that more instructions have run slowly.
    pub(super) fn add_delay(&mut self, instructions: u64) {
        self.instructions = self.instructions.saturating_add(instructions);
    }

    /// Call it after each step but an access to the MSRs, for KVM fills a new record in only as it
    /// next enters the guest.
    pub(super) fn freeze(&mut self, cpu: &Cpu) {
        if self.frozen.is_some() {
            return;
        }
        let values @ [_, steal_time] = MSRS.map(|msr| {
            let value = cpu.read_msr(msr).filter(|value| value & ENABLED != 0)?;
            cpu.write_msr(msr, value & !ENABLED).map(|()| value)
        });
        self.frozen = Some(values);
        // Other vCPUs leave the TLB flushes of a preempted one to KVM. That needs one more entry.
        let mut preempted = [0];
        if let Some(value) = steal_time {
            cpu.ram.read(PhysAddr(value & !ENABLED) + PREEMPTED, &mut preempted);
        }
        if preempted != [0] {
            self.thaw(cpu);
        }
    }

    /// Tells the guest that it has been held up. Call it as an interrupt gets in, so that the
    /// guest's work on the flag is counted in that handler.
    pub(super) fn report_delay(&mut self, cpu: &Cpu) {
        let Some([Some(clock), _]) = self.frozen else { return };
        let (physical, mut flags) = (PhysAddr(clock & !ENABLED) + CLOCK_FLAGS, [0]);
        if self.instructions >= INSTRUCTIONS_BEFORE_STALL
            && cpu.ram.read(physical, &mut flags).is_some()
        {
            cpu.ram.write(physical, &[flags[0] | GUEST_STOPPED]);
            self.instructions = 0;
        }
    }

    pub(super) fn thaw(&mut self, cpu: &Cpu) {
        for (msr, value) in MSRS.into_iter().zip(self.frozen.take().unwrap_or_default()) {
            if let Some(value) = value {
                cpu.write_msr(msr, value);
            }
        }
    }
}
