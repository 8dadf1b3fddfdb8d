use tprof_vpmu::cpuid::Leaf;

use crate::hosts::{genoa, kaby_lake, query};
use crate::*;

fn shown(model: &str, mut host: Vec<Leaf>) -> Vec<Leaf> {
    spec(model).edit_cpuid(&mut host, |_| true);
    host
}

#[test]
fn either_host_shows_the_models_vendor_and_signature() {
    for host in [kaby_lake, genoa] {
        for (model, like, signature) in [
            ("intel", kaby_lake(), 0x0006_0600),
            ("intel,cpu=6-0x9e", kaby_lake(), 0x0009_06e0),
            ("amd-10h", genoa(), 0x0010_0f20),
            ("amd-zen4", genoa(), 0x00a1_0f10),
        ] {
            let leaves = shown(model, host());
            for function in [0, 0x8000_0000] {
                assert_eq!(query(&leaves, function)[1..], query(&like, function)[1..], "{model}");
            }
            assert_eq!(query(&leaves, 1)[0], signature, "{model}");
        }
    }
}

#[test]
fn leaf_0xa_describes_each_version() {
    for (model, expected) in [
        ("intel-v1", [0x0728_0201, 0, 0, 0]),
        ("intel-v2,counters=3,width=32", [0x0720_0302, 0, 0, 0x403]),
        ("intel-v4", query(&kaby_lake(), 0xa)),
        ("intel-v5", [0x0830_0805, 0, 0xf, 0x8604]),
    ] {
        let mut host = genoa();
        host[0].eax = 7;
        let leaves = shown(model, host);
        assert_eq!(query(&leaves, 0xa), expected, "{model}");
        assert_eq!(query(&leaves, 1)[2] >> 15 & 1 == 1, model != "intel-v1", "{model}: PDCM");
    }
}

#[test]
fn exactly_the_uncountable_events_are_hidden() {
    use Event::*;
    let by_bit = [
        Cycles,
        Instructions,
        RefCycles,
        CacheReferences,
        CacheMisses,
        Branches,
        BranchMisses,
        Slots,
    ];
    for (bit, hidden) in by_bit.into_iter().enumerate() {
        for (model, vector) in [("intel-v4", 0x7f), ("intel-v5", 0xff)] {
            let mut leaves = genoa();
            spec(model).edit_cpuid(&mut leaves, |event| event != hidden);
            assert_eq!(query(&leaves, 0xa)[1], 1 << bit & vector, "{model} {hidden}");
        }
    }
}

#[test]
fn only_version_5_hides_fixed_counters() {
    for (model, expected) in [("intel-v4", [0, 0x603]), ("intel-v5", [0b0110, 0x8600])] {
        let mut leaves = genoa();
        spec(model).edit_cpuid(&mut leaves, |e| matches!(e, Event::Cycles | Event::RefCycles));
        assert_eq!(query(&leaves, 0xa)[2..], expected, "{model}");
    }
}

#[test]
fn amd_models_announce_their_counters() {
    for host in [kaby_lake, genoa] {
        for (model, extended, perfmon) in [
            ("amd-10h", 0, [0; 4]),
            ("amd-17h,counters=4", 0, [0; 4]),
            ("amd-19h", 1, [0; 4]),
            ("amd-zen4,counters=3", 1, [1, 3, 0, 0]),
        ] {
            let leaves = shown(model, host());
            assert_eq!(query(&leaves, 0x8000_0001)[2] >> 23 & 1, extended, "{model}");
            assert_eq!(query(&leaves, 0x8000_0022), perfmon, "{model}");
            assert_eq!(query(&leaves, 0xa), [0; 4], "{model}");
        }
    }
}

#[test]
fn nothing_promises_hardware_that_is_not_modelled() {
    for (model, host) in MODELS.iter().flat_map(|(m, ..)| [(m, kaby_lake()), (m, genoa())]) {
        let leaves = shown(model, host);
        for (name, function, register, mask) in [
            ("DTES64", 1, 2, 1 << 2),
            ("DS", 1, 3, 1 << 21),
            ("Processor Trace", 7, 1, 1 << 25),
            ("IBS", 0x8000_0001, 2, 1 << 10),
            ("northbridge and LLC counters", 0x8000_0001, 2, 1 << 24 | 1 << 28),
            ("IRPERF", 0x8000_0008, 1, 1 << 1),
            ("IBS features", 0x8000_001b, 0, !0),
            ("LbrV2", 0x8000_0022, 0, 0b110),
        ] {
            assert_eq!(query(&leaves, function)[register] & mask, 0, "{model}: {name}");
        }
    }
}

#[test]
fn hypercalls_and_virtualization_go_only_under_the_other_vendors_name() {
    const HYPERCALLS: u32 = 1 << 7 | 1 << 11 | 1 << 13;
    for (model, mut host, kept) in [
        ("intel", kaby_lake(), true),
        ("amd", kaby_lake(), false),
        ("intel", genoa(), false),
        ("amd", genoa(), true),
    ] {
        host.insert(0, Leaf { function: 0x4000_0001, eax: !0, ..Leaf::default() });
        let leaves = shown(model, host);
        assert_eq!(leaves[0].eax, if kept { !0 } else { !HYPERCALLS });
        let vmx = query(&leaves, 1)[2] & 1 << 5;
        let svm_and_topoext = query(&leaves, 0x8000_0001)[2] & (1 << 2 | 1 << 22);
        assert_eq!(vmx | svm_and_topoext != 0, kept);
    }
}
