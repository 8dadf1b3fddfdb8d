//! Decides when the next sample is due, on a timer's clock or a counter's.
//!
//! Each step is drawn evenly from half a period to one and a half. That spread makes the phase of
//! a sample independent of the last one's, so work that repeats at the period cannot hide from
//! sampling or fall into step with it. Steps are added to the last due point, not to the present,
//! so the mean period holds however long a sample takes.

pub(crate) struct Pacer {
    period: u64,
    due: u64,
    random: fastrand::Rng,
}

/// The next sample.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Next {
    pub(crate) at: u64,
    /// Whole periods that were passed over to get there.
    pub(crate) throttled: u64,
}

impl Pacer {
    pub(crate) fn new(period: u64, random: fastrand::Rng) -> Self {
        Self { period, due: 0, random }
    }

    pub(crate) fn period(&self) -> u64 {
        self.period
    }

    /// Forgets the past, as if a sample had been due at `now`.
    pub(crate) fn restart(&mut self, now: u64) {
        self.due = now;
    }

    /// Acts as if the last `time` had not passed.
    pub(crate) fn postpone(&mut self, time: u64) {
        self.due += time;
    }

    /// Writes off the whole periods in `late`, and says how many they are.
    pub(crate) fn skip(&mut self, late: u64) -> u64 {
        self.due += late - late % self.period;
        late / self.period
    }

    /// Plans a sample that leaves the guest at least `room` after `now` to get on.
    pub(crate) fn next(&mut self, now: u64, room: u64) -> Next {
        self.due += self.period - self.period / 2 + self.random.u64(0..=self.period / 2 * 2);
        // The room varies too, or throttled samples would come at a steady rate.
        let at = self.due.max(now + room + self.random.u64(0..=room / 2));
        Next { at, throttled: self.skip(at - self.due) }
    }
}

/// Follows the median of a series, so that a few late wake-ups don't move it.
pub(crate) struct Median(u64);

impl Median {
    pub(crate) fn new(guess: u64) -> Self {
        Self(guess)
    }

    pub(crate) fn get(&self) -> u64 {
        self.0
    }

    pub(crate) fn add(&mut self, value: u64) {
        let step = self.0 / 16 + 1;
        self.0 = if value > self.0 { self.0 + step } else { self.0.saturating_sub(step) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The times of `count` samples that each take `cost`, and the periods that were throttled.
    fn run(period: u64, cost: u64, room: u64, count: usize) -> (Vec<u64>, u64) {
        let mut pacer = Pacer::new(period, fastrand::Rng::with_seed(1));
        let (mut times, mut throttled, mut now) = (Vec::new(), 0, 0);
        for _ in 0..count {
            let next = pacer.next(now, room);
            times.push(next.at);
            (now, throttled) = (next.at + cost, throttled + next.throttled);
        }
        (times, throttled)
    }

    #[test]
    fn the_cost_of_a_sample_does_not_stretch_the_period() {
        let (times, throttled) = run(1000, 200, 100, 10_000);
        assert!(times[9_999].abs_diff(10_000_000) < 100_000);
        assert_eq!(throttled, 0);
    }

    #[test]
    fn work_that_repeats_at_the_period_gets_its_true_share() {
        let (times, _) = run(1000, 0, 0, 10_000);
        let in_first_third = times.iter().filter(|&time| time % 1000 < 300).count();
        assert!(in_first_third.abs_diff(3000) < 150, "{in_first_third}");
    }

    #[test]
    fn every_period_is_sampled_or_counted_as_throttled() {
        let (times, throttled) = run(1, 50, 100, 1000);
        assert!(times.windows(2).all(|pair| pair[1] - pair[0] >= 150));
        assert_eq!(1000 + throttled, times[999]);
    }

    #[test]
    fn outliers_do_not_move_the_median() {
        let mut median = Median::new(10);
        (0..1000).for_each(|n| median.add(if n % 5 == 0 { 4_000_000 } else { 30_000 }));
        assert!(median.get().abs_diff(30_000) < 5000);
    }
}
