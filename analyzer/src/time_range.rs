//! The part of a run to keep. It is applied as the file is read, since a profile keeps no times.

use std::str::FromStr;
use std::time::Duration;

use tprof_profile::Sample;

/// A range of time since a profile's first sample. It holds its start and not its end. The default
/// holds everything.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TimeRange {
    start: Duration,
    end: Option<Duration>,
}

/// Why text is no [`TimeRange`].
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadTimeRange {
    /// It is not of the form `A..B`.
    #[error("write seconds since the first sample, as in 1.5..3, 2.. or ..0.5")]
    Syntax,
    /// It holds no time.
    #[error("the range must end after it starts")]
    Empty,
}

impl FromStr for TimeRange {
    type Err = BadTimeRange;

    fn from_str(text: &str) -> Result<Self, BadTimeRange> {
        let bound = |text: &str| {
            if text.is_empty() {
                return Ok(None);
            }
            let seconds = text.strip_suffix('s').unwrap_or(text).parse().ok();
            let time = seconds.and_then(|it| Duration::try_from_secs_f64(it).ok());
            time.map(Some).ok_or(BadTimeRange::Syntax)
        };
        // `1...5` could end at 5 or at .5.
        if text.contains("...") {
            return Err(BadTimeRange::Syntax);
        }
        let (start, end) = text.split_once("..").ok_or(BadTimeRange::Syntax)?;
        let (start, end) = (bound(start)?.unwrap_or_default(), bound(end)?);
        match end {
            Some(end) if end <= start => Err(BadTimeRange::Empty),
            _ => Ok(Self { start, end }),
        }
    }
}

/// Applies a range to one profile's samples.
#[derive(Debug, Default)]
pub struct TimeFilter {
    range: TimeRange,
    /// The time of the first sample.
    origin_ns: Option<u64>,
    /// The number of samples that fell outside.
    pub left_out: u64,
}

impl TimeFilter {
    pub fn new(range: TimeRange) -> Self {
        Self { range, ..Self::default() }
    }

    /// Drops those of a batch's samples that lie outside. A record of `off-cpu`, whose number and
    /// period are given, lasts for its periods, and keeps those that lie inside.
    pub fn trim(&mut self, samples: &mut Vec<Sample>, off_cpu: Option<(usize, u64)>) {
        self.origin_ns = self.origin_ns.or_else(|| samples.iter().map(|it| it.time_ns).min());
        if self.range == TimeRange::default() {
            return;
        }
        samples.retain_mut(|sample| {
            let weight = sample.weight();
            let kept = match off_cpu {
                Some((event, period)) if event == sample.event as usize && weight > 1 => {
                    self.clip(sample, period.max(1))
                }
                _ => weight * u64::from(self.contains(sample.time_ns)),
            };
            self.left_out += weight - kept;
            kept > 0
        });
    }

    /// Returns the number of samples that are left in the record.
    fn clip(&self, sample: &mut Sample, period: u64) -> u64 {
        let (since, span) =
            (sample.time_ns.saturating_sub(self.origin_ns.unwrap_or(0)), sample.span());
        let periods_before = |time: Duration| {
            let periods = time.as_nanos().saturating_sub(since.into()).div_ceil(period.into());
            span.min(periods.try_into().unwrap_or(span))
        };
        let (first, end) =
            (periods_before(self.range.start), self.range.end.map_or(span, periods_before));
        let weight = (u128::from(sample.weight()) * u128::from(end - first)).div_ceil(span.into());
        sample.time_ns = sample.time_ns.saturating_add(first.saturating_mul(period));
        (sample.weight, sample.periods) = (weight.try_into().ok(), Some(end - first));
        sample.weight()
    }

    /// Each vCPU's samples are in order, but a later batch may start a little before the first
    /// one did. Such a sample counts as at the origin.
    pub fn contains(&self, time_ns: u64) -> bool {
        let time = Duration::from_nanos(time_ns.saturating_sub(self.origin_ns.unwrap_or(0)));
        self.range.start <= time && self.range.end.is_none_or(|end| time < end)
    }

    /// The range in words, unless it is the whole run.
    pub fn describe(&self) -> Option<String> {
        let start = self.range.start.as_secs_f64();
        match self.range.end.map(|end| end.as_secs_f64()) {
            Some(end) => Some(format!("{start} to {end} s after the first sample")),
            None if self.range.start.is_zero() => None,
            None => Some(format!("from {start} s after the first sample")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_wait_keeps_its_part_of_a_range() {
        for (range, expected) in
            [("0.2..0.5", &[(15, 30)][..]), ("0.9..", &[(5, 10)]), ("1..", &[])]
        {
            let mut wait = Sample::new(0, 0, 0, 0, None);
            (wait.weight, wait.periods) = (Some(50), Some(100));
            let (mut samples, mut filter) = (vec![wait], TimeFilter::new(range.parse().unwrap()));
            filter.trim(&mut samples, Some((0, 10_000_000)));
            assert_eq!(Vec::from_iter(samples.iter().map(|it| (it.weight(), it.span()))), expected);
        }
    }
}
