//! KVM's own virtual PMU, cut down to what was asked for.
//!
//! KVM sizes that PMU from the CPUID that the guest is given, and restricts its events with an
//! allow-list (`KVM_SET_PMU_EVENT_FILTER` in KVM's API document). This module computes both. On
//! Arm the size is PMCR.N, and the allow-list holds event numbers.

use serde::{Deserialize, Serialize};

use crate::cpuid::{self, Leaf};
use crate::event::{Codes, Selector};
use crate::intel::PerfmonEax;
use crate::syntax::{self, Setting};
use crate::{Event, Family, SpecError, Vendor, amd, arm, intel};

/// The longest allow-list that KVM takes.
const MAX_EVENTS: usize = 300;
/// The global registers have room for this many general counters.
const MAX_COUNTERS: u8 = 32;

/// The host's PMU: `host[,counters=N][,events=EVENT+EVENT...]`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Passthrough {
    counters: Option<u8>,
    /// Raw codes are [`Event::Unknown`], since the vendor is not known when they are parsed.
    events: Option<Vec<Event>>,
}

/// An allow-list for `KVM_SET_PMU_EVENT_FILTER`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Filter {
    /// Event selects and unit masks, as they lie in the host's event-select register.
    pub events: Vec<u64>,
    /// A bit for each fixed counter that may count.
    pub fixed_counters: u32,
}

/// Why the host cannot give the PMU that was asked for.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PassthroughError {
    /// KVM's CPUID shows no PMU.
    #[error(
        "KVM has no PMU to pass through: the host has none, or kvm.enable_pmu is off; \
         use an emulated model such as \"intel\" or \"amd\""
    )]
    NoPmu,
    /// More counters than the host has.
    #[error("the host's PMU has {available} counters, not {asked}; ask for at most {available}")]
    TooManyCounters {
        /// The number asked for.
        asked: u8,
        /// The number that KVM offers.
        available: u32,
    },
    /// A number of counters that the host's CPUID has no way to state.
    #[error("an AMD host without PerfMonV2 can give 4 or 6 counters, not {0}")]
    InexpressibleCounters(u8),
    /// An event that has no code on the host.
    #[error("the host's PMU has no code for {0}; leave it out, or give a raw code of the host's")]
    NoSuchEvent(Event),
    /// `counters=0`, which only Arm has a cycle counter to be left with.
    #[error("counters=0 is for Arm hosts; on x86 ask for at least 1, or for no PMU")]
    NoCounters,
}

impl Passthrough {
    pub(crate) fn parse(text: &str) -> Result<Self, SpecError> {
        let [counters, events] = syntax::options(text, ["counters", "events"])?;
        Ok(Self {
            counters: counters.map(|n| n.number_in(0..=MAX_COUNTERS)).transpose()?,
            events: events.map(parse_events).transpose()?,
        })
    }

    /// The number of general counters, if one was asked for.
    pub fn counters(&self) -> Option<u8> {
        self.counters
    }

    /// The allow-list as Arm event numbers, if `events=` was given.
    pub fn arm_events(&self) -> Result<Option<Vec<u16>>, PassthroughError> {
        let Some(events) = &self.events else { return Ok(None) };
        // Where BR_RETIRED is missing, Linux counts branches with PC_WRITE_RETIRED.
        let fallback = events.contains(&Event::Branches).then_some(Event::TakenBranches);
        let numbers = events.iter().copied().chain(fallback).map(|event| {
            let code = code_in(arm::codes(Family::Armv8), u64::MAX, event);
            code.and_then(|it| it.try_into().ok()).ok_or(PassthroughError::NoSuchEvent(event))
        });
        numbers.collect::<Result<_, _>>().map(Some)
    }

    /// Checks KVM's supported leaves against what was asked for, then lowers the number of counters
    /// and hides the architectural events that the allow-list leaves out.
    pub fn edit_cpuid(&self, leaves: &mut [Leaf]) -> Result<(), PassthroughError> {
        if self.counters == Some(0) {
            return Err(PassthroughError::NoCounters);
        }
        let vendor = cpuid::vendor(leaves);
        let available = general_counters(leaves).ok_or(PassthroughError::NoPmu)?;
        if let Some(asked) = self.counters.filter(|&asked| u32::from(asked) > available) {
            return Err(PassthroughError::TooManyCounters { asked, available });
        }
        if let Some(&event) = self.events.iter().flatten().find(|&&e| code(vendor, e).is_none()) {
            return Err(PassthroughError::NoSuchEvent(event));
        }
        match vendor {
            Vendor::Intel => {
                cpuid::edit(leaves, cpuid::ARCH_PERFMON, |leaf| self.limit_intel(leaf))
            }
            Vendor::Amd => self.limit_amd(leaves)?,
        }
        Ok(())
    }

    /// The allow-list, if `events=` was given, for leaves that [`edit_cpuid`](Self::edit_cpuid)
    /// accepts.
    pub fn filter(&self, leaves: &[Leaf]) -> Option<Filter> {
        let vendor = cpuid::vendor(leaves);
        let events = self.events.as_ref()?.iter().filter_map(|&e| code(vendor, e)).collect();
        let fixed_counters = match vendor {
            Vendor::Intel => cpuid::mask(intel::FIXED_EVENTS.iter().map(|&e| self.intel_allows(e))),
            Vendor::Amd => 0,
        };
        Some(Filter { events, fixed_counters })
    }

    /// Whether `event` is allowed, by its name or by its raw code.
    fn intel_allows(&self, event: Event) -> bool {
        let same = |&listed: &Event| code(Vendor::Intel, listed) == code(Vendor::Intel, event);
        self.events.as_ref().is_none_or(|events| events.iter().any(same))
    }

    fn limit_intel(&self, leaf: &mut Leaf) {
        let eax = PerfmonEax::from_bits(leaf.eax);
        leaf.eax = eax.with_counters(self.counters.unwrap_or(eax.counters())).into();
        leaf.ebx |= intel::hidden_events(eax.vector_length(), |event| self.intel_allows(event));
    }

    fn limit_amd(&self, leaves: &mut [Leaf]) -> Result<(), PassthroughError> {
        match self.counters {
            Some(count) if has_perfmon_v2(leaves) => {
                cpuid::edit(leaves, cpuid::EXT_PERFMON, |leaf| {
                    leaf.ebx = leaf.ebx & !cpuid::NUM_PERF_CTR_CORE | u32::from(count);
                })
            }
            Some(amd::LEGACY_COUNTERS) => cpuid::edit(leaves, cpuid::EXT_FEATURES, |leaf| {
                leaf.ecx &= !cpuid::PERF_CTR_EXT_CORE;
            }),
            Some(amd::EXTENDED_COUNTERS) | None => {}
            Some(count) => return Err(PassthroughError::InexpressibleCounters(count)),
        }
        Ok(())
    }
}

fn has_perfmon_v2(leaves: &[Leaf]) -> bool {
    cpuid::get(leaves, cpuid::EXT_PERFMON).eax & cpuid::PERFMON_V2 != 0
}

/// How many general counters the leaves show, if they show a PMU.
fn general_counters(leaves: &[Leaf]) -> Option<u32> {
    if cpuid::vendor(leaves) == Vendor::Intel {
        let eax = PerfmonEax::from_bits(cpuid::get(leaves, cpuid::ARCH_PERFMON).eax);
        (eax.version() != 0).then_some(eax.counters().into())
    } else if cpuid::get(leaves, cpuid::EXT_FEATURES).ecx & cpuid::PERF_CTR_EXT_CORE == 0 {
        // No bit stands for the legacy counters, so this one is the only sign that KVM's PMU is on.
        None
    } else if has_perfmon_v2(leaves) {
        Some(cpuid::get(leaves, cpuid::EXT_PERFMON).ebx & cpuid::NUM_PERF_CTR_CORE)
    } else {
        Some(amd::EXTENDED_COUNTERS.into())
    }
}

fn code(vendor: Vendor, event: Event) -> Option<u64> {
    match vendor {
        Vendor::Intel => code_in(&intel::EVENTS, u16::MAX.into(), event),
        Vendor::Amd => code_in(&amd::EVENTS, Selector::CODE, event),
    }
}

/// A name's code, or a raw code that fits `field`.
fn code_in(codes: &Codes, field: u64, event: Event) -> Option<u64> {
    match event {
        Event::Unknown(raw) => (raw & !field == 0).then_some(raw),
        _ => codes.iter().find(|(_, named)| *named == event).map(|&(code, _)| code),
    }
}

fn parse_events(setting: Setting) -> Result<Vec<Event>, SpecError> {
    let names = setting.value.split('+');
    let count = names.clone().count();
    if count > MAX_EVENTS {
        let value = &format!("{count} events");
        return Err(Setting { value, ..setting }.refuse(format_args!("at most {MAX_EVENTS} long")));
    }
    names.map(|value| parse_event(Setting { value, ..setting })).collect()
}

fn parse_event(setting: Setting) -> Result<Event, SpecError> {
    let name = setting.value;
    if let Some(&(_, event)) = Event::NAMES.iter().find(|(known, _)| *known == name) {
        return Ok(event);
    }
    let hex = name.strip_prefix("r0x").or(name.strip_prefix('r'));
    match hex.and_then(|hex| u64::from_str_radix(hex, 16).ok()) {
        Some(raw) if raw & !Selector::CODE == 0 => Ok(Event::Unknown(raw)),
        Some(_) => Err(setting.refuse("names, or raw codes of only an event select and unit mask")),
        None => {
            let known = Event::NAMES.map(|(name, _)| name).into_iter().chain(["rHEX"]);
            Err(syntax::unknown("event", name, known))
        }
    }
}
