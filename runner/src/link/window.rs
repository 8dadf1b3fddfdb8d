//! When sampling starts and stops.
//!
//! The engine sees the command start and end, and a vCPU enter a function, so it applies those
//! events itself. The supervisor watches for times and patterns, and sends their events.

use serde::{Deserialize, Serialize};

use crate::When;

/// What changes whether sampling is on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum WindowEvent {
    GuestStarted,
    InitStarted,
    /// The supervisor's orders, or a function's entry.
    Start,
    Stop,
    Toggle,
}

/// Decides whether sampling is on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Window {
    opens_on: WindowEvent,
    closes_with_init: bool,
    is_open: bool,
    is_over: bool,
    /// Whether the user has toggled sampling.
    is_toggled: bool,
}

impl Window {
    pub(crate) fn new(start: Option<&When>, stop: Option<&When>, has_command: bool) -> Self {
        let opens_on = match start {
            None if has_command && !matches!(stop, Some(When::Boot)) => WindowEvent::InitStarted,
            None | Some(When::Boot) => WindowEvent::GuestStarted,
            Some(_) => WindowEvent::Start,
        };
        let closes_with_init = matches!(stop, Some(When::Boot));
        Self { opens_on, closes_with_init, is_open: false, is_over: false, is_toggled: false }
    }

    /// Whether the boot is to be left out of the profile.
    pub(crate) fn excludes_boot(&self) -> bool {
        self.opens_on != WindowEvent::GuestStarted
    }

    /// Says whether sampling is on after `event`.
    pub(crate) fn apply(&mut self, event: WindowEvent) -> bool {
        self.is_over |= event == WindowEvent::Stop
            || event == WindowEvent::InitStarted && self.closes_with_init;
        if event == self.opens_on {
            (self.is_open, self.is_toggled) = (true, false);
        }
        self.is_toggled ^= event == WindowEvent::Toggle;
        !self.is_over && self.is_open != self.is_toggled
    }
}

#[cfg(test)]
mod tests {
    use super::WindowEvent::*;
    use super::*;

    fn states<const N: usize>(start: &str, stop: &str, events: [WindowEvent; N]) -> [bool; N] {
        let mut window = Window::new(start.parse().ok().as_ref(), stop.parse().ok().as_ref(), true);
        events.map(|event| window.apply(event))
    }

    #[test]
    fn a_command_is_sampled_from_its_start_unless_told_otherwise() {
        let events = [GuestStarted, InitStarted, Start, Stop];
        assert_eq!(states("", "", events), [false, true, true, false]);
        assert_eq!(states("boot", "", events), [true, true, true, false]);
        assert_eq!(states("2", "", events), [false, false, true, false]);
        assert_eq!(states("", "boot", events), [true, false, false, false]);
    }

    #[test]
    fn toggling_works_as_often_as_wanted_until_the_stop() {
        let events = [InitStarted, Toggle, Toggle, Toggle, Toggle, Stop, Toggle];
        assert_eq!(states("", "", events), [true, false, true, false, true, false, false]);
    }
}
