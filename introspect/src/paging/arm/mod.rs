//! Translates addresses as stage 1 of an Arm processor would at EL1 and EL0 (Arm ARM, "The AArch64
//! Virtual Memory System Architecture" and its AArch32 counterpart).
//!
//! There are two trees: TTBR0's maps the bottom of the address space and TTBR1's the top. The walk
//! ignores permissions and sets no access flag, so the guest cannot tell that it happened. It runs
//! on the vCPU thread for each sample, and so neither allocates nor locks.

mod long;
mod short;

use super::{TableFormat, Translate};
use crate::memory::{PhysAddr, PhysicalMemory, VirtAddr};
use long::{Granule, Output, Tree};

const SCTLR_M: u64 = 1 << 0;
const TCR_TBI0: u64 = 1 << 37;
const TCR_TBI1: u64 = 1 << 38;
const TCR_DS: u64 = 1 << 59;
const IPS_52_BITS: u64 = 0b110;
const TTBCR_EAE: u64 = 1 << 31;
/// The lowest bit of the ASID. With KPTI, Linux gives each process a pair: the odd one for EL0.
const TTBR_ODD_ASID: u64 = 1 << 48;
/// The address bit that chooses the tree in AArch64. It lies under the tag.
const UPPER_RANGE: u64 = 1 << 55;

/// Guest RAM seen through one set of Arm page tables.
pub type AddressSpace<'a, M> = super::AddressSpace<'a, M, Paging>;

/// One of AArch64's two ranges of addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Half {
    tree: Tree,
    ignores_top_byte: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Mode {
    Off { address_bits: u32 },
    Short(short::Tables),
    Lpae { lower: Tree, upper: Tree },
    AArch64 { lower: Half, upper: Half, has_odd_asid: bool },
}

/// A vCPU's translation regime and root tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Paging(Mode);

impl Paging {
    /// Decodes the EL1 registers of a 64-bit kernel.
    pub fn aarch64(sctlr: u64, tcr: u64, ttbr0: u64, ttbr1: u64) -> Self {
        if sctlr & SCTLR_M == 0 {
            return Self(Mode::Off { address_bits: 52 });
        }
        let half = |ttbr, size_offset: u32, granule, top_byte| {
            let output = match granule {
                Granule::K64 if field(tcr, 32, 3) == IPS_52_BITS => Output::Lpa,
                Granule::K4 | Granule::K16 if tcr & TCR_DS != 0 => Output::Lpa2,
                _ => Output::Plain,
            };
            // A processor may treat a size out of range as the nearest that it has.
            let bits = (64 - small_field(tcr, size_offset, 6)).clamp(17, 52);
            let tree = Tree::new(ttbr, bits, granule, output);
            Half { tree, ignores_top_byte: tcr & top_byte != 0 }
        };
        // TG0 and TG1 number the granules differently.
        let (k4, k16, k64) = (Granule::K4, Granule::K16, Granule::K64);
        let lower = [k4, k64, k16, k4][small_field(tcr, 14, 2) as usize];
        let upper = [k4, k16, k4, k64][small_field(tcr, 30, 2) as usize];
        Self(Mode::AArch64 {
            lower: half(ttbr0, 0, lower, TCR_TBI0),
            upper: half(ttbr1, 16, upper, TCR_TBI1),
            has_odd_asid: ttbr1 & TTBR_ODD_ASID != 0,
        })
    }

    /// Decodes the registers of a 32-bit kernel, with short descriptors or with LPAE.
    pub fn aarch32(sctlr: u64, ttbcr: u64, ttbr0: u64, ttbr1: u64) -> Self {
        let tree = |ttbr, size_offset| {
            Tree::new(ttbr, 32 - small_field(ttbcr, size_offset, 3), Granule::K4, Output::Plain)
        };
        Self(if sctlr & SCTLR_M == 0 {
            Mode::Off { address_bits: 32 }
        } else if ttbcr & TTBCR_EAE == 0 {
            Mode::Short(short::Tables::new(ttbcr, ttbr0, ttbr1))
        } else {
            Mode::Lpae { lower: tree(ttbr0, 0), upper: tree(ttbr1, 16) }
        })
    }

    /// TTBR0's table, which tells processes apart, without ASID and flags. Zero with the MMU off.
    pub fn root(&self) -> PhysAddr {
        match self.0 {
            Mode::Off { .. } => PhysAddr(0),
            Mode::Short(tables) => tables.lower,
            Mode::Lpae { lower, .. } | Mode::AArch64 { lower: Half { tree: lower, .. }, .. } => {
                lower.root
            }
        }
    }

    /// The same regime with another [root](Self::root), if it is AArch64's.
    pub fn with_root(&self, root: PhysAddr) -> Self {
        let mut paging = *self;
        if let Mode::AArch64 { lower, .. } = &mut paging.0 {
            lower.tree.root = root;
        }
        paging
    }

    /// How many low bits of a pointer into the lower (`user`) or upper range are its address.
    /// Pointer authentication keeps its code above them.
    pub fn address_bits(&self, user: bool) -> u32 {
        match self.0 {
            Mode::Off { address_bits } => address_bits,
            Mode::Short(_) | Mode::Lpae { .. } => 32,
            Mode::AArch64 { lower, upper, .. } => if user { lower } else { upper }.tree.bits,
        }
    }

    /// The whole kernel's tables, if these may be those of Linux's KPTI trampoline, which lie two
    /// pages before them (`TRAMP_SWAPPER_OFFSET`). A kernel without KPTI has odd ASIDs too, so ask
    /// only when these tables do not map the kernel.
    pub fn without_isolation(&self) -> Option<Self> {
        let Mode::AArch64 { lower, mut upper, has_odd_asid: true } = self.0 else { return None };
        upper.tree.root = upper.tree.root + (2 << upper.tree.granule.bits());
        Some(Self(Mode::AArch64 { lower, upper, has_odd_asid: false }))
    }

    /// The shape of TTBR1's tables, if they are AArch64's. It holds for RAM below 256 TiB.
    pub fn format(&self) -> Option<TableFormat> {
        let Mode::AArch64 { upper: Half { tree, .. }, .. } = self.0 else { return None };
        let (page, stride) = (tree.granule.bits(), tree.granule.bits() - 3);
        let shifts = (0..(tree.bits - page).div_ceil(stride)).rev().map(|it| page + it * stride);
        let levels = shifts.map(|it| it..tree.bits.min(it + stride)).collect();
        Some(TableFormat {
            root: tree.root.0,
            levels,
            frame: keep(u64::MAX, 47, page),
            large_page: (1, false),
        })
    }

    /// Where `address` leads, or `None` if it is unmapped or no address in this mode.
    pub fn translate(&self, memory: &impl PhysicalMemory, address: VirtAddr) -> Option<PhysAddr> {
        let VirtAddr(address) = address;
        match self.0 {
            Mode::Off { address_bits } => {
                (address >> address_bits == 0).then_some(PhysAddr(address))
            }
            Mode::AArch64 { lower, upper, .. } => {
                let (half, sign) =
                    if address & UPPER_RANGE == 0 { (lower, 0) } else { (upper, !0) };
                let checked = if half.ignores_top_byte { 56 } else { 64 } - half.tree.bits;
                let in_range = field(address ^ sign, half.tree.bits, checked) == 0;
                in_range.then(|| half.tree.walk(memory, address))?
            }
            _ if address > u32::MAX.into() => None,
            Mode::Short(tables) => tables.walk(memory, address),
            Mode::Lpae { lower, upper } => {
                // A tree of full size takes whatever the other leaves, and TTBR0's has first pick.
                let in_lower = address >> lower.bits == 0;
                let in_upper = (address ^ u64::from(u32::MAX)) >> upper.bits == 0;
                if in_upper && (upper.bits < 32 || !in_lower) {
                    upper.walk(memory, address)
                } else {
                    in_lower.then(|| lower.walk(memory, address))?
                }
            }
        }
    }
}

impl Translate for Paging {
    fn translate(&self, memory: &impl PhysicalMemory, address: VirtAddr) -> Option<PhysAddr> {
        self.translate(memory, address)
    }
}

/// The `width` bits of `value` from bit `lowest` up.
fn field(value: u64, lowest: u32, width: u32) -> u64 {
    value >> lowest & ((1 << width) - 1)
}

fn small_field(value: u64, lowest: u32, width: u32) -> u32 {
    u32::try_from(field(value, lowest, width)).unwrap_or(u32::MAX)
}

/// `value` with only bits `highest` down to `lowest` kept, as the manual writes `[47:12]`.
fn keep(value: u64, highest: u32, lowest: u32) -> u64 {
    field(value, lowest, highest + 1 - lowest) << lowest
}
