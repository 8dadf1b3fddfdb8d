//! Addresses and layouts, from APM volume 2, "Core Performance Event-Select Registers" and the
//! MSR cross-reference.

use std::ops::Range;

use bitfield_struct::bitfield;

pub const PERF_LEGACY_CTL: Range<u32> = 0xc001_0000..0xc001_0004;
pub const PERF_LEGACY_CTR: Range<u32> = 0xc001_0004..0xc001_0008;
/// PERF_CTL0, PERF_CTR0, PERF_CTL1 and so on.
pub const PERF_CTL_AND_CTR: Range<u32> = 0xc001_0200..0xc001_020c;
pub const PERF_CNTR_GLOBAL_STATUS: u32 = 0xc000_0300;
pub const PERF_CNTR_GLOBAL_CTL: u32 = 0xc000_0301;
pub const PERF_CNTR_GLOBAL_STATUS_CLR: u32 = 0xc000_0302;
pub const PERF_CNTR_GLOBAL_STATUS_SET: u32 = 0xc000_0303;

/// Every MSR that a model answers for, if only with a fault.
pub const MSRS: [Range<u32>; 3] = [
    PERF_CNTR_GLOBAL_STATUS..PERF_CNTR_GLOBAL_STATUS_SET + 1,
    PERF_LEGACY_CTL.start..PERF_LEGACY_CTR.end,
    PERF_CTL_AND_CTR,
];

/// PerfEvtSeln, also called PERF_CTL.
#[bitfield(u64)]
pub struct PerfEvtSel {
    pub event_select: u8,
    unit_mask: u8,
    pub usr: bool,
    pub os: bool,
    edge: bool,
    __: bool,
    pub int: bool,
    __: bool,
    pub en: bool,
    inv: bool,
    cnt_mask: u8,
    #[bits(4)]
    event_select_high: u8,
    #[bits(4)]
    __: u8,
    pub guest_only: bool,
    pub host_only: bool,
    #[bits(22)]
    __: u32,
}

impl PerfEvtSel {
    /// The bits that are not reserved.
    pub const DEFINED: u64 = 0x30f_ffd7_ffff;
}
