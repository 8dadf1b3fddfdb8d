//! Estimates the counts that an event misses while the host multiplexes its counter.
//!
//! The host's time slices last milliseconds, and a guest may read its counters every few
//! microseconds. Most intervals then have a counter either throughout or not at all, so none can be
//! scaled alone.

use tprof_sys::Reading;

/// The rate is that of about this much counting: several of the host's time slices.
const WINDOW_NS: u64 = 20_000_000;
/// Less counting than this may all have been outside the guest, and gives no rate.
const MIN_NS: u64 = 500_000;
/// Estimates are made in these parts of an event, since an interval may be too short for a whole
/// one.
const PARTS: u128 = 1 << 32;

/// Follows one event's readings, and fills their gaps at its recent rate.
#[derive(Default)]
pub(super) struct Estimator {
    last: Reading,
    recent_count: u64,
    recent_ns: u64,
    /// The time without a counter that nothing has been added for yet.
    missed_ns: u64,
    /// The parts of an event that are left over from the last estimate.
    remainder: u128,
}

impl Estimator {
    /// The events since the last reading.
    pub(super) fn advance(&mut self, now: Reading) -> u64 {
        let added = now.since(&std::mem::replace(&mut self.last, now));
        self.missed_ns += added.enabled_ns.saturating_sub(added.running_ns);
        self.recent_count += added.count;
        self.recent_ns += added.running_ns;
        if self.recent_ns < MIN_NS {
            return added.count;
        }
        let rate = PARTS * u128::from(self.recent_count) / u128::from(self.recent_ns);
        let parts = self.remainder + rate * u128::from(std::mem::take(&mut self.missed_ns));
        self.remainder = parts % PARTS;
        if self.recent_ns > WINDOW_NS {
            (self.recent_count, self.recent_ns) = (self.recent_count / 2, self.recent_ns / 2);
        }
        added.count.saturating_add((parts / PARTS).try_into().unwrap_or(u64::MAX))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The total of a second that is read every 10 us. The event has a counter for the last of each
    /// `turns` turns of 4 ms, and happens once in `gap_ns(millisecond)`.
    fn total(turns: u64, gap_ns: impl Fn(u64) -> u64) -> u64 {
        let (mut estimator, mut reading, mut total) = (Estimator::default(), Reading::default(), 0);
        for time_ns in (0..1_000_000_000).step_by(10_000) {
            reading.enabled_ns += 10_000;
            if time_ns / 4_000_000 % turns == turns - 1 {
                let gap_ns = gap_ns(time_ns / 1_000_000);
                reading.running_ns += 10_000;
                reading.count += (time_ns + 10_000) / gap_ns - time_ns / gap_ns;
            }
            total += estimator.advance(reading);
        }
        total
    }

    #[test]
    fn an_event_that_keeps_its_counter_is_not_estimated() {
        assert_eq!(total(1, |ms| if ms < 300 { 1 } else { 100 }), 307_000_000);
    }

    #[test]
    fn intervals_without_a_counter_are_filled() {
        // The rate is rounded, so a millionth may be missing.
        assert!(total(3, |_| 2).abs_diff(500_000_000) < 500);
    }

    #[test]
    fn nothing_is_added_once_a_gap_has_been_filled() {
        let mut estimator = Estimator::default();
        let reading = |count, enabled_ns, running_ns| Reading { count, enabled_ns, running_ns };
        estimator.advance(reading(3_200_000, 2_000_001, 1_000_000));
        assert_eq!(estimator.advance(reading(3_200_032, 2_000_011, 1_000_010)), 32);
    }

    #[test]
    fn so_are_those_too_short_for_one_event() {
        assert!(total(2, |_| 25_000).abs_diff(40_000) < 400);
    }

    #[test]
    fn the_estimate_follows_a_change_of_rate() {
        let total = total(2, |ms| if ms < 500 { 1 } else { 10 });
        assert!(total.abs_diff(550_000_000) < 20_000_000, "{total}");
    }
}
