//! What a model would count on this host, found without a guest.

use tprof_vpmu::{Choice, Clock, Event, Spec};

use super::Emulation;
use crate::Error;

/// The clock that `spec` gets on this host, and those of its events that this clock can count.
pub fn countable_events(spec: &Spec) -> Result<(Clock, Vec<Event>), Error> {
    let plan = Emulation::plan(&Choice::Model(spec.clone()))?;
    let clock =
        if plan.as_ref().is_some_and(|it| it.host.is_some()) { Clock::Host } else { Clock::Time };
    let events = spec.inventory().events.iter().map(|&(_, event)| event);
    Ok((
        clock,
        events.filter(|&event| plan.as_ref().is_some_and(|it| it.can_count(event))).collect(),
    ))
}
