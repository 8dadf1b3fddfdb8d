//! Shares, medians, and numbers as people read them.

pub fn percent(part: u64, whole: u64) -> f64 {
    100.0 * part as f64 / whole as f64
}

/// `1,234,567`.
pub fn grouped(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}

/// `1 row`, `2,000 rows`.
pub fn counted(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", grouped(number), if number == 1 { "" } else { "s" })
}

/// `1.003 ms`, in the largest unit that leaves a whole part.
pub fn duration(ns: u64) -> String {
    let (scale, unit) = match ns {
        ..1_000 => return format!("{ns} ns"),
        1_000..1_000_000 => (1e3, "us"),
        1_000_000..1_000_000_000 => (1e6, "ms"),
        _ => (1e9, "s"),
    };
    format!("{:.3} {unit}", ns as f64 / scale)
}

/// The least, the median and the greatest of `values`.
pub fn spread(values: impl Iterator<Item = u64>) -> [u64; 3] {
    let mut values: Vec<_> = values.collect();
    values.sort_unstable();
    let at = |index: usize| values.get(index).copied().unwrap_or(0);
    let last = values.len().saturating_sub(1);
    [at(0), at(last / 2).midpoint(at(last.div_ceil(2))), at(last)]
}

#[cfg(test)]
mod tests {
    use super::spread;

    #[test]
    fn the_median_of_an_even_number_lies_between_the_middle_two() {
        assert_eq!(spread([40, 10, 30].into_iter()), [10, 30, 40]);
        assert_eq!(spread([40, 10, 30, 20].into_iter()), [10, 25, 40]);
    }
}
