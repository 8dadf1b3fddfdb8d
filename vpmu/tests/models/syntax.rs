use tprof_vpmu::{Choice, Clock, Vendor};

use crate::*;

#[test]
fn a_spec_is_shown_in_one_canonical_form() {
    assert_eq!(spec("amd").to_string(), "amd-17h");
    let spec = spec("INTEL,Clock=Time,cpu=6-85,width=0x28,counters=4");
    assert_eq!(spec.to_string(), "intel-v4,width=40,cpu=0x6-0x55,clock=time");
    assert_eq!((spec.vendor(), spec.clock()), (Vendor::Intel, Some(Clock::Time)));
}

#[test]
fn a_choice_survives_serialization() {
    for text in [
        "none",
        "amd,clock=exact,skid=2,quirk=late-nmi,quirk=no-interrupts,seed=9",
        "host,counters=2,events=cycles+r1c4",
        "amd-zen4,counters=2,cpu=26-2",
        "armv8,counters=0,quirk=junk-at-reset",
        "host,counters=0",
    ] {
        let choice: Choice = text.parse().unwrap();
        let json = serde_json::to_string(&choice).unwrap();
        assert_eq!(serde_json::from_str::<Choice>(&json).unwrap(), choice);
    }
    assert!(serde_json::from_str::<Spec>(r#""intel,counters=200""#).is_err());
}

#[test]
fn a_mistake_is_refused_with_its_cure() {
    let many_events = format!("host,events=r1{}", "+r1".repeat(300));
    for (text, cure) in [
        ("", "use one of none, host, intel-v1"),
        ("hots", r#"did you mean "host"?"#),
        ("amd-zen", r#"did you mean "amd-zen4"?"#),
        ("none,counters=1", "takes no options"),
        ("intel,conters=2", r#"did you mean "counters"?"#),
        ("intel,", "use one of counters, width, cpu, rdpmc, clock"),
        ("intel,counters", "1 to 8"),
        ("intel,counters=0", "1 to 8"),
        ("intel,counters=258", "1 to 8"),
        ("intel,counters=2,counters=3", "given twice"),
        ("intel,width=64", "32 to 63"),
        ("intel,cpu=6", "FAMILY-MODEL"),
        ("intel,cpu=6-256", "model 0 to 255"),
        ("intel,clock=tiem", r#"did you mean "time"?"#),
        ("intel,skid=3", "needs clock=exact"),
        ("intel,clock=exact,skid=65536", "0 to 65535"),
        ("intel,quirk=late-nmi", "late-nmi needs an AMD model"),
        ("intel,quirk=junk-at-rest", r#"did you mean "junk-at-reset"?"#),
        ("intel,quirk=one-counter,quirk=firmware-counter", "one is left for the driver"),
        ("intel,counters=2,quirk=no-counters", "leave out counters="),
        ("armv8,counters=32", "0 to 31"),
        ("armv8,width=48", "32 or 64 on armv8"),
        ("armv7,cpu=6-85", "left out on Arm"),
        ("armv8,quirk=late-nmi", "needs an AMD model"),
        ("armv8,quirk=narrow-counters", "needs an Intel model"),
        ("armv8,counters=0,quirk=foreign-overflow", "one is left for the driver"),
        ("amd,counters=5", "4 or 6"),
        ("amd-10h,counters=6", "must be 4"),
        ("amd,width=40", "must be 48"),
        ("host,width=40", "use one of counters, events"),
        ("host,events=cycle", r#"did you mean "cycles"?"#),
        ("host,events=r5300c0", "only an event select and unit mask"),
        (&many_events, "at most 300"),
        (&"x".repeat(10_000), "at most 8192 bytes"),
    ] {
        let message = text.parse::<Choice>().unwrap_err().to_string();
        assert!(message.contains(cure), "{text}: {message}");
    }
}
