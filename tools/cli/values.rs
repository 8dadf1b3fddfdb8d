//! Parsers for sizes, times and names on the command line.

use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};

/// Reads `512M`, `2G`, `1.5GiB` or a bare number of MiB. All units are powers of 1024.
pub fn size(text: &str) -> Result<u64, String> {
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let shift = match unit {
        "k" | "kb" | "kib" => 10,
        "" | "m" | "mb" | "mib" => 20,
        "g" | "gb" | "gib" => 30,
        "t" | "tb" | "tib" => 40,
        _ => return Err("the unit must be K, M, G or T".into()),
    };
    let number: f64 = number.trim().parse().map_err(|_| "write a size such as 512M or 2G")?;
    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "it saturates")]
    let bytes = (number * (1u64 << shift) as f64) as u64;
    if bytes == 0 { Err("the size must be above zero".into()) } else { Ok(bytes) }
}

/// Reads a positive number of seconds, with or without an `s`.
pub fn seconds(text: &str) -> Result<Duration, String> {
    let number = text.trim().trim_end_matches('s').parse().ok();
    let time = number.and_then(|it| Duration::try_from_secs_f64(it).ok());
    time.filter(|it| !it.is_zero()).ok_or_else(|| "write a number of seconds above zero".into())
}

/// Parses one of `values` by its `name`, and lists the names in help and errors.
pub fn one_of<T: Copy + Send + Sync>(
    values: &'static [T],
    name: fn(T) -> &'static str,
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(values.iter().map(|&value| name(value))).try_map(move |given| {
        values.iter().copied().find(|&value| name(value) == given).ok_or("not a possible value")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_typed() {
        for text in ["2048", "2G", "2g", "2GiB", "2 GB", "2048M", "2097152k"] {
            assert_eq!(size(text), Ok(2 << 30), "{text}");
        }
        assert_eq!(size("1.5G"), Ok(3 << 29));
        for text in ["", "G", "-1G", "0", "2X", "1,5G"] {
            assert!(size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn times_are_positive_seconds() {
        assert_eq!(seconds("0.5"), Ok(Duration::from_millis(500)));
        assert_eq!(seconds("30s"), Ok(Duration::from_secs(30)));
        for text in ["0", "-1", "inf", "nan", "5m"] {
            assert!(seconds(text).is_err(), "{text}");
        }
    }
}
