//! CPUID leaf 0xA (SDM volume 2A, CPUID, "Architectural Performance Monitoring Leaf").

use bitfield_struct::bitfield;

use super::{EVENTS, Version};
use crate::cpuid::{self, Leaf};
use crate::{Event, Inventory};

#[bitfield(u32)]
pub struct PerfmonEax {
    pub version: u8,
    pub counters: u8,
    width: u8,
    /// How many bits of EBX have a meaning.
    pub vector_length: u8,
}

#[bitfield(u32)]
struct PerfmonEdx {
    /// How many fixed counters there are before the first that is missing.
    #[bits(5)]
    contiguous_fixed: u32,
    fixed_width: u8,
    #[bits(2)]
    __: u8,
    any_thread_deprecated: bool,
    __: u16,
}

/// EBX, in which a set bit says that an event is *not* available.
pub fn hidden_events(vector_length: u8, available: impl Fn(Event) -> bool) -> u32 {
    let events = EVENTS.iter().take(vector_length.into());
    cpuid::mask(events.map(|&(_, event)| !available(event)))
}

pub fn advertise(
    leaves: &mut Vec<Leaf>,
    version: Version,
    inventory: Inventory,
    countable: impl Fn(Event) -> bool,
) {
    if version.has_capabilities() {
        cpuid::entry(leaves, cpuid::FEATURES).ecx |= cpuid::PDCM;
    }

    let Inventory { general, fixed, width, .. } = inventory;
    let selective = version.lists_fixed_counters();
    let fixed = cpuid::mask(fixed.iter().map(|&event| !selective || countable(event)));

    let leaf = cpuid::entry(leaves, cpuid::ARCH_PERFMON);
    leaf.eax = PerfmonEax::new()
        .with_version(version as u8)
        .with_counters(general)
        .with_width(width)
        .with_vector_length(version.events())
        .into();
    leaf.ebx = hidden_events(version.events(), countable);
    leaf.ecx = if selective { fixed } else { 0 };
    leaf.edx = PerfmonEdx::new()
        .with_contiguous_fixed(fixed.trailing_ones())
        .with_fixed_width(if version >= Version::V2 { width } else { 0 })
        .with_any_thread_deprecated(selective)
        .into();
}
