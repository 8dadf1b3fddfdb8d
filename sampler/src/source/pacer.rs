//! Decides when the next sample is due, on a vCPU's clock or a counter, and what it stands for.
//!
//! The clock is cut into spans of whole periods, and each span has one sample, at a point drawn
//! evenly from it. So the sample stands for exactly its span, and work that repeats at the period
//! can neither hide from sampling nor fall into step with it. A span is one period long unless
//! samples cannot keep up. Nothing that the guest does moves the points: a sample that comes late
//! stands for every span whose point has passed.

/// A vCPU gets this many times as long as its samples take. perf's default limit is the same.
pub(crate) const GUEST_SHARE: u64 = 3;

pub(crate) struct Pacer {
    period: u64,
    /// The periods in the present span.
    stride: u64,
    /// Those of them that are throttled.
    throttled: u64,
    /// Where that span ends.
    end: u64,
    due: u64,
    random: fastrand::Rng,
}

/// What one sample stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Weight {
    pub(crate) periods: u64,
    /// Those of them that were not meant to have a sample of their own.
    pub(crate) throttled: u64,
}

/// What makes a span longer than a period.
#[derive(Clone, Copy)]
pub(crate) struct Spacing {
    /// The least that the guest needs between two samples.
    pub(crate) min_gap: u64,
    /// How many periods pass for each that the guest really gets: see `drain::steal`.
    pub(crate) slowdown: u64,
}

impl Spacing {
    pub(crate) fn of(min_gap: u64) -> Self {
        Self { min_gap, slowdown: 1 }
    }
}

impl Pacer {
    pub(crate) fn new(period: u64, random: fastrand::Rng) -> Self {
        Self { period, stride: 1, throttled: 0, end: 0, due: 0, random }
    }

    pub(crate) fn period(&self) -> u64 {
        self.period
    }

    pub(crate) fn span(&self) -> u64 {
        self.stride.saturating_mul(self.period)
    }

    pub(crate) fn due(&self) -> u64 {
        self.due
    }

    /// Begins at `now`.
    pub(crate) fn restart(&mut self, now: u64, spacing: Spacing) {
        self.end = now;
        self.space(spacing);
        self.begin_span();
    }

    /// Accounts for the sample that was due and is taken at `now`, and plans the next.
    pub(crate) fn advance(&mut self, now: u64, spacing: Spacing) -> Weight {
        let (periods, throttled) = (self.stride, self.throttled);
        self.space(spacing);
        let mut passed = now.saturating_sub(self.end) / self.span();
        self.end += passed * self.span();
        self.begin_span();
        if self.due <= now {
            passed += 1;
            self.begin_span();
        }
        Weight {
            periods: periods + passed * self.stride,
            throttled: throttled + passed * self.throttled,
        }
    }

    fn space(&mut self, Spacing { min_gap, slowdown }: Spacing) {
        self.stride = min_gap.div_ceil(self.period).max(1) * slowdown;
        self.throttled = self.stride - slowdown;
    }

    fn begin_span(&mut self) {
        self.due = self.end.saturating_add(self.random.u64(1..=self.span()));
        self.end = self.end.saturating_add(self.span());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Samples 100,000 periods of 1,000. `taken_at` says when a sample that is due gets taken.
    fn run(least_span: impl Fn(u64) -> u64, taken_at: impl Fn(u64) -> u64) -> Vec<(u64, Weight)> {
        let mut pacer = Pacer::new(1000, fastrand::Rng::with_seed(1));
        pacer.restart(0, Spacing::of(least_span(0)));
        let next = || {
            let due = Some(pacer.due()).filter(|&due| due <= 100_000_000)?;
            Some((due, pacer.advance(taken_at(due), Spacing::of(least_span(due)))))
        };
        std::iter::from_fn(next).collect()
    }

    /// The periods of the samples whose time `is_in` some work, of 100,000 in all.
    fn periods(samples: &[(u64, Weight)], is_in: impl Fn(u64) -> bool) -> u64 {
        samples.iter().filter(|it| is_in(it.0)).map(|it| it.1.periods).sum()
    }

    #[test]
    fn work_that_repeats_at_the_period_gets_its_true_share() {
        let samples = run(|_| 0, |due| due);
        assert_eq!(samples.len(), 100_000);
        assert!(periods(&samples, |time| time % 1000 < 300).abs_diff(30_000) < 500);
    }

    #[test]
    fn work_that_is_costly_to_sample_gets_fewer_samples_and_the_same_share() {
        let is_costly = |time| time >= 50_000_000;
        let samples = run(|time| if is_costly(time) { 9500 } else { 0 }, |due| due);
        assert!(periods(&samples, is_costly).abs_diff(50_000) <= 10);
        assert!(samples.len().abs_diff(55_000) <= 10);
        assert!(samples.iter().map(|it| it.1.throttled).sum::<u64>().abs_diff(45_000) <= 10);
    }

    #[test]
    fn a_long_exit_gets_no_more_than_its_time() {
        // The guest runs for a third of a period, and then the VMM for 2.67 periods.
        let is_exit = |time| time % 3000 >= 333;
        let samples = run(|_| 0, |due| if is_exit(due) { due.next_multiple_of(3000) } else { due });
        assert!(periods(&samples, |_| true).abs_diff(100_000) <= 3);
        assert!(periods(&samples, is_exit).abs_diff(88_900) < 500);
        assert!(samples.iter().all(|it| it.1.throttled == 0));
    }
}
