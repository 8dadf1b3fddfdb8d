//! Why sampling cannot start.

use crate::event::{EventError, MAX_EVENTS};

/// Why sampling cannot start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Nothing here can count an event.
    #[error("cannot {verb} {event}: {why}")]
    Uncountable {
        /// What was to be done with it.
        verb: &'static str,
        /// The event's name.
        event: String,
        /// The host's reason.
        why: String,
    },
    /// An event is not one of the guest's architecture.
    #[error(transparent)]
    Event(#[from] EventError),
    /// There are no events, or too many.
    #[error("{0} events were asked for; a run takes from 1 to {MAX_EVENTS}")]
    EventCount(usize),
    /// An event or option has no meaning unless the guest is stepped.
    #[error("{0} needs the guest to be stepped; add --exact")]
    NeedsExact(String),
    /// Stepping was asked for, and would count nothing.
    #[error("--exact counts none of these events; add instructions, branches or calls")]
    NothingExact,
    /// No function has this name.
    #[error("the kernel has no function {name:?}; did you mean {nearest:?}?")]
    NoFunction {
        /// As it was written.
        name: String,
        /// The function whose name is most like it.
        nearest: String,
    },
    /// The same, in a kernel that can load modules.
    #[error(
        "the kernel has no function {name:?}; did you mean {nearest:?}, or probe:MODULE:{name}?"
    )]
    NotInImage {
        /// As it was written.
        name: String,
        /// The function whose name is most like it.
        nearest: String,
    },
    /// No function's name fits a glob.
    #[error("the kernel has no function that matches {0:?}")]
    NoMatch(String),
    /// No function has any name.
    #[error("cannot find {0:?}: the kernel has no symbols; give them with --symbols")]
    NoSymbols(String),
    /// The function is in Linux's start-up code.
    #[error(
        "cannot watch {0:?}: Linux frees its code after booting; name a function that it calls"
    )]
    Freed(String),
    /// The names stand for too many functions.
    #[error("these names stand for {asked} functions; a run watches at most {most}")]
    ProbeCount {
        /// How many they stand for.
        asked: usize,
        /// The limit.
        most: usize,
    },
    /// The settings name functions that have not been looked up.
    #[error("the functions to watch have not been looked up; call Settings::resolve")]
    Unresolved,
}
