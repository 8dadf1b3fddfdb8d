//! An access to an Arm register in the manual's words.

use super::fields::{EventType, Pmcr};
use super::register::{Register, Role};
use super::{CHAIN, CYCLE_SLOT, SW_INCR, meaning};
use crate::counters::Slots;
use crate::describe::{Fields, Flags, flags, list};
use crate::{Event, Family};

const CONTROL: &Flags =
    &[(0, "e"), (1, "p"), (2, "c"), (3, "d"), (4, "x"), (5, "dp"), (6, "lc"), (7, "lp")];
const FILTER: &Flags = &[(31, "p"), (30, "u"), (29, "nsk"), (28, "nsu"), (27, "nsh"), (26, "m")];
const USER_ENABLE: &Flags = &[(0, "en"), (1, "sw"), (2, "cr"), (3, "er")];

impl Register {
    pub(crate) fn name_in(self, family: Family) -> String {
        if family == Family::Armv7 { self.a32_name() } else { self.name() }
    }

    pub(crate) fn fields(self, family: Family, value: u64) -> Fields {
        let named = Slots::from_bits(value);
        match self.role() {
            Role::Control => {
                let n = Pmcr::from(value).n();
                flags(CONTROL, value).chain((n != 0).then(|| ("n", n.to_string()))).collect()
            }
            Role::Set(_) | Role::Clear(_) | Role::Increment => {
                let counters = (named - Slots::only(CYCLE_SLOT)).iter().map(|it| it.to_string());
                list("counters", counters)
                    .into_iter()
                    .chain(flags(&[(31, "cycle")], value))
                    .collect()
            }
            Role::Events(half) => {
                let numbers = named.iter().map(|bit| bit + 32 * usize::from(half));
                list("events", numbers.map(|it| format!("{it:#x}"))).into_iter().collect()
            }
            Role::Select | Role::Machine => Fields::new(),
            Role::UserEnable => flags(USER_ENABLE, value).collect(),
            Role::Count(_) | Role::SelectedCount => period(value).into_iter().collect(),
            Role::Type(CYCLE_SLOT) => flags(FILTER, value).collect(),
            role @ (Role::Type(_) | Role::SelectedType) => {
                let event = match EventType::from(value).event() {
                    // PMSELR may have chosen the cycle counter's filter, which has no event.
                    SW_INCR if role == Role::SelectedType => None,
                    number => Some(("event", event_name(family, number))),
                };
                event.into_iter().chain(flags(FILTER, value)).collect()
            }
        }
    }
}

/// A count that is negative, in 32 bits or in 64, is a period.
fn period(count: u64) -> Option<(&'static str, String)> {
    let signed = u32::try_from(count).map_or(count.cast_signed(), |low| low.cast_signed().into());
    (signed < 0).then(|| ("until_overflow", signed.unsigned_abs().to_string()))
}

fn event_name(family: Family, number: u16) -> String {
    match meaning(family, number) {
        Event::Arm(SW_INCR) => "sw-incr".to_owned(),
        Event::Arm(CHAIN) if family == Family::Armv8 => "chain".to_owned(),
        Event::Arm(_) => format!("{number:#x}"),
        event => event.to_string(),
    }
}
