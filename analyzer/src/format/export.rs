//! What the formats of other profilers share.

use std::iter::successors;

use tprof_profile::{Event, Source, Stack};

use crate::Profile;

/// Other profilers have no place for an event's source, so a timer that stood in for a counter
/// says so in the name.
pub fn event_name(event: &Event) -> String {
    match event.source() {
        Source::Timer => format!("timer:{}", event.name),
        _ => event.name.clone(),
    }
}

/// Whether an event's period is in nanoseconds.
pub fn is_time(event: &Event) -> bool {
    event.unit == "ns"
}

/// One of the profile's stacks, and then each of its callers.
pub fn outwards(profile: &Profile, stack: u32) -> impl Iterator<Item = &Stack> {
    let get = |number: u32| &profile.stacks[number as usize];
    successors(Some(get(stack)), move |stack| stack.caller.map(get))
}
