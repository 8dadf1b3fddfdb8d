//! Events, as users write them: `NAME[:u|k|uk][,SCALE|,=PERIOD]`, the notation of NetBSD's tprof.

use std::fmt;
use std::num::NonZeroU64;

use perf_event_open_sys::bindings as perf;
use serde::{Deserialize, Serialize};
use tprof_machine::Counter;

/// What an event measures.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Measure {
    /// Nanoseconds of running.
    Time,
    /// Cycles, for which time can stand in.
    Cycles,
    /// Something that only a counter can tell.
    Occurrences,
}

const KNOWN: &[(&str, Measure, Counter)] = &[
    ("cycles", Measure::Cycles, Counter::CYCLES),
    ("cpu-clock", Measure::Time, Counter::CPU_CLOCK),
    ("instructions", Measure::Occurrences, Counter::hardware(perf::PERF_COUNT_HW_INSTRUCTIONS)),
    ("branches", Measure::Occurrences, Counter::hardware(perf::PERF_COUNT_HW_BRANCH_INSTRUCTIONS)),
    ("branch-misses", Measure::Occurrences, Counter::hardware(perf::PERF_COUNT_HW_BRANCH_MISSES)),
    ("cache-misses", Measure::Occurrences, Counter::hardware(perf::PERF_COUNT_HW_CACHE_MISSES)),
];

/// How far apart an event's samples are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Period {
    /// The default period, divided by this.
    Scaled(NonZeroU64),
    Fixed(NonZeroU64),
}

/// An event to sample. It displays as its name and modes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Event {
    /// What the host is asked to count.
    pub counter: Counter,
    pub(crate) name: String,
    pub(crate) measure: Measure,
    pub(crate) user: bool,
    pub(crate) kernel: bool,
    pub(crate) period: Period,
}

/// Why some text is not a list of events.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum EventError {
    /// No event has this name.
    #[error("unknown event {name:?}; did you mean {nearest:?}?")]
    Unknown {
        /// As it was written.
        name: String,
        /// The known name that is most like it.
        nearest: String,
    },
    /// A colon is followed by something else than modes.
    #[error("event {0:?}: the colon must be followed by u, k or uk")]
    Modes(String),
    /// A scale or period is zero, huge, not a number, or follows no event.
    #[error("event {0:?}: write NAME,SCALE or NAME,=PERIOD, with one number from 1 to 2^60")]
    Period(String),
}

impl Event {
    /// Reads one event, or several with commas between them.
    pub fn parse_list(text: &str) -> Result<Vec<Self>, EventError> {
        let is_period = |word: &&str| word.starts_with(|c: char| c == '=' || c.is_ascii_digit());
        let bad_period = || EventError::Period(text.to_owned());
        let mut words = text.split(',').map(str::trim).peekable();
        let mut events = Vec::new();
        while let Some(word) = words.next() {
            if word.is_empty() || is_period(&word) {
                return Err(bad_period());
            }
            let mut event = Self::named(word)?;
            if let Some(period) = words.next_if(is_period) {
                event.period = parse_period(period).ok_or_else(bad_period)?;
            }
            events.push(event);
        }
        Ok(events)
    }

    fn named(word: &str) -> Result<Self, EventError> {
        let lower = word.to_ascii_lowercase();
        let (name, modes) = lower.split_once(':').unwrap_or((&lower, "uk"));
        let &(_, measure, counter) =
            KNOWN.iter().find(|known| known.0 == name).ok_or_else(|| unknown(word, name))?;
        let (user, kernel) = match modes {
            "u" => (true, false),
            "k" => (false, true),
            "uk" | "ku" => (true, true),
            _ => return Err(EventError::Modes(word.to_owned())),
        };
        let period = Period::Scaled(NonZeroU64::MIN);
        Ok(Self { counter, name: name.to_owned(), measure, user, kernel, period })
    }

    pub(crate) fn counts_in(&self, user_mode: bool) -> bool {
        if user_mode { self.user } else { self.kernel }
    }
}

fn parse_period(word: &str) -> Option<Period> {
    let number = |digits: &str| digits.parse().ok().filter(|n: &NonZeroU64| n.get() <= 1 << 60);
    match word.strip_prefix('=') {
        Some(digits) => number(digits).map(Period::Fixed),
        None => number(word).map(Period::Scaled),
    }
}

fn unknown(word: &str, name: &str) -> EventError {
    let likeness = |known: &str| strsim::jaro_winkler(known, name);
    let names = KNOWN.iter().map(|known| known.0);
    let nearest = names.max_by(|a, b| likeness(a).total_cmp(&likeness(b))).unwrap_or_default();
    EventError::Unknown { name: word.to_owned(), nearest: nearest.to_owned() }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let modes = match (self.user, self.kernel) {
            (true, false) => ":u",
            (false, true) => ":k",
            _ => "",
        };
        write!(f, "{}{modes}", self.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn n(value: u64) -> NonZeroU64 {
        value.try_into().unwrap()
    }

    #[test]
    fn a_comma_gives_a_period_or_the_next_event() {
        let events = Event::parse_list("cycles:uk,=200,Instructions:k,1000,cpu-clock:u").unwrap();
        let read: Vec<_> = events.iter().map(|it| (it.to_string(), it.period)).collect();
        let expected = [
            ("cycles".to_owned(), Period::Fixed(n(200))),
            ("instructions:k".to_owned(), Period::Scaled(n(1000))),
            ("cpu-clock:u".to_owned(), Period::Scaled(n(1))),
        ];
        assert_eq!(read, expected);
    }

    #[test]
    fn bad_options_are_refused_by_name() {
        for text in ["cycles:", "cycles:x"] {
            assert_eq!(Event::parse_list(text), Err(EventError::Modes(text.into())));
        }
        for text in ["cycles,=0", "cycles,0", "cycles,", "cycles,=", "cycles,1,2", "=5", ""] {
            assert_eq!(Event::parse_list(text), Err(EventError::Period(text.into())));
        }
    }

    #[test]
    fn a_misspelt_name_gets_the_nearest() {
        let error = Event::parse_list("cylces").unwrap_err();
        assert_eq!(error.to_string(), r#"unknown event "cylces"; did you mean "cycles"?"#);
    }
}
