use tprof_vpmu::cpuid::Leaf;

use crate::hosts::{genoa, genoa_caches, kaby_lake, query, tiger_lake_caches, without};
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

#[test]
fn an_intel_hosts_caches_are_where_amds_code_looks() {
    let leaves = shown("amd-15h", tiger_lake_caches());
    // Size, ways or their code, lines to a tag, and the line's size.
    assert_eq!(query(&leaves, 0x8000_0005)[2..], [0x3008_0140, 0x2008_0140]);
    assert_eq!(query(&leaves, 0x8000_0006)[2..], [1280 << 16 | 0x8140, 16 << 18 | 0x6140]);
    assert_eq!([2, 4].map(|function| query(&leaves, function)), [[0; 4]; 2]);
}

#[test]
fn an_amd_hosts_caches_are_where_intels_code_looks() {
    let kibs = |host| {
        let leaves = shown("intel", host);
        assert_eq!(query(&leaves, 2), [0xff01, 0, 0, 0]);
        let list = leaves.iter().filter(|leaf| leaf.function == 4);
        let bytes = |it: &Leaf| ((it.ebx >> 22) + 1) * ((it.ebx & 0xfff) + 1) * (it.ecx + 1);
        list.map(|it| (it.index, it.eax >> 5 & 7, bytes(it) >> 10)).collect::<Vec<_>>()
    };
    let with_l3 = |mib: u32| [(0, 1, 32), (1, 1, 32), (2, 2, 1024), (3, 3, mib << 10)];
    assert_eq!(kibs(genoa_caches()), with_l3(32));
    assert_eq!(kibs(without(genoa_caches(), 0x8000_001d)), with_l3(384));
}

#[test]
fn caches_that_kvm_leaves_out_are_filled_in_and_the_others_stay() {
    let (host, leaves) = (genoa_caches(), shown("amd-15h", without(genoa_caches(), 0x8000_0005)));
    assert_eq!(query(&leaves, 0x8000_0005)[2..], query(&host, 0x8000_0005)[2..]);
    assert_eq!(query(&leaves, 0x8000_0006), query(&host, 0x8000_0006));
    // With no word of any cache, there are still ways to divide by.
    assert_ne!(query(&shown("amd-15h", kaby_lake()), 0x8000_0005)[3] >> 16 & 0xff, 0);

    let (host, leaves) = (tiger_lake_caches(), shown("intel", tiger_lake_caches()));
    for function in [2, 4, 0x8000_0005, 0x8000_0006] {
        assert_eq!(query(&leaves, function), query(&host, function));
    }
}
