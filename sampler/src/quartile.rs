//! Running measures of a series of times.

/// Sets `total` to `now`, and says by how much it has grown.
pub(crate) fn advance(total: &mut u64, now: u64) -> u64 {
    now.saturating_sub(std::mem::replace(total, now))
}

/// Follows the lower quartile of a series of times. A busy host delays most, but not those.
#[derive(Default)]
pub(crate) struct Quartile(pub(crate) u64);

impl Quartile {
    pub(crate) fn add(&mut self, value: u64) {
        let step = self.0 / 32 + 1;
        self.0 = if value > self.0 { self.0 + step } else { self.0.saturating_sub(3 * step) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_to_two_times_in_three_do_not_move_the_quartile() {
        let mut quartile = Quartile(10);
        (0..1000).for_each(|n| quartile.add(if n % 3 == 0 { 30_000 } else { 4_000_000 }));
        assert!(quartile.0.abs_diff(30_000) < 5000);
    }
}
