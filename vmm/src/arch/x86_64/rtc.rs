//! The PC's MC146818 clock: it tells the host's time in UTC, cannot be set, and never interrupts.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use jiff::{Timestamp, civil::DateTime, tz::Offset};

/// The index port's top bit is the NMI mask, not part of the index.
const INDEX_MASK: u8 = 0x7f;
/// Where the FADT says that the century is.
pub(crate) const CENTURY: u8 = 0x32;

#[derive(Default)]
pub(crate) struct Rtc {
    index: AtomicU8,
}

impl Rtc {
    pub(crate) fn select(&self, index: u8) {
        self.index.store(index & INDEX_MASK, Relaxed);
    }

    pub(crate) fn read(&self) -> u8 {
        register(self.index.load(Relaxed), Offset::UTC.to_datetime(Timestamp::now()))
    }
}

fn register(index: u8, now: DateTime) -> u8 {
    let bcd = |value: i16| (value / 10 * 16 + value % 10).to_le_bytes()[0];
    match index {
        0x00 => bcd(now.second().into()),
        0x02 => bcd(now.minute().into()),
        0x04 => bcd(now.hour().into()),
        0x06 => bcd(now.weekday().to_sunday_one_offset().into()),
        0x07 => bcd(now.day().into()),
        0x08 => bcd(now.month().into()),
        0x09 => bcd(now.year() % 100),
        CENTURY => bcd(now.year() / 100),
        // A: a 32 kHz time base, no update in progress. B: BCD, 24 hours. D: the battery is good.
        0x0a => 0x26,
        0x0b => 0x02,
        0x0d => 0x80,
        _ => 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_date_reads_as_bcd() {
        let saturday = jiff::civil::datetime(2000, 1, 15, 23, 59, 41, 0);
        let read = [0, 2, 4, 6, 7, 8, 9, CENTURY].map(|index| register(index, saturday));
        assert_eq!(read, [0x41, 0x59, 0x23, 7, 0x15, 1, 0, 0x20]);
    }
}
