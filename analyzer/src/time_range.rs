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

    /// Drops those of a batch's samples that lie outside.
    pub fn trim(&mut self, samples: &mut Vec<Sample>) {
        self.origin_ns = self.origin_ns.or_else(|| samples.iter().map(|it| it.time_ns).min());
        if self.range == TimeRange::default() {
            return;
        }
        let outside = samples.extract_if(.., |sample| !self.contains(sample.time_ns));
        self.left_out += outside.map(|sample| sample.weight()).sum::<u64>();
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
