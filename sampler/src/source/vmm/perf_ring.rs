//! Flat profiles that do not stop the guest.
//!
//! KVM tells the host's perf interrupt where the guest was, so the host can write addresses to a
//! ring with no exit from `KVM_RUN`. The vCPU's thread empties that ring at the machine's own
//! control kicks, five times a second. By then the task and its mappings are no longer those of the
//! sample, so only the kernel's code is identified.

use tprof_introspect::memory::VirtAddr;
use tprof_introspect::unwind::Frame;
use tprof_machine::ring_tells_mode;
use tprof_sys::{Backlog, monotonic_ns};

use super::arch::Host;
use super::clock::{Interval, ThreadClock};
use super::cpu::Context;
use super::event_state::EventState;
use super::{Position, Sampler};
use crate::capture::{Architecture, Code, FrameSink};
use crate::drain::Tally;
use crate::event::MAX_EVENTS;
use crate::event_source::VcpuState;

/// The rate is never lowered further than this, however busy the host.
const MAX_STRIDE: u64 = 1 << 20;

/// Copies one vCPU's samples from the host's perf rings, and splits its time without a timer.
pub(super) struct PerfRingReader<'a> {
    sampler: &'a Sampler,
    clock: ThreadClock,
    /// The time in which the rings were last filled.
    interval: Interval,
    /// The samples in that time.
    in_guest: u64,
    in_host: u64,
    rates: [Rate; MAX_EVENTS],
    /// For a host whose ring does not tell a sample's mode.
    modes: Option<ModeByAddress>,
}

/// Tells the mode of a 64-bit Linux. Its kernel runs at low addresses only while a CPU starts.
#[derive(Default)]
struct ModeByAddress {
    /// The earliest time at which the vCPU is known to have been past that.
    started_ns: Option<u64>,
}

impl ModeByAddress {
    fn has_started(&mut self, time_ns: u64) {
        self.started_ns = Some(self.started_ns.map_or(time_ns, |known| known.min(time_ns)));
    }

    fn is_user(&mut self, address: VirtAddr, time_ns: u64) -> bool {
        if is_high(address) {
            self.has_started(time_ns);
        }
        !is_high(address) && self.started_ns.is_some_and(|started| started <= time_ns)
    }
}

fn is_high(address: VirtAddr) -> bool {
    address.0.cast_signed() < 0
}

/// What the samples in one event's ring stand for.
#[derive(Clone, Copy)]
struct Rate {
    /// The periods from one to the next.
    stride: u64,
    /// For a clock, the time that has passed and that no sample stands for yet.
    unsampled_ns: i64,
}

impl Rate {
    /// The periods that a clock has counted in `on_core_ns`, as far as `samples` can stand for
    /// them.
    fn of_clock(&mut self, on_core_ns: u64, period_ns: u64, samples: u64) -> u64 {
        self.unsampled_ns += on_core_ns.cast_signed();
        let passed = self.unsampled_ns.max(0).cast_unsigned() / period_ns;
        // Up to a whole stride may have passed since the last sample.
        let least = samples * self.stride;
        let periods = if samples == 0 { 0 } else { passed.saturating_sub(self.stride).max(least) };
        self.unsampled_ns -= (periods * period_ns).cast_signed();
        periods
    }

    /// The periods that a counter would have counted in `on_core_ns`, had the host not stopped it.
    fn of_counter(&self, on_core_ns: u64, backlog: Backlog) -> u64 {
        let counting_ns = on_core_ns.saturating_sub(backlog.throttled_ns).max(on_core_ns / 16);
        let counted = backlog.samples * self.stride;
        counted.saturating_mul(on_core_ns).checked_div(counting_ns).unwrap_or(counted)
    }
}

impl<'a> PerfRingReader<'a> {
    /// Call it on the vCPU's thread.
    pub(super) fn new(sampler: &'a Sampler) -> Self {
        let rates = [Rate { stride: 1, unsampled_ns: 0 }; MAX_EVENTS];
        let modes = (!ring_tells_mode()).then(ModeByAddress::default);
        let (interval, in_guest, in_host) = Default::default();
        Self { sampler, clock: ThreadClock::new(), interval, in_guest, in_host, rates, modes }
    }

    /// Ends the interval that the rings' samples belong to, and returns for how long the thread had
    /// a core in it: zero while sampling is off.
    pub(super) fn interval(&mut self, on: bool) -> u64 {
        let interval = self.clock.interval();
        (self.interval, self.in_guest, self.in_host) =
            (if on { interval } else { Interval::default() }, 0, 0);
        self.interval.on_core_ns
    }

    /// Moves the samples of event `index` from the host's ring to ours. Where the host has
    /// throttled some, or lost a clock's, the others stand for them too. Either halves the rate.
    pub(super) fn read(&mut self, index: usize, event: &mut EventState<'_>, context: &mut Context) {
        let (source, tally, has_ring) = (event.source, event.tally, event.has_ring());
        let (Some(counter), true) = (&mut event.counter, has_ring) else { return };
        let (backlog, rate) = (counter.event.backlog(), &mut self.rates[index]);
        let period = source.counter_period.unwrap_or(1);
        let mut periods_left = match source.is_cpu_time() {
            true => rate.of_clock(self.interval.on_core_ns, period, backlog.samples),
            false => rate.of_counter(self.interval.on_core_ns, backlog),
        };
        let (stride, mut samples_left) = (rate.stride, backlog.samples);
        if backlog.throttled_ns > 0 || backlog.lost > 0 {
            rate.stride = (2 * stride).min(MAX_STRIDE);
            counter.event.overflow_in(period.saturating_mul(rate.stride));
        }
        tally.lost.add(backlog.lost);
        if let Some(modes) = &mut self.modes
            && (context.cpu.is_user() || is_high(context.cpu.ip()))
        {
            modes.has_started(monotonic_ns());
        }
        counter.event.drain(backlog, |mut sample| {
            if let (Some(modes), Some(address)) = (&mut self.modes, sample.guest_ip) {
                sample.is_user = modes.is_user(VirtAddr(address), sample.time_ns);
            }
            let periods = periods_left / samples_left.max(1);
            (periods_left, samples_left) = (periods_left - periods, samples_left.saturating_sub(1));
            let (state, seen) = match sample.guest_ip {
                Some(_) => (VcpuState::Running { user: sample.is_user }, &mut self.in_guest),
                None => (VcpuState::Vmm, &mut self.in_host),
            };
            *seen += 1;
            if !(*source.counter_fires.get_or_init(|| true) && source.wants(state)) {
                return;
            }
            context.ring.begin(self.sampler.collector.sample_time(sample.time_ns), index);
            context.ring.sample.periods = Some(periods);
            if let Some(address) = sample.guest_ip {
                self.identify(VirtAddr(address), sample.is_user, context);
            }
            tally.lost.add((!context.ring.send()).into());
            tally.throttled.add(stride - 1);
            if source.is_split_by_sampling() {
                tally.count.add(periods * period);
            }
        });
    }

    fn identify(&self, address: VirtAddr, is_user: bool, context: &mut Context<'_, '_>) {
        let (cpu, ring) = (&mut *context.cpu, &mut *context.ring);
        let guest = &self.sampler.collector.guest;
        let bias = guest.known_bias();
        let image = bias.filter(|&bias| guest.text.contains(&address.0.wrapping_sub(bias)));
        // Page-table isolation may be hiding the image, whose code is copied with the frame.
        let is_hidden = guest.os.is_linux() && Host::without_isolation(&cpu.paging()).is_some();
        if is_user || image.is_some() && !is_hidden {
            let leaf = Frame { address, is_return: false };
            ring.push(leaf, is_user, image.map(Code::Image), &cpu.memory());
            // The host's ring has no code width. A bare-metal kernel seldom changes it.
            if guest.os.is_bare()
                && is_user == cpu.is_user()
                && let Some(bits) = crate::capture::Vcpu::narrow_bits(cpu)
            {
                ring.set_narrow_bits(bits);
            }
            return;
        }
        let mut position = Position { is_user, ..Position::of(cpu) };
        position.registers.ip = address.0;
        context.capturer.capture_leaf(&position, cpu, ring);
        ring.sample.task = None;
    }

    /// Adds the last interval to `tally`. The samples tell how much of it was the guest's.
    pub(super) fn split_time(&self, tally: &Tally) {
        let Interval { on_core_ns, waiting_ns, asleep_ns, .. } = self.interval;
        let vmm_ns = on_core_ns / (self.in_host + self.in_guest).max(1) * self.in_host;
        tally.running_ns.add(on_core_ns - vmm_ns);
        tally.vmm_ns.add(vmm_ns);
        tally.waiting_ns.add(waiting_ns);
        tally.idle_ns.add(asleep_ns);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_low_address_is_user_code_once_linux_has_reached_its_own() {
        let (decompressor, kernel, program) = (0x100_0200, 0xffff_ffff_8100_0000, 0x40_1000);
        let mut modes = ModeByAddress::default();
        modes.has_started(50);
        // The last is from another event's ring.
        let samples = [(decompressor, 10), (kernel, 20), (program, 30), (decompressor, 15)];
        let found = samples.map(|(address, time_ns)| modes.is_user(VirtAddr(address), time_ns));
        assert_eq!(found, [false, false, true, false]);
    }

    #[test]
    fn a_clocks_samples_stand_for_its_time_however_many_the_host_kept() {
        let mut rate = Rate { stride: 1, unsampled_ns: 0 };
        let periods = [200, 50, 0, 199].map(|samples| rate.of_clock(200_000, 1000, samples));
        assert_eq!(periods, [200, 199, 0, 400]);
    }

    #[test]
    fn a_counters_samples_stand_for_the_time_that_it_was_throttled_too() {
        let mut backlog = Backlog::default();
        (backlog.samples, backlog.throttled_ns) = (100, 150);
        assert_eq!(Rate { stride: 2, unsampled_ns: 0 }.of_counter(200, backlog), 800);
    }
}
