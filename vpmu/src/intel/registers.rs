//! Addresses and layouts, from SDM volume 4, "Architectural MSRs".

use std::ops::Range;

use bitfield_struct::bitfield;

use super::{MAX_FIXED, MAX_GENERAL};

const fn block(first: u32, count: u8) -> Range<u32> {
    first..first + count as u32
}

pub const IA32_PMC: Range<u32> = block(0xc1, MAX_GENERAL);
pub const IA32_PERFEVTSEL: Range<u32> = block(0x186, MAX_GENERAL);
pub const IA32_DEBUGCTL: u32 = 0x1d9;
pub const IA32_FIXED_CTR: Range<u32> = block(0x309, MAX_FIXED);
pub const PERF_METRICS: u32 = 0x329;
pub const IA32_PERF_CAPABILITIES: u32 = 0x345;
pub const IA32_FIXED_CTR_CTRL: u32 = 0x38d;
pub const IA32_PERF_GLOBAL_STATUS: u32 = 0x38e;
pub const IA32_PERF_GLOBAL_CTRL: u32 = 0x38f;
/// Called IA32_PERF_GLOBAL_OVF_CTRL before version 4.
pub const IA32_PERF_GLOBAL_STATUS_RESET: u32 = 0x390;
pub const IA32_PERF_GLOBAL_STATUS_SET: u32 = 0x391;
pub const IA32_PERF_GLOBAL_INUSE: u32 = 0x392;
pub const IA32_PEBS_ENABLE: u32 = 0x3f1;
pub const IA32_A_PMC: Range<u32> = block(0x4c1, MAX_GENERAL);
pub const IA32_DS_AREA: u32 = 0x600;

/// Every MSR that a model answers for, if only with a fault.
pub const MSRS: [Range<u32>; 10] = [
    // These two come first: every version has them.
    IA32_PMC,
    IA32_PERFEVTSEL,
    block(IA32_DEBUGCTL, 1),
    IA32_FIXED_CTR,
    block(PERF_METRICS, 1),
    block(IA32_PERF_CAPABILITIES, 1),
    IA32_FIXED_CTR_CTRL..IA32_PERF_GLOBAL_INUSE + 1,
    block(IA32_PEBS_ENABLE, 1),
    IA32_A_PMC,
    block(IA32_DS_AREA, 1),
];

/// IA32_PERFEVTSELx.
#[bitfield(u64)]
pub struct PerfEvtSel {
    pub event_select: u8,
    umask: u8,
    pub usr: bool,
    pub os: bool,
    edge: bool,
    pc: bool,
    pub int: bool,
    pub any_thread: bool,
    pub en: bool,
    inv: bool,
    cmask: u8,
    pub reserved: u32,
}

/// One counter's four bits of IA32_FIXED_CTR_CTRL.
#[bitfield(u8)]
pub struct FixedCtrl {
    pub os: bool,
    pub usr: bool,
    pub any_thread: bool,
    pub pmi: bool,
    #[bits(4)]
    __: u8,
}

impl FixedCtrl {
    pub const BITS: usize = 4;

    pub fn of(register: u64, counter: usize) -> Self {
        Self::from_bits((register >> (Self::BITS * counter) & 0xf) as u8)
    }
}

/// IA32_PERF_GLOBAL_STATUS. The control, reset, set and in-use registers share its low 48 bits.
#[bitfield(u64)]
pub struct GlobalStatus {
    /// A bit for each general counter, then from bit 32 a bit for each fixed one.
    #[bits(48)]
    pub counters: u64,
    #[bits(10)]
    __: u16,
    pub lbr_frz: bool,
    pub ctr_frz: bool,
    pub asci: bool,
    pub ovf_uncore: bool,
    pub ovf_buf: bool,
    pub cond_chgd: bool,
}

/// Where fixed counter 0 is in the global registers.
pub const FIRST_FIXED_BIT: usize = 32;

/// In IA32_PERF_GLOBAL_INUSE: some counter has its interrupt on.
pub const PMI_IN_USE: u64 = 1 << 63;

/// IA32_DEBUGCTL, without the bits that need features which CPUID hides.
#[bitfield(u64)]
pub struct DebugCtl {
    pub lbr: bool,
    pub btf: bool,
    #[bits(4)]
    __: u8,
    pub tr: bool,
    #[bits(4)]
    __: u8,
    pub freeze_lbrs_on_pmi: bool,
    pub freeze_perfmon_on_pmi: bool,
    __: bool,
    pub freeze_while_smm: bool,
    #[bits(49)]
    __: u64,
}

/// IA32_PERF_CAPABILITIES.
#[bitfield(u64)]
pub struct PerfCapabilities {
    /// The LBR and PEBS formats.
    #[bits(12)]
    __: u16,
    pub smm_freeze: bool,
    pub fw_write: bool,
    #[bits(50)]
    __: u64,
}
