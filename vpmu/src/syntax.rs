//! The text form `NAME[,OPTION=VALUE]...` that every kind of PMU is asked for in.

use std::fmt::Display;
use std::ops::RangeInclusive;

/// Room for the longest event list that KVM takes.
const MAX_LENGTH: usize = 8192;

/// Why a PMU's description was refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SpecError {
    /// A model, option, clock, quirk or event that does not exist.
    #[error("unknown {kind} {name:?}; {advice}")]
    Unknown {
        /// What the name should have named.
        kind: &'static str,
        /// The name as given.
        name: String,
        /// The nearest name, or else all of them.
        advice: String,
    },
    /// A value that is malformed or out of range.
    #[error("{option} must be {expected}, not {value:?}")]
    Value {
        /// The option that it was given for.
        option: &'static str,
        /// The value as given.
        value: String,
        /// What would be accepted.
        expected: String,
    },
    /// An option given twice.
    #[error("option {0} is given twice; keep one")]
    Repeated(&'static str),
    /// A quirk that makes no sense for the model, or beside its other options.
    #[error("quirk {quirk} needs {needs}")]
    Misfit {
        /// The quirk's name.
        quirk: &'static str,
        /// What it makes sense with.
        needs: &'static str,
    },
    /// `skid=` with a clock that does not see single instructions.
    #[error("skid is counted in instructions, so it needs clock=exact; add that")]
    SkidWithoutExactClock,
    /// Options after `none`.
    #[error("PMU \"none\" takes no options; name a model or \"host\"")]
    NoneWithOptions,
    /// More text than any description needs.
    #[error("a PMU's description may be at most {MAX_LENGTH} bytes long")]
    TooLong,
}

/// The text in the one letter case that the parsers know.
pub(crate) fn normalize(text: &str) -> Result<String, SpecError> {
    if text.len() > MAX_LENGTH {
        return Err(SpecError::TooLong);
    }
    Ok(text.to_ascii_lowercase())
}

/// What comes before the options.
pub(crate) fn name(text: &str) -> &str {
    text.split_once(',').map_or(text, |(name, _)| name)
}

/// The options that may be given more than once.
const REPEATABLE: [&str; 1] = ["quirk"];

fn pairs(text: &str) -> impl Iterator<Item = (&str, &str)> {
    text.split(',').skip(1).map(|item| item.split_once('=').unwrap_or((item, "")))
}

/// The options after the name, in the order of `keys`. Of a repeatable one, the last.
pub(crate) fn options<'a, const N: usize>(
    text: &'a str,
    keys: [&'static str; N],
) -> Result<[Option<Setting<'a>>; N], SpecError> {
    let mut found = [None; N];
    for (key, value) in pairs(text) {
        let (&option, slot) = (keys.iter().zip(&mut found))
            .find(|(known, _)| **known == key)
            .ok_or_else(|| unknown("option", key, keys))?;
        if slot.replace(Setting { option, value }).is_some() && !REPEATABLE.contains(&option) {
            return Err(SpecError::Repeated(option));
        }
    }
    Ok(found)
}

/// Every value of a repeatable option.
pub(crate) fn values<'a>(text: &'a str, option: &'a str) -> impl Iterator<Item = &'a str> {
    pairs(text).filter(move |(key, _)| *key == option).map(|(_, value)| value)
}

/// One `OPTION=VALUE`.
#[derive(Clone, Copy)]
pub(crate) struct Setting<'a> {
    pub option: &'static str,
    pub value: &'a str,
}

impl Setting<'_> {
    pub fn refuse(self, expected: impl Display) -> SpecError {
        SpecError::Value {
            option: self.option,
            value: self.value.to_owned(),
            expected: expected.to_string(),
        }
    }

    pub fn number<T: TryFrom<u64>>(self, expected: &str) -> Result<T, SpecError> {
        number(self.value).ok_or_else(|| self.refuse(expected))
    }

    pub fn number_in(self, range: RangeInclusive<u8>) -> Result<u8, SpecError> {
        number(self.value)
            .filter(|n| range.contains(n))
            .ok_or_else(|| self.refuse(format_args!("{} to {}", range.start(), range.end())))
    }
}

/// A decimal or `0x` number that fits `T`.
pub(crate) fn number<T: TryFrom<u64>>(text: &str) -> Option<T> {
    let (digits, radix) = text.strip_prefix("0x").map_or((text, 10), |hex| (hex, 16));
    u64::from_str_radix(digits, radix).ok()?.try_into().ok()
}

/// Refuses `name`, suggesting the nearest of `known` if one is near.
pub(crate) fn unknown(
    kind: &'static str,
    name: &str,
    known: impl IntoIterator<Item = &'static str>,
) -> SpecError {
    let known: Vec<_> = known.into_iter().collect();
    let nearest = (known.iter())
        .map(|candidate| (strsim::osa_distance(name, candidate), candidate))
        .min_by_key(|&(distance, _)| distance)
        .filter(|(distance, candidate)| *distance <= candidate.len() / 2);
    let advice = match nearest {
        Some((_, candidate)) => format!("did you mean {candidate:?}?"),
        None => format!("use one of {}", known.join(", ")),
    };
    SpecError::Unknown { kind, name: name.to_owned(), advice }
}
