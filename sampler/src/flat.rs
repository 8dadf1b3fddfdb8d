//! Flat profiles that do not stop the guest.
//!
//! KVM tells the host's perf interrupt where the guest was, so the host can write addresses to a
//! ring with no exit from `KVM_RUN`. The vCPU's thread empties that ring at the machine's own
//! control kicks, five times a second. By then the task and its mappings are no longer those of the
//! sample, so only the kernel's code is identified.

use std::fs::File;
use std::os::unix::fs::FileExt;

use tprof_introspect::memory::VirtAddr;
use tprof_introspect::unwind::Frame;
use tprof_machine::{Cpu, monotonic_ns, thread_time_ns};

use crate::capture::{Capturer, Position};
use crate::lane::{Lane, State};
use crate::ring::{Code, Writer};
use crate::tally::Tally;
use crate::{Sampler, arch};

/// Passes one vCPU's host samples on, and splits its time without a timer.
pub(crate) struct Harvester<'a> {
    sampler: &'a Sampler,
    /// The scheduler's account of this thread: Linux, `Documentation/scheduler/sched-stats.rst`.
    schedstat: Option<File>,
    settled: Clocks,
    /// The samples since then.
    in_guest: u64,
    in_host: u64,
}

#[derive(Clone, Copy, Default)]
struct Clocks {
    wall_ns: u64,
    on_core_ns: u64,
    waiting_ns: u64,
}

impl<'a> Harvester<'a> {
    /// Call it on the vCPU's thread.
    pub(crate) fn new(sampler: &'a Sampler) -> Self {
        let schedstat = File::open("/proc/thread-self/schedstat").ok();
        Self { sampler, schedstat, settled: Clocks::default(), in_guest: 0, in_host: 0 }
    }

    /// Moves the samples of event `index` from the host's ring to ours.
    pub(crate) fn harvest(
        &mut self,
        (index, lane): (usize, &mut Lane<'_>),
        cpu: &mut Cpu,
        capturer: &mut Capturer<'_>,
        ring: &mut Writer,
    ) {
        let (source, tally) = (lane.source, lane.tally);
        let Some(counter) = &mut lane.counter else { return };
        let omitted = counter.event.drain(|sample| {
            let (state, seen) = match sample.guest_ip {
                Some(_) => (State::Running { user: sample.is_user }, &mut self.in_guest),
                None => (State::Vmm, &mut self.in_host),
            };
            *seen += 1;
            if !(*source.counter_fires.get_or_init(|| true) && source.wants(state)) {
                return;
            }
            ring.begin(sample.time_ns.saturating_sub(self.sampler.epoch_ns), index);
            if let Some(address) = sample.guest_ip {
                self.identify(address, sample.is_user, cpu, capturer, ring);
            }
            tally.lost.add((!ring.send()).into());
            if source.is_split_by_sampling() {
                tally.count.add(source.counter_period.unwrap_or_default());
            }
        });
        tally.lost.add(omitted.lost);
        tally.throttled.add(omitted.throttles);
    }

    fn identify(
        &self,
        address: VirtAddr,
        is_user: bool,
        cpu: &mut Cpu,
        capturer: &mut Capturer<'_>,
        ring: &mut Writer,
    ) {
        let guest = &self.sampler.guest;
        let bias = guest.known_bias();
        let image = bias.filter(|&bias| guest.text.contains(&address.0.wrapping_sub(bias)));
        // Page-table isolation may be hiding the image, whose code is copied with the frame.
        let is_hidden = guest.linux.is_some() && arch::paging_without_isolation(cpu).is_some();
        if is_user || image.is_some() && !is_hidden {
            let leaf = Frame { address, is_return: false };
            return ring.frame(leaf, is_user, image.map(Code::Image), &cpu.memory());
        }
        let mut position = Position { is_user, ..Position::of(cpu) };
        position.registers.ip = address.0;
        capturer.capture_leaf(&position, cpu, ring);
        ring.draft.task = None;
    }

    /// Forgets the time up to now.
    pub(crate) fn restart(&mut self) {
        let waiting_ns = self.waiting_ns().unwrap_or(self.settled.waiting_ns);
        self.settled = Clocks { wall_ns: monotonic_ns(), on_core_ns: thread_time_ns(), waiting_ns };
        (self.in_guest, self.in_host) = (0, 0);
    }

    /// Adds the time since the last call to `tally`, and says for how long the thread had a core.
    /// The samples tell how much of that was the guest's.
    pub(crate) fn settle(&mut self, tally: Option<&Tally>) -> u64 {
        let (then, in_host, samples) = (self.settled, self.in_host, self.in_host + self.in_guest);
        self.restart();
        let on_core = self.settled.on_core_ns - then.on_core_ns;
        let off_core = (self.settled.wall_ns - then.wall_ns).saturating_sub(on_core);
        let waiting = self.settled.waiting_ns.saturating_sub(then.waiting_ns).min(off_core);
        let vmm = on_core / samples.max(1) * in_host;
        if let Some(tally) = tally {
            tally.running_ns.add(on_core - vmm);
            tally.vmm_ns.add(vmm);
            tally.waiting_ns.add(waiting);
            tally.idle_ns.add(off_core - waiting);
        }
        on_core
    }

    fn waiting_ns(&self) -> Option<u64> {
        let mut line = [0; 64];
        let length = self.schedstat.as_ref()?.read_at(&mut line, 0).ok()?;
        str::from_utf8(&line[..length]).ok()?.split(' ').nth(1)?.parse().ok()
    }
}
