//! The MSR accesses that KVM passes out to us.

use std::ops::Range;

use kvm_bindings::{KVM_CAP_X86_USER_SPACE_MSR, KVM_MSR_EXIT_REASON_FILTER};
use kvm_ioctls::{MsrFilterDefaultAction, MsrFilterRange, MsrFilterRangeFlags as Access};
use tprof_vpmu::Choice;

use crate::error::Doing;
use crate::sys::ioctl::Vm;
use crate::{Config, Error};

/// Linux reads it as soon as it runs at its final address, before it calls any C function there
/// (arch/x86/kernel/head_64.S), and seldom afterwards.
pub(super) const EFER: u32 = 0xc000_0080;

pub(super) fn install(vm: &Vm, config: &Config) -> Result<(), Error> {
    let mut msrs: Vec<(Range<u32>, Access)> = Vec::new();
    if let Choice::Model(spec) = &config.pmu {
        let ranges = [spec.msrs(), spec.foreign_msrs()].concat();
        msrs.extend(ranges.into_iter().map(|range| (range, Access::READ | Access::WRITE)));
    }
    if config.exits_on_efer_read {
        msrs.push((EFER..EFER + 1, Access::READ));
    }
    if msrs.is_empty() {
        return Ok(());
    }
    if !vm.has(KVM_CAP_X86_USER_SPACE_MSR) {
        return Err(Error::Lacks("KVM_CAP_X86_USER_SPACE_MSR"));
    }
    vm.enable_if_present(KVM_CAP_X86_USER_SPACE_MSR, KVM_MSR_EXIT_REASON_FILTER.into())
        .doing("ask for MSR exits")?;
    // KVM reads a bitmap in whole words. A clear bit sends that MSR to us.
    let bitmaps: Vec<_> = msrs.iter().map(|it| vec![0; it.0.len().div_ceil(64) * 8]).collect();
    let ranges = msrs.iter().zip(&bitmaps).map(|((range, flags), bitmap)| MsrFilterRange {
        flags: *flags,
        base: range.start,
        msr_count: range.end - range.start,
        bitmap,
    });
    vm.set_msr_filter(MsrFilterDefaultAction::ALLOW, &ranges.collect::<Vec<_>>()).doing("trap MSRs")
}
