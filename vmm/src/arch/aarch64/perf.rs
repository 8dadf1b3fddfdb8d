//! Calibrates the host's perf samples of an Arm guest.
//!
//! KVM tells perf that every interrupt during `KVM_RUN` came from the guest, also while KVM's own
//! code runs. A hardware counter stands still then, but a clock does not. An interrupt that has
//! really ended the guest's run stays pending until KVM unmasks interrupts for just that purpose
//! (`kvm_arch_vcpu_ioctl_run` in arch/arm64/kvm/arm.c). So the host's own PC tells the two apart.

use std::io;
use std::sync::LazyLock;

use kvm_bindings::kvm_vcpu_init;
use kvm_ioctls::VcpuFd;
use tprof_introspect::memory::PhysAddr;
use tprof_sys::HostSample;
use zerocopy::IntoBytes;

use super::layout::RAM;
use super::register::Register;
use super::vm::create_vm;
use crate::arch::open_kvm;
use crate::calibration::{ITERATIONS, sample_guest};
use crate::error::Doing;
use crate::sys::ioctl::Vm;
use crate::{Error, Ram};

const LARGEST_PAGE: u64 = 64 << 10;
const SAMPLES: usize = 16;

const SPIN: [u32; 5] = [
    0xd2a0_0009 | (ITERATIONS >> 16) << 5, // 1: mov x9, #TURNS
    0xf100_0529,                           // 2: subs x9, x9, #1
    0x54ff_ffe1,                           //    b.ne 2b
    0xb900_013f,                           //    str wzr, [x9]
    0x17ff_fffc,                           //    b 1b
];

/// Whether [`HostSample::is_user`] is reliable. KVM reads it from the vCPU's PSTATE.
pub fn ring_tells_mode() -> bool {
    true
}

/// The host's address at which it takes the interrupts that come while a guest runs.
pub(crate) fn guest_interrupt_pc() -> io::Result<Option<u64>> {
    static PC: LazyLock<Result<Option<u64>, Error>> = LazyLock::new(|| {
        let (_vm, mut vcpu) = guest(&SPIN)?;
        let inner_loop = RAM + 4..RAM + 12;
        let spins = |it: &HostSample| it.guest_ip.is_some_and(|ip| inner_loop.contains(&ip));
        let samples = sample_guest(&mut vcpu, SAMPLES, spins)?;
        let times_seen = |pc: &_| samples.iter().filter(|it| it.host_pc == Some(*pc)).count();
        Ok(samples.iter().filter_map(|it| it.host_pc).max_by_key(times_seen))
    });
    PC.as_ref().copied().map_err(|error| io::Error::other(error.to_string()))
}

fn guest(code: &[u32]) -> Result<(Vm, VcpuFd), Error> {
    let vm = create_vm(&open_kvm()?, Ram::new(LARGEST_PAGE)?)?;
    vm.ram().write(PhysAddr(RAM), code.as_bytes()).expect("the code fits a page");
    let (vcpu, mut init) = (vm.create_vcpu(0).doing("create a vCPU")?, kvm_vcpu_init::default());
    vm.get_preferred_target(&mut init).doing("ask for the host's kind of CPU")?;
    vcpu.vcpu_init(&init).doing("reset a vCPU")?;
    Register::PC.set(&vcpu, RAM).doing("set a vCPU's registers")?;
    Ok((vm, vcpu))
}

#[cfg(test)]
mod tests {
    use tprof_sys::Counter;

    use super::*;
    use crate::calibration::{collect, open_guest_ring};

    /// Five instructions of the guest's for each call that KVM answers by itself.
    const HYPERCALLS: [u32; 7] = [
        0xd280_2009, // 1: mov x9, #256
        0xd2b0_0000, // 2: mov x0, #SMCCC_VERSION
        0xd400_0002, //    hvc #0
        0xf100_0529, //    subs x9, x9, #1
        0x54ff_ffa1, //    b.ne 2b
        0xb900_013f, //    str wzr, [x9]
        0x17ff_fffa, //    b 1b
    ];

    /// An emulated host takes the same time for each turn of a loop, so any one period may keep
    /// meeting the same part of it.
    fn percent_in_guest(code: &[u32]) -> usize {
        let (_vm, mut vcpu) = guest(code).unwrap();
        let sample = |period| {
            let event = open_guest_ring(Counter::CPU_CLOCK, true, true, period).unwrap();
            collect(event, &mut vcpu, 10, |_| true).unwrap()
        };
        let samples: Vec<_> = (450_000..550_000).step_by(997).flat_map(sample).collect();
        100 * samples.iter().filter(|it| it.guest_ip.is_some()).count() / samples.len()
    }

    /// The way into the guest has interrupts masked, so that part of a call stays the guest's.
    #[test]
    #[ignore = "needs KVM"]
    fn a_clock_gives_kvms_time_to_the_host() {
        let shares = [percent_in_guest(&SPIN), percent_in_guest(&HYPERCALLS)];
        assert!(shares[0] > 80 && shares[1] < 65, "{shares:?}");
    }
}
