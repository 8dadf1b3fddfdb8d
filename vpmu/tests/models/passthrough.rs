use tprof_vpmu::PassthroughError::*;
use tprof_vpmu::cpuid::Leaf;
use tprof_vpmu::{Choice, Event, Filter, Passthrough, PassthroughError};

use crate::hosts::{genoa, kaby_lake, query, without};

fn host(text: &str) -> Passthrough {
    match text.parse() {
        Ok(Choice::Host(passthrough)) => passthrough,
        other => panic!("{text}: {other:?}"),
    }
}

fn edited(text: &str, mut leaves: Vec<Leaf>) -> Result<Vec<Leaf>, PassthroughError> {
    host(text).edit_cpuid(&mut leaves).map(|()| leaves)
}

/// Derived, not recorded: Genoa with PerfMonV2's leaf taken away.
fn older_amd() -> Vec<Leaf> {
    without(genoa(), 0x8000_0022)
}

#[test]
fn without_options_nothing_changes() {
    for leaves in [kaby_lake(), genoa(), older_amd()] {
        assert_eq!(host("host").filter(&leaves), None);
        assert_eq!(edited("host", leaves.clone()), Ok(leaves));
    }
}

#[test]
fn a_host_without_a_pmu_is_refused() {
    assert_eq!(edited("host", without(kaby_lake(), 0xa)), Err(NoPmu));
    assert_eq!(edited("host", without(genoa(), 0x8000_0001)), Err(NoPmu));
    assert_eq!(edited("host", Vec::new()), Err(NoPmu));
}

#[test]
fn counters_are_lowered() {
    let leaves = edited("host,counters=2", kaby_lake()).unwrap();
    assert_eq!(query(&leaves, 0xa), [0x0730_0204, 0, 0, 0x603]);
    let leaves = edited("host,counters=3", genoa()).unwrap();
    assert_eq!(query(&leaves, 0x8000_0022), [7, 0x0004_4103, 8, 0]);
    let leaves = edited("host,counters=4", older_amd()).unwrap();
    assert_eq!(query(&leaves, 0x8000_0001)[2], 0x7542_37ff);
}

#[test]
fn counters_that_the_host_cannot_give_are_refused() {
    let too_many = |asked, available| Err(TooManyCounters { asked, available });
    assert_eq!(edited("host,counters=5", kaby_lake()), too_many(5, 4));
    assert_eq!(edited("host,counters=7", genoa()), too_many(7, 6));
    assert_eq!(edited("host,counters=5", older_amd()), Err(InexpressibleCounters(5)));
}

#[test]
fn the_filter_is_in_the_hosts_encoding() {
    let filter = |events: &[u64], fixed_counters| Filter { events: events.into(), fixed_counters };
    let named = host("host,events=cycles+branches+r01c4");
    assert_eq!(named.filter(&kaby_lake()), Some(filter(&[0x3c, 0xc4, 0x1c4], 0b010)));
    assert_eq!(named.filter(&genoa()), Some(filter(&[0x76, 0xc2, 0x1c4], 0)));
    let raw = host("host,events=rc0+ref-cycles");
    assert_eq!(raw.filter(&kaby_lake()), Some(filter(&[0xc0, 0x13c], 0b101)));
}

#[test]
fn filtered_architectural_events_are_hidden() {
    let leaves = edited("host,events=cycles+rc4", kaby_lake()).unwrap();
    assert_eq!(query(&leaves, 0xa)[1], 0b101_1110);
}

#[test]
fn an_event_that_the_host_has_no_code_for_is_refused() {
    assert_eq!(edited("host,events=cache-misses", genoa()), Err(NoSuchEvent(Event::CacheMisses)));
    let amd_only = Event::Unknown(0x1_0000_00c0);
    assert_eq!(edited("host,events=r1000000c0", kaby_lake()), Err(NoSuchEvent(amd_only)));
}

#[test]
fn only_arm_can_do_without_general_counters() {
    assert_eq!(host("host,counters=0").counters(), Some(0));
    assert_eq!(host("host").counters(), None);
    assert_eq!(edited("host,counters=0", kaby_lake()), Err(NoCounters));
    assert_eq!(edited("host,counters=0", genoa()), Err(NoCounters));
}

#[test]
fn the_arm_allow_list_holds_event_numbers() {
    assert_eq!(host("host").arm_events(), Ok(None));
    let listed = host("host,events=cycles+instructions+r4004+branches").arm_events();
    assert_eq!(listed, Ok(Some(vec![0x11, 0x08, 0x4004, 0x21, 0x0c])));
    assert_eq!(host("host,events=slots").arm_events(), Err(NoSuchEvent(Event::Slots)));
    let too_wide = Event::Unknown(0x1_0000_0011);
    assert_eq!(host("host,events=r100000011").arm_events(), Err(NoSuchEvent(too_wide)));
}
