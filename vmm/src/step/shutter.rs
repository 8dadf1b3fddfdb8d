//! When a stepped guest may take an interrupt.
//!
//! A step takes so long that a timer's next tick is due before its handler has ended. So interrupts
//! are held back, which also makes counts the same on every run. They are let in, one at a time,
//! where the guest waits for one, for a counter's overflow, and after a long stretch without any.

/// The longest stretch, in instructions. It is several times a tick's work in Linux.
const LONGEST_HOLD: u32 = 30_000;
/// So many other interrupts may go ahead of an overflow's.
const PATIENCE: u8 = 8;

#[derive(Default)]
pub(crate) struct Shutter {
    held_for: u32,
    /// The last instruction waits for something.
    is_waiting: bool,
    /// The last instruction keeps interrupts from coming before the next.
    is_in_shadow: bool,
    /// The vector of an overflow's interrupt, and the patience that is left.
    expected: Option<(u8, u8)>,
}

impl Shutter {
    pub(crate) fn is_open(&self) -> bool {
        let is_due = self.is_waiting || self.expected.is_some() || self.held_for >= LONGEST_HOLD;
        is_due && !self.is_in_shadow
    }

    pub(crate) fn expect(&mut self, vector: u8) {
        self.expected = Some((vector, PATIENCE));
    }

    pub(crate) fn retired(&mut self, waits: bool, casts_shadow: bool) {
        self.held_for = self.held_for.saturating_add(1);
        (self.is_waiting, self.is_in_shadow) = (waits, casts_shadow);
    }

    /// A handler has been entered. `serves` says whether it is that of a vector.
    pub(crate) fn diverted(&mut self, serves: impl Fn(u8) -> bool) {
        // With the shutter closed it was a fault, which must not put the next tick off.
        if self.is_open() {
            let expected =
                self.expected.filter(|&(vector, patience)| patience > 0 && !serves(vector));
            let expected = expected.map(|(vector, patience)| (vector, patience - 1));
            *self = Self { expected, ..Self::default() };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_stretch_lets_one_interrupt_in() {
        let mut shutter = Shutter::default();
        for _ in 0..LONGEST_HOLD {
            assert!(!shutter.is_open());
            shutter.diverted(|_| false);
            shutter.retired(false, false);
        }
        assert!(shutter.is_open());
        shutter.diverted(|_| false);
        assert!(!shutter.is_open());
    }

    #[test]
    fn an_overflow_keeps_it_open_until_its_own_handler_runs() {
        let mut shutter = Shutter::default();
        shutter.expect(0x50);
        shutter.diverted(|vector| vector == 0xec);
        assert!(shutter.is_open());
        shutter.diverted(|vector| vector == 0x50);
        assert!(!shutter.is_open());
    }
}
