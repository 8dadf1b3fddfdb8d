//! When a counted guest may take an interrupt.
//!
//! A step takes so long that a timer's next tick is due before its handler has ended, and the
//! interpreter sees no interrupt at all. So they are held back, and let in one at a time: where the
//! guest waits for one, for a counter's overflow, and after a long stretch without any.
//!
//! At the end of a stretch the gate waits a while for user mode. A task switch that the interrupt
//! asks for is then made by its own handler, and not by a system call that happened to be running.

/// The first stretch, in instructions. It is several times a tick's work in Linux.
const HOLD: u64 = 30_000;
/// Each stretch that ends with no interrupt doubles the next, up to this.
const MAX_HOLD: u64 = 8 * HOLD;
/// This many other interrupts may go ahead of an overflow's.
const MAX_INTERRUPTS_AHEAD: u8 = 8;
const NMI: u8 = 2;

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

/// What the next instruction would run with.
#[derive(Clone, Copy, Default)]
pub(crate) struct Mode {
    pub(crate) is_user: bool,
    pub(crate) masks_interrupts: bool,
}

pub(crate) struct InterruptGate {
    held_for: u64,
    hold: u64,
    last: LastInstruction,
    mode: Mode,
    /// Whether the vCPU has been in user mode during this stretch.
    has_been_user: bool,
    /// Whether the last stretch ended while the guest had interrupts masked.
    is_overdue: bool,
    /// The vector of an overflow's interrupt, and how many others may still go ahead of it.
    expected: Option<(u8, u8)>,
}

impl Default for InterruptGate {
    fn default() -> Self {
        Self::new(LastInstruction::Other)
    }
}

impl InterruptGate {
    pub(crate) fn new(last: LastInstruction) -> Self {
        let (mode, has_been_user, is_overdue, expected) = Default::default();
        Self { held_for: 0, hold: HOLD, last, mode, has_been_user, is_overdue, expected }
    }

    pub(crate) fn set_mode(&mut self, mode: Mode) {
        self.mode = mode;
        self.has_been_user |= mode.is_user;
    }

    pub(crate) fn is_open(&self) -> bool {
        self.allowance() == 0
    }

    /// How many instructions may run in this mode before it opens.
    pub(crate) fn allowance(&self) -> u64 {
        let is_due = self.expected.is_some_and(|(vector, _)| vector == NMI)
            || self.awaits_unmasking() && !self.mode.masks_interrupts;
        let grace = if self.has_been_user && !self.mode.is_user { HOLD } else { 0 };
        match self.last {
            LastInstruction::Other if !is_due => (self.hold + grace).saturating_sub(self.held_for),
            LastInstruction::InterruptShadow => 1,
            _ => 0,
        }
    }

    /// Whether it opens as soon as the guest takes interrupts.
    pub(crate) fn awaits_unmasking(&self) -> bool {
        self.is_overdue || self.expects_overflow()
    }

    pub(crate) fn is_in_shadow(&self) -> bool {
        self.last == LastInstruction::InterruptShadow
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

    pub(crate) fn retired(&mut self, count: u64, last: LastInstruction) {
        (self.held_for, self.last) = (self.held_for.saturating_add(count), last);
    }

    /// KVM has run an instruction with the gate open, and no interrupt has come.
    pub(crate) fn found_none(&mut self) {
        let was_due = self.is_overdue || self.held_for >= self.hold;
        if self.last == LastInstruction::Other && was_due {
            self.is_overdue = self.mode.masks_interrupts;
            (self.held_for, self.has_been_user) = (0, false);
            self.hold = MAX_HOLD.min(2 * self.hold);
        }
    }

    /// A handler has been entered. `serves` says whether it is that of a vector.
    pub(crate) fn diverted(&mut self, serves: impl Fn(u8) -> bool) {
        // With the gate closed it was a fault, which must not put the next tick off.
        if self.is_open() {
            let expected = self.expected.filter(|&(vector, left)| left > 0 && !serves(vector));
            let expected = expected.map(|(vector, left)| (vector, left - 1));
            *self = Self { expected, ..Self::default() };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const USER: Mode = Mode { is_user: true, masks_interrupts: false };
    const KERNEL: Mode = Mode { is_user: false, masks_interrupts: false };
    const MASKED: Mode = Mode { is_user: false, masks_interrupts: true };

    #[test]
    fn a_long_stretch_lets_one_interrupt_in() {
        let mut gate = InterruptGate::default();
        for _ in 0..HOLD {
            assert!(!gate.is_open());
            gate.diverted(|_| false);
            gate.retired(1, LastInstruction::Other);
        }
        assert!(gate.is_open());
        gate.diverted(|_| false);
        assert!(!gate.is_open());
    }

    #[test]
    fn an_overflow_keeps_it_open_until_its_own_handler_runs() {
        let mut gate = InterruptGate::default();
        gate.expect(0x50);
        gate.diverted(|vector| vector == 0xec);
        gate.found_none();
        assert!(gate.is_open());
        gate.diverted(|vector| vector == 0x50);
        assert!(!gate.is_open());
    }

    #[test]
    fn a_system_call_runs_on_for_a_while_and_user_mode_does_not() {
        let mut gate = InterruptGate::default();
        gate.set_mode(USER);
        gate.retired(HOLD, LastInstruction::Other);
        gate.set_mode(KERNEL);
        assert_eq!(gate.allowance(), HOLD);
        gate.set_mode(USER);
        assert!(gate.is_open());
    }

    #[test]
    fn a_stretch_that_ends_with_interrupts_masked_is_made_up_for() {
        let mut gate = InterruptGate::default();
        gate.set_mode(MASKED);
        gate.retired(HOLD, LastInstruction::Other);
        assert!(gate.is_open(), "for an NMI");
        gate.found_none();
        assert!(!gate.is_open() && gate.awaits_unmasking());
        gate.set_mode(KERNEL);
        assert!(gate.is_open());
        gate.found_none();
        assert_eq!((gate.allowance(), gate.awaits_unmasking()), (4 * HOLD, false));
    }
}
