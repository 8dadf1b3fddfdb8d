//! What a model would count on this host, found without a guest.

use tprof_vpmu::{Clock, Event, Journal, Spec};

use super::Emulation;
use crate::Error;

/// The clock that `spec` gets on this host, and those of its events that this clock can count.
pub fn countable_events(spec: &Spec) -> Result<(Clock, Vec<Event>), Error> {
    let emulation = Emulation::new(spec, Journal::default())?;
    let events = spec.inventory().events.iter().map(|&(_, event)| event);
    Ok((emulation.kind(), events.filter(|&event| emulation.can_count(event)).collect()))
}
