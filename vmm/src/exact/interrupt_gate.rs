//! When a stepped guest may take an interrupt.
//!
//! A step takes so long that a timer's next tick is due before its handler has ended. So interrupts
//! are held back, which also makes counts the same on every run. They are let in, one at a time,
//! where the guest waits for one, for a counter's overflow, and after a long stretch without any.

/// The longest stretch, in instructions. It is several times a tick's work in Linux.
const MAX_HOLD: u32 = 30_000;
/// This many other interrupts may go ahead of an overflow's.
const MAX_INTERRUPTS_AHEAD: u8 = 8;

/// What the last instruction means for interrupts.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum LastInstruction {
    #[default]
    Other,
    /// The guest is in a loop that waits for something.
    Spin,
    /// It goes no further without one.
    Halt,
    /// None may come before the next instruction.
    InterruptShadow,
}

#[derive(Default)]
pub(crate) struct InterruptGate {
    held_for: u32,
    last: LastInstruction,
    /// The vector of an overflow's interrupt, and how many others may still go ahead of it.
    expected: Option<(u8, u8)>,
}

impl InterruptGate {
    pub(crate) fn new(last: LastInstruction) -> Self {
        Self { held_for: 0, last, expected: None }
    }

    pub(crate) fn is_open(&self) -> bool {
        match self.last {
            LastInstruction::Other => self.expects_overflow() || self.held_for >= MAX_HOLD,
            LastInstruction::Spin | LastInstruction::Halt => true,
            LastInstruction::InterruptShadow => false,
        }
    }

    pub(crate) fn is_halted(&self) -> bool {
        self.last == LastInstruction::Halt
    }

    pub(crate) fn expect(&mut self, vector: u8) {
        self.expected = Some((vector, MAX_INTERRUPTS_AHEAD));
    }

    pub(crate) fn expects_overflow(&self) -> bool {
        self.expected.is_some()
    }

    pub(crate) fn retired(&mut self, last: LastInstruction) {
        (self.held_for, self.last) = (self.held_for.saturating_add(1), last);
    }

    /// A handler has been entered. `serves` says whether it is that of a vector.
    pub(crate) fn diverted(&mut self, serves: impl Fn(u8) -> bool) {
        // With the gate closed it was a fault, which must not put the next tick off.
        if self.is_open() {
            let expected = self.expected.filter(|&(vector, left)| left > 0 && !serves(vector));
            let expected = expected.map(|(vector, left)| (vector, left - 1));
            *self = Self { expected, ..Self::new(LastInstruction::Other) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_stretch_lets_one_interrupt_in() {
        let mut gate = InterruptGate::new(LastInstruction::Other);
        for _ in 0..MAX_HOLD {
            assert!(!gate.is_open());
            gate.diverted(|_| false);
            gate.retired(LastInstruction::Other);
        }
        assert!(gate.is_open());
        gate.diverted(|_| false);
        assert!(!gate.is_open());
    }

    #[test]
    fn an_overflow_keeps_it_open_until_its_own_handler_runs() {
        let mut gate = InterruptGate::new(LastInstruction::Other);
        gate.expect(0x50);
        gate.diverted(|vector| vector == 0xec);
        assert!(gate.is_open());
        gate.diverted(|vector| vector == 0x50);
        assert!(!gate.is_open());
    }
}
