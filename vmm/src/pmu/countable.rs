//! What a model would count on this host, found without a guest.

use tprof_vpmu::{Choice, Clock, Event, Journal, Spec};

use super::Emulation;
use crate::Error;

/// The clock that `spec` gets on this host, and those of its events that this clock can count.
pub fn countable_events(spec: &Spec) -> Result<(Clock, Vec<Event>), Error> {
    let plan = Emulation::plan(&Choice::Model(spec.clone()), Journal::default())?;
    let clock = plan.as_ref().map_or(Clock::Time, Emulation::kind);
    let events = spec.inventory().events.iter().map(|&(_, event)| event);
    Ok((
        clock,
        events.filter(|&event| plan.as_ref().is_some_and(|it| it.can_count(event))).collect(),
    ))
}
