//! Samples, and how much they stand for.

use std::iter::Sum;
use std::ops::{Add, AddAssign, Sub};

use tprof_profile::{EventTotals, Sample};

use crate::format::numbers::percent;

/// Some samples of one event. Counts are ordered by their periods.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Count {
    /// The periods that they stand for. Shares and amounts come from these.
    pub periods: u64,
    /// How many were taken.
    pub samples: u64,
    /// The sum of the square of each one's periods, which is the variance of `periods`.
    pub squares: u64,
}

impl Count {
    /// This many `samples` of one period each.
    pub fn plain(samples: u64) -> Self {
        Self { periods: samples, samples, squares: samples }
    }

    pub fn of(sample: &Sample) -> Self {
        let (periods, samples) = (sample.span(), sample.weight());
        Self { periods, samples, squares: periods.saturating_mul(periods / samples.max(1)) }
    }

    pub fn is_empty(self) -> bool {
        self.samples == 0
    }

    /// Whether some sample stands for more than one period.
    pub fn is_weighted(self) -> bool {
        self.periods != self.samples
    }

    pub fn percent_of(self, whole: Self) -> f64 {
        percent(self.periods, whole.periods.max(1))
    }
}

/// Leaves in each of `totals` only its growth since `before`.
pub fn subtract_totals(totals: &mut [EventTotals], before: &[EventTotals]) {
    for (now, before) in totals.iter_mut().zip(before) {
        now.count = now.count.saturating_sub(before.count);
        now.idle = now.idle.saturating_sub(before.idle);
        now.lost = now.lost.saturating_sub(before.lost);
        now.throttled = now.throttled.saturating_sub(before.throttled);
        for (count, before) in now.per_cpu.iter_mut().zip(&before.per_cpu) {
            *count = count.saturating_sub(*before);
        }
    }
}

impl Add for Count {
    type Output = Self;

    /// The validator has bounded the sums of periods and of samples.
    fn add(self, other: Self) -> Self {
        Self {
            periods: self.periods + other.periods,
            samples: self.samples + other.samples,
            squares: self.squares.saturating_add(other.squares),
        }
    }
}

impl Sub for Count {
    type Output = Self;

    /// What is left without a `part`.
    fn sub(self, part: Self) -> Self {
        Self {
            periods: self.periods - part.periods,
            samples: self.samples - part.samples,
            squares: self.squares - part.squares,
        }
    }
}

impl AddAssign for Count {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl Sum for Count {
    fn sum<I: Iterator<Item = Self>>(counts: I) -> Self {
        counts.fold(Self::default(), Add::add)
    }
}
