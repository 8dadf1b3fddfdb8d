//! Tests what the host's perf ring reports of a guest whose behaviour is known.
//!
//! Hosts differ in that, and distributions backport the fixes, so the kernel version is no guide.
//! Each architecture has a guest that spins and exits by turns, and checks the samples in its own
//! way.

use std::io;

use kvm_ioctls::VcpuFd;
use tprof_sys::{Counter, HostSample, PerfEvent};

use crate::error::Doing;
use crate::sys::ioctl::run_until_exit;
use crate::{Error, arch};

/// Long enough for a guest on an emulated host to make progress between two samples.
const PERIOD_NS: u64 = 500_000;
/// The iterations of a guest's loop from one exit to the next.
pub(crate) const ITERATIONS: u32 = 1 << 17;
/// On the fastest host these last for 50 periods.
const MAX_EXITS: u32 = 1024;

/// [`PerfEvent::open_ring`], with the samples of KVM's own code attributed to the host.
pub fn open_guest_ring(
    counter: Counter,
    user: bool,
    kernel: bool,
    period: u64,
) -> io::Result<PerfEvent> {
    let mut event = PerfEvent::open_ring(counter, user, kernel, period)?;
    if counter.is_software() {
        event.set_guest_interrupt_pc(arch::guest_interrupt_pc()?);
    }
    Ok(event)
}

/// Runs `vcpu` until the host's clock has given `count` samples that are `wanted`.
pub(crate) fn sample_guest(
    vcpu: &mut VcpuFd,
    count: usize,
    wanted: impl Fn(&HostSample) -> bool,
) -> Result<Vec<HostSample>, Error> {
    let event = PerfEvent::open_ring(Counter::CPU_CLOCK, true, true, PERIOD_NS);
    collect(event.doing("open a perf ring")?, vcpu, count, wanted)
}

/// The same, from the ring of `event`.
pub(crate) fn collect(
    mut event: PerfEvent,
    vcpu: &mut VcpuFd,
    count: usize,
    wanted: impl Fn(&HostSample) -> bool,
) -> Result<Vec<HostSample>, Error> {
    let mut samples = Vec::new();
    event.switch(true);
    for _ in 0..MAX_EXITS {
        run_until_exit(vcpu, |_| ()).doing("run a guest for perf to sample")?;
        event.drain(event.backlog(), |sample| samples.push(sample));
        samples.retain(&wanted);
        if samples.len() >= count {
            return Ok(samples);
        }
    }
    Err(io::Error::other("too few samples came")).doing("sample a guest with perf")
}
