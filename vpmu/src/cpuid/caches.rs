//! The host's caches, in the leaves where the shown vendor's code looks for them.
//!
//! Intel lists them in leaf 4, and AMD in leaves 0x80000005 and 0x80000006. Each leaves the other's
//! zero, and an older KVM has no 0x80000005 on either. Kernels and C libraries divide by the
//! fields.

use super::{EXT_CACHE_TOPOLOGY, Leaf, edit, entry, get, vendor};
use crate::Vendor;

const DESCRIPTORS: u32 = 2;
const PARAMETERS: u32 = 4;
const EXT_L1: u32 = 0x8000_0005;
const EXT_L2_L3: u32 = 0x8000_0006;

/// In [`DESCRIPTORS`] EAX: one round, whose only descriptor says to ask [`PARAMETERS`].
const SEE_PARAMETERS: u32 = 0xff01;
/// In [`PARAMETERS`] EAX.
const SELF_INITIALIZING: u32 = 1 << 8;
/// In [`EXT_L1`] EAX and EBX: two fully associative TLBs of 64 entries.
const L1_TLBS: u32 = 0xff40_ff40;
/// The code that [`EXT_L2_L3`] has for each number of ways.
const WAY_CODES: [(u32, u32); 8] =
    [(1, 1), (2, 2), (4, 4), (6, 8), (8, 16), (0xa, 32), (0xc, 64), (0xe, 128)];

/// The level and type of a cache, as the low byte of EAX in [`PARAMETERS`].
const L1_DATA: u32 = 0x21;
const L1_CODE: u32 = 0x22;
const L2: u32 = 0x43;
const L3: u32 = 0x63;

const KIB: u32 = 1024;
const L3_UNIT: u32 = 512 * KIB;

/// No field is zero.
#[derive(Clone, Copy)]
struct Cache {
    bytes: u32,
    ways: u32,
    line: u32,
}

/// Call it while `leaves` still have the host's vendor.
pub(super) fn describe(leaves: &mut Vec<Leaf>, shown: Vendor) {
    let find = |kind| Cache::listed(leaves, kind).or_else(|| Cache::extended(leaves, kind));
    let or_usual = |kind, kib| find(kind).unwrap_or(Cache { bytes: kib * KIB, ways: 8, line: 64 });
    let (data, code, l2) = (or_usual(L1_DATA, 32), or_usual(L1_CODE, 32), or_usual(L2, 512));
    let l3 = find(L3);
    if vendor(leaves) != shown {
        for function in [DESCRIPTORS, PARAMETERS, EXT_L1, EXT_L2_L3] {
            edit(leaves, function, Leaf::clear);
        }
    }
    if get(leaves, EXT_L2_L3).ecx == 0 {
        let leaf = entry(leaves, EXT_L2_L3);
        leaf.ecx = l2.as_l2();
        leaf.edx = if shown == Vendor::Amd { l3.map_or(0, Cache::as_l3) } else { 0 };
    }
    match shown {
        Vendor::Amd if get(leaves, EXT_L1).edx == 0 => {
            let leaf = entry(leaves, EXT_L1);
            [leaf.eax, leaf.ebx] = [L1_TLBS; 2];
            [leaf.ecx, leaf.edx] = [data, code].map(Cache::as_l1);
        }
        Vendor::Intel if get(leaves, PARAMETERS).eax == 0 => {
            entry(leaves, DESCRIPTORS).eax = SEE_PARAMETERS;
            entry(leaves, PARAMETERS);
            leaves.retain(|leaf| leaf.function != PARAMETERS);
            let caches = [(L1_DATA, data), (L1_CODE, code), (L2, l2)];
            let caches = caches.into_iter().chain(l3.map(|cache| (L3, cache)));
            leaves.extend((0..).zip(caches).map(|(index, (kind, it))| it.as_listed(kind, index)));
        }
        _ => {}
    }
}

impl Cache {
    fn new(bytes: u32, ways: u32, line: u32) -> Option<Self> {
        let is_sane = ways > 0 && (1..=0xff).contains(&line) && bytes >= KIB.max(ways * line);
        is_sane.then_some(Self { bytes, ways, line })
    }

    /// From Intel's list, or from AMD's newer one, which has the same form.
    fn listed(leaves: &[Leaf], kind: u32) -> Option<Self> {
        let is_list = |leaf: &&Leaf| matches!(leaf.function, PARAMETERS | EXT_CACHE_TOPOLOGY);
        let leaf = leaves.iter().filter(is_list).find(|leaf| leaf.eax & 0xff == kind)?;
        let [ways, partitions, line] =
            [leaf.ebx >> 22, leaf.ebx >> 12 & 0x3ff, leaf.ebx & 0xfff].map(|field| field + 1);
        let bytes = (ways * partitions).checked_mul(line)?.checked_mul(leaf.ecx.checked_add(1)?)?;
        Self::new(bytes, ways, line)
    }

    fn extended(leaves: &[Leaf], kind: u32) -> Option<Self> {
        let inner = |it: u32| Self::new((it >> 24) * KIB, it >> 16 & 0xff, it & 0xff);
        // Some codes only refer to the list.
        let outer = |it: u32, bytes| {
            let known = WAY_CODES.iter().find(|(code, _)| *code == it >> 12 & 0xf);
            Self::new(bytes, known.map_or(16, |&(_, ways)| ways), it & 0xff)
        };
        let (l1, Leaf { ecx: l2, edx: l3, .. }) = (get(leaves, EXT_L1), get(leaves, EXT_L2_L3));
        match kind {
            L1_DATA => inner(l1.ecx),
            L1_CODE => inner(l1.edx),
            L2 => outer(l2, (l2 >> 16) * KIB),
            _ => outer(l3, (l3 >> 18).checked_mul(L3_UNIT)?),
        }
    }

    fn as_listed(self, kind: u32, index: u32) -> Leaf {
        let (eax, ebx) = (kind | SELF_INITIALIZING, (self.ways - 1) << 22 | (self.line - 1));
        let sets = self.bytes / (self.ways * self.line);
        Leaf { function: PARAMETERS, index, eax, ebx, ecx: sets - 1, edx: 0 }
    }

    /// Linux looks the ways up among the codes, which works for a power of two up to 8.
    fn as_l1(self) -> u32 {
        let ways = 1 << self.ways.min(8).ilog2();
        (self.bytes / KIB).min(0xff) << 24 | ways << 16 | self.lines()
    }

    fn as_l2(self) -> u32 {
        (self.bytes / KIB).min(0xffff) << 16 | self.way_code() << 12 | self.lines()
    }

    fn as_l3(self) -> u32 {
        self.bytes.div_ceil(L3_UNIT) << 18 | self.way_code() << 12 | self.lines()
    }

    /// One line to a tag, and its size.
    fn lines(self) -> u32 {
        1 << 8 | self.line
    }

    /// Rounds down.
    fn way_code(self) -> u32 {
        WAY_CODES.iter().rfind(|(_, ways)| *ways <= self.ways).map_or(1, |&(code, _)| code)
    }
}
