//! Takes out of a profile the time in which the emulated host itself had no core.
//!
//! The kernel of that host knows nothing of such time, and charges it to whichever thread it was
//! running. The supervisor knows how long QEMU's CPUs have really run, and reports that several
//! times a second. Whatever we have used beyond it by our own clock was stolen. Each batch loses
//! that part of its time, beginning with the heaviest samples, since a pause makes a sample late.

use tprof_profile::{Sample, Totals};
use tprof_sys::{process_time_ns, thread_time_ns};

use crate::quartile::{Quartile, advance};

/// The two clocks are read some milliseconds apart. This much of a surplus is kept against that.
const MAX_CREDIT_NS: f64 = 10e6;
/// What draining is assumed to take from one report to the next, until it has been timed.
const DRAINING_GUESS_NS: u64 = 2_000_000;
/// After one long pause, the next sample must not be put off for as long.
const MAX_SLOWDOWN: u64 = 8;

/// CPU time since the start.
#[derive(Clone, Copy)]
pub(crate) struct CpuTimes {
    /// Of the emulated CPUs, as the real machine has measured it.
    real_ns: u64,
    /// Of this process, by the emulated host's clock.
    apparent_ns: u64,
    /// The part of that in which reports were taken and rings drained.
    draining_ns: u64,
}

impl CpuTimes {
    /// Call it on the thread that takes the reports.
    pub(crate) fn new(real_ns: u64) -> Self {
        Self { real_ns, apparent_ns: process_time_ns(), draining_ns: thread_time_ns() }
    }
}

/// Corrects the batches of one profile.
#[derive(Default)]
pub(crate) struct StealTime {
    /// The real and the apparent time at the last report, both without the time of samples.
    last: Option<[f64; 2]>,
    credit_ns: f64,
    draining_ns: u64,
    /// What draining usually takes from one report to the next, and all that it has taken beyond.
    usual_draining: Quartile,
    slow_draining_ns: u64,
    /// The part of the time that was real, between the last two reports.
    real_part: f64,
    /// The totals of the last batch, before and after correction.
    totals: [Totals; 2],
    /// For each event, the fraction of a period that is owed to the guest's and the VMM's samples.
    remainders: Vec<[f64; 2]>,
}

#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "it saturates")]
fn whole(number: f64) -> u64 {
    number.round() as u64
}

impl StealTime {
    pub(crate) fn new() -> Self {
        Self { usual_draining: Quartile(DRAINING_GUESS_NS), real_part: 1.0, ..Self::default() }
    }

    /// Takes a report, on the drain thread. Of `sampling_ns`, `slow_ns` was more than usual.
    pub(crate) fn learn(&mut self, mut times: CpuTimes, sampling_ns: u64, slow_ns: u64) {
        times.draining_ns += thread_time_ns();
        self.compare(times, sampling_ns, slow_ns);
    }

    /// Sampling and draining come in bursts too short for their share of the pauses. So their usual
    /// cost is taken for real, and only what is beyond it for a pause.
    fn compare(&mut self, times: CpuTimes, sampling_ns: u64, slow_ns: u64) {
        let drained_ns = advance(&mut self.draining_ns, times.draining_ns);
        self.slow_draining_ns += drained_ns.saturating_sub(2 * self.usual_draining.0);
        self.usual_draining.add(drained_ns);
        let ours = (sampling_ns + times.draining_ns) as f64;
        let paused = (slow_ns + self.slow_draining_ns) as f64;
        let now = [times.real_ns as f64 - (ours - paused), times.apparent_ns as f64 - ours];
        let Some(then) = self.last.replace(now) else { return };
        let (real, apparent) = (now[0] - then[0] + self.credit_ns, now[1] - then[1]);
        self.real_part = if apparent > 0.0 { (real / apparent).clamp(0.0, 1.0) } else { 1.0 };
        self.credit_ns = (real - apparent * self.real_part).min(MAX_CREDIT_NS);
    }

    /// The recent ratio of the emulated host's apparent time to its real time.
    pub(crate) fn slowdown(&self) -> u64 {
        whole(1.0 / self.real_part).min(MAX_SLOWDOWN)
    }

    /// Lowers the weights of the samples of `event`, which counts CPU time. Drops those at zero.
    pub(crate) fn weigh(
        &mut self,
        event: usize,
        samples: &mut Vec<Sample>,
        is_vmm: impl Fn(&Sample) -> bool,
    ) {
        if self.real_part == 1.0 {
            return;
        }
        self.remainders.resize(self.remainders.len().max(event + 1), [0.0; 2]);
        for (class, remainder) in [false, true].into_iter().zip(&mut self.remainders[event]) {
            let is_member = |it: &Sample| it.event as usize == event && is_vmm(it) == class;
            let weights = samples.iter().filter(|it| is_member(it)).map(Sample::span);
            let most = ceiling(weights.collect(), self.real_part);
            for sample in samples.iter_mut().filter(|it| is_member(it)) {
                let exact = (sample.span() as f64).min(most) + *remainder;
                *remainder = exact - whole(exact) as f64;
                sample.periods = Some(whole(exact)).filter(|&periods| periods != 1);
            }
        }
        samples.retain(|sample| sample.span() != 0);
    }

    /// The running `totals` without the stolen time, which counts as waiting for a core.
    pub(crate) fn correct(
        &mut self,
        totals: Totals,
        is_cpu_time: impl Fn(usize) -> bool,
    ) -> Totals {
        if self.last.is_none() {
            self.totals = [totals.clone(), totals.clone()];
            return totals;
        }
        let [last_raw, last_corrected] = &self.totals;
        let scale = |now: u64, raw: u64, corrected: u64| match now.checked_sub(raw) {
            Some(added) => corrected + whole(added as f64 * self.real_part),
            // The timer has replaced a counter.
            None => now,
        };
        let mut new = totals.clone();
        new.running_ns = scale(totals.running_ns, last_raw.running_ns, last_corrected.running_ns);
        new.vmm_ns = scale(totals.vmm_ns, last_raw.vmm_ns, last_corrected.vmm_ns);
        new.waiting_ns += (totals.running_ns - new.running_ns) + (totals.vmm_ns - new.vmm_ns);
        let events =
            new.events.iter_mut().zip(&last_raw.events).zip(&last_corrected.events).enumerate();
        for (_, ((event, raw), corrected)) in events.filter(|it| is_cpu_time(it.0)) {
            event.throttled = scale(event.throttled, raw.throttled, corrected.throttled);
            for ((count, &raw), &corrected) in
                event.per_cpu.iter_mut().zip(&raw.per_cpu).zip(&corrected.per_cpu)
            {
                *count = scale(*count, raw, corrected);
            }
            event.count = event.per_cpu.iter().sum();
        }
        self.totals = [totals, new.clone()];
        new
    }
}

/// The level to which `weights` must be cut for `part` of their sum to be left.
fn ceiling(mut weights: Vec<u64>, part: f64) -> f64 {
    weights.sort_unstable();
    let mut left = weights.iter().sum::<u64>() as f64 * part;
    for (index, &weight) in weights.iter().enumerate() {
        let level = left / (weights.len() - index) as f64;
        if level <= weight as f64 {
            return level;
        }
        left -= weight as f64;
    }
    f64::INFINITY
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: u64 = 1_000_000;

    /// After 100 ms that the emulated host took for the guest's, of which `real_ms` were.
    fn after(real_ms: u64) -> StealTime {
        let mut steal = StealTime::new();
        steal.compare(CpuTimes { real_ns: 0, apparent_ns: 0, draining_ns: 0 }, 0, 0);
        let (real_ns, apparent_ns) = ((real_ms + 2) * MS, 102 * MS);
        steal.compare(CpuTimes { real_ns, apparent_ns, draining_ns: 2 * MS }, 0, 0);
        steal
    }

    fn weighed(mut steal: StealTime, periods: &[u64]) -> Vec<u64> {
        let sample = |&periods: &u64| {
            let mut sample = Sample::new(0, 0, 0, 0, None);
            sample.periods = Some(periods);
            sample
        };
        let mut samples = periods.iter().map(sample).collect();
        steal.weigh(0, &mut samples, |_| false);
        samples.iter().map(Sample::span).collect()
    }

    #[test]
    fn stolen_time_comes_off_the_late_samples_first() {
        assert_eq!(weighed(after(40), &[1, 7, 1, 1]), [1, 1, 1, 1]);
        assert_eq!(weighed(after(70), &[1, 7, 1, 1]), [1, 4, 1, 1]);
        assert_eq!(weighed(after(110), &[1, 7, 1, 1]), [1, 7, 1, 1]);
    }

    #[test]
    fn pauses_shorter_than_a_period_thin_the_samples() {
        assert_eq!(weighed(after(25), &[1; 100]), [1; 25]);
    }

    #[test]
    fn stolen_time_counts_as_waiting() {
        let mut totals = Totals::default();
        (totals.running_ns, totals.vmm_ns) = (80 * MS, 20 * MS);
        let Totals { running_ns, vmm_ns, waiting_ns, .. } = after(25).correct(totals, |_| true);
        assert_eq!([running_ns, vmm_ns, waiting_ns], [20 * MS, 5 * MS, 75 * MS]);
    }
}
