//! When a stepped guest may take an interrupt.
//!
//! A step takes so long that a timer's next tick is due before its handler has ended. So interrupts
//! are held back, which also makes counts the same on every run. They are let in, one at a time,
//! where the guest waits for one, for a counter's overflow, and after a long stretch without any.

/// The longest stretch, in instructions. It is several times a tick's work in Linux.
const LONGEST_HOLD: u32 = 30_000;
/// So many other interrupts may go ahead of an overflow's.
const PATIENCE: u8 = 8;

/// What the last instruction means for interrupts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum After {
    Work,
    /// The guest is in a loop that waits for something.
    Spin,
    /// It goes no further without one.
    Halt,
    /// None may come before the next instruction.
    Shadow,
}

pub(crate) struct Shutter {
    held_for: u32,
    after: After,
    /// The vector of an overflow's interrupt, and the patience that is left.
    expected: Option<(u8, u8)>,
}

impl Shutter {
    pub(crate) fn new(after: After) -> Self {
        Self { held_for: 0, after, expected: None }
    }

    pub(crate) fn is_open(&self) -> bool {
        match self.after {
            After::Work => self.expects_overflow() || self.held_for >= LONGEST_HOLD,
            After::Spin | After::Halt => true,
            After::Shadow => false,
        }
    }

    pub(crate) fn is_halted(&self) -> bool {
        self.after == After::Halt
    }

    pub(crate) fn expect(&mut self, vector: u8) {
        self.expected = Some((vector, PATIENCE));
    }

    pub(crate) fn expects_overflow(&self) -> bool {
        self.expected.is_some()
    }

    pub(crate) fn retired(&mut self, after: After) {
        (self.held_for, self.after) = (self.held_for.saturating_add(1), after);
    }

    /// A handler has been entered. `serves` says whether it is that of a vector.
    pub(crate) fn diverted(&mut self, serves: impl Fn(u8) -> bool) {
        // With the shutter closed it was a fault, which must not put the next tick off.
        if self.is_open() {
            let expected =
                self.expected.filter(|&(vector, patience)| patience > 0 && !serves(vector));
            let expected = expected.map(|(vector, patience)| (vector, patience - 1));
            *self = Self { expected, ..Self::new(After::Work) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_stretch_lets_one_interrupt_in() {
        let mut shutter = Shutter::new(After::Work);
        for _ in 0..LONGEST_HOLD {
            assert!(!shutter.is_open());
            shutter.diverted(|_| false);
            shutter.retired(After::Work);
        }
        assert!(shutter.is_open());
        shutter.diverted(|_| false);
        assert!(!shutter.is_open());
    }

    #[test]
    fn an_overflow_keeps_it_open_until_its_own_handler_runs() {
        let mut shutter = Shutter::new(After::Work);
        shutter.expect(0x50);
        shutter.diverted(|vector| vector == 0xec);
        assert!(shutter.is_open());
        shutter.diverted(|vector| vector == 0x50);
        assert!(!shutter.is_open());
    }
}
