//! CPUID as recorded on real machines, cut down to the leaves that matter here. These are the bare
//! CPUs' values, of which KVM offers a subset.

use tprof_vpmu::cpuid::Leaf;

fn leaves(rows: &[(u32, [u32; 4])]) -> Vec<Leaf> {
    rows.iter()
        .map(|&(function, [eax, ebx, ecx, edx])| Leaf { function, index: 0, eax, ebx, ecx, edx })
        .collect()
}

/// Intel Pentium G4600 (Kaby Lake), from the dump in EXEgesis's CPUID tests.
pub fn kaby_lake() -> Vec<Leaf> {
    leaves(&[
        (0, [0x16, 0x756e_6547, 0x6c65_746e, 0x4965_6e69]),
        (1, [0x0009_06e9, 0x0010_0800, 0x4ffa_ebbf, 0xbfeb_fbff]),
        (7, [0, 0x0294_6687, 0, 0]),
        (0xa, [0x0730_0404, 0, 0, 0x603]),
        (0x14, [1, 0xf, 7, 0]),
        (0x8000_0000, [0x8000_0008, 0, 0, 0]),
        (0x8000_0001, [0, 0, 0x121, 0x2c10_0000]),
        (0x8000_0008, [0x3027, 0, 0, 0]),
    ])
}

/// AMD EPYC 9124 (Genoa), from InstLatx64's collection of dumps.
pub fn genoa() -> Vec<Leaf> {
    leaves(&[
        (0, [0x10, 0x6874_7541, 0x444d_4163, 0x6974_6e65]),
        (1, [0x00a1_0f11, 0x0020_0800, 0x7efa_320b, 0x178b_fbff]),
        (7, [1, 0xf1bf_97a9, 0x0041_5fce, 0x1000_0010]),
        (0x8000_0000, [0x8000_0028, 0x6874_7541, 0x444d_4163, 0x6974_6e65]),
        (0x8000_0001, [0x00a1_0f11, 0x4000_0000, 0x75c2_37ff, 0x2fd3_fbff]),
        (0x8000_0008, [0x3934, 0x79be_f25f, 0x601f, 0x0001_0007]),
        (0x8000_001b, [0xbff, 0, 0, 0]),
        (0x8000_0022, [7, 0x0004_4106, 8, 0]),
    ])
}

fn with_caches(mut leaves: Vec<Leaf>, function: u32, rows: [[u32; 4]; 4]) -> Vec<Leaf> {
    let leaf =
        |(index, [eax, ebx, ecx, edx]): (_, [_; 4])| Leaf { function, index, eax, ebx, ecx, edx };
    leaves.extend((0..).zip(rows).map(leaf));
    leaves
}

/// The caches of an Intel Core i5-1135G7, from the same collection: 48, 32, 1,280 and 8,192 KiB.
pub fn tiger_lake_caches() -> Vec<Leaf> {
    let rest = leaves(&[
        (0, [0x1b, 0x756e_6547, 0x6c65_746e, 0x4965_6e69]),
        (2, [0x00fe_ff01, 0xf0, 0, 0]),
        (0x8000_0000, [0x8000_0008, 0, 0, 0]),
        (0x8000_0005, [0; 4]),
        (0x8000_0006, [0, 0, 0x0100_7040, 0]),
    ]);
    let list = [
        [0x1c00_4121, 0x02c0_003f, 0x3f, 0],
        [0x1c00_4122, 0x01c0_003f, 0x3f, 0],
        [0x1c00_4143, 0x04c0_003f, 0x3ff, 0],
        [0x1c03_c163, 0x01c0_003f, 0x3fff, 4],
    ];
    with_caches(rest, 4, list)
}

/// Those of an AMD EPYC 9654: 32, 32 and 1,024 KiB, and 384 MiB of which a core reaches 32.
pub fn genoa_caches() -> Vec<Leaf> {
    let rest = leaves(&[
        (0, [0x10, 0x6874_7541, 0x444d_4163, 0x6974_6e65]),
        (4, [0; 4]),
        (0x8000_0000, [0x8000_0028, 0x6874_7541, 0x444d_4163, 0x6974_6e65]),
        (0x8000_0005, [0xff48_ff40, 0xff48_ff40, 0x2008_0140, 0x2008_0140]),
        (0x8000_0006, [0x5c00_2200, 0x6c00_4200, 0x0400_6140, 0x0c00_9140]),
    ]);
    let list = [
        [0x4121, 0x01c0_003f, 0x3f, 0],
        [0x4122, 0x01c0_003f, 0x3f, 0],
        [0x4143, 0x01c0_003f, 0x7ff, 2],
        [0x0003_c163, 0x03c0_003f, 0x7fff, 1],
    ];
    with_caches(rest, 0x8000_001d, list)
}

pub fn without(mut leaves: Vec<Leaf>, function: u32) -> Vec<Leaf> {
    leaves.retain(|leaf| leaf.function != function);
    leaves
}

/// What a guest would find: zeros for a leaf that is missing or above the highest.
pub fn query(leaves: &[Leaf], function: u32) -> [u32; 4] {
    let find = |function| leaves.iter().find(|leaf| leaf.function == function);
    let highest = find(function & 0x8000_0000).unwrap().eax;
    (if function <= highest { find(function) } else { None })
        .map_or([0; 4], |leaf| [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx])
}
