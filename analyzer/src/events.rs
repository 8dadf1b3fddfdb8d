//! Finds a profile's events by the names that a user gives.

use tprof_profile::without_mode;

use crate::{Profile, printable};

#[derive(Debug, thiserror::Error)]
#[error("the profile has no event `{}`; it has {}", printable(.name), printable(.known))]
pub struct UnknownEvent {
    name: String,
    known: String,
}

impl Profile {
    /// The numbers of the events that `name` stands for.
    pub(crate) fn events_named(&self, name: &str) -> impl Iterator<Item = usize> {
        (0..self.events.len()).filter(move |&it| name_matches(name, &self.events[it].name))
    }

    /// Checks that the profile has an event for each of `names`.
    pub fn check_events(&self, names: &[String]) -> Result<(), UnknownEvent> {
        match names.iter().find(|name| self.events_named(name).next().is_none()) {
            Some(name) => Err(UnknownEvent { name: name.clone(), known: self.event_names() }),
            None => Ok(()),
        }
    }

    pub(crate) fn event_names(&self) -> String {
        let names: Vec<_> = self.events.iter().map(|event| event.name.as_str()).collect();
        if names.is_empty() { "none".to_owned() } else { names.join(", ") }
    }

    /// For what part of the time `event` had a counter, if it had to share one.
    pub(crate) fn multiplexed(&self, event: usize) -> Option<f64> {
        self.event_totals(event)?.multiplexed.filter(|part| (0.0..=1.0).contains(part))
    }

    /// Whether some occurrences of `event` may have gone unseen.
    pub(crate) fn is_partial(&self, event: usize) -> bool {
        self.event_totals(event).is_some_and(|totals| totals.partial)
    }
}

/// Whether a user's `name` means `event`: in any letter case, and `cycles` means `cycles:k` too.
pub fn name_matches(name: &str, event: &str) -> bool {
    [without_mode(event), event].iter().any(|it| it.eq_ignore_ascii_case(name))
}
