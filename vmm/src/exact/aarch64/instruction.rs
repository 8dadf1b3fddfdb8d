//! What stepping must know of an A64 instruction (Arm ARM, "A64 Instruction Set Encoding").

use tprof_introspect::memory::VirtAddr;

use crate::arch::aarch64::cpu::WFI;
use crate::{Flow, Operation};

pub(super) const LENGTH: u64 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Instruction(pub(super) u32);

/// What an instruction does with the IRQ mask.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum MaskUse {
    None,
    /// It copies it to this register.
    Reads(u8),
    Writes,
}

impl Instruction {
    fn is(self, mask: u32, bits: u32) -> bool {
        self.0 & mask == bits
    }

    /// `has_branched` says that it did not go straight on.
    pub(super) fn flow(self, has_branched: bool) -> Flow {
        match self.0 {
            _ if self.condition_target(VirtAddr(0)).is_some() => Flow::conditional(has_branched),
            _ if self.is(0xfc00_0000, 0x1400_0000) => Flow::Jump,
            _ if self.is(0xfc00_0000, 0x9400_0000) => Flow::Call,
            _ if self.is(0xffe0_001f, 0xd400_0001) => Flow::Enter,
            // By register, with or without authentication.
            word if self.is(0xfe1f_0000, 0xd61f_0000) => match word >> 21 & 7 {
                0 => Flow::Jump,
                1 => Flow::Call,
                2 => Flow::Return,
                _ => Flow::Leave,
            },
            _ => Flow::Straight,
        }
    }

    /// By the classes of "Loads and Stores". DC ZVA counts as a store, and tags are no memory.
    pub(super) fn operation(self) -> Operation {
        use Operation::{Load, LoadAndStore, Other, Prefetch, Store};
        let by_l_bit = if self.0 & 1 << 22 == 0 { Store } else { Load };
        let by_opc = if self.0 & 3 << 22 == 0 { Store } else { Load };
        let classes = [
            (0xffff_ffe0, 0xd50b_7420, Store),        // DC ZVA
            (0xff00_0000, 0xd800_0000, Prefetch),     // PRFM (literal)
            (0x3b00_0000, 0x1800_0000, Load),         // literal
            (0x3fa0_0000, 0x08a0_0000, LoadAndStore), // CAS
            (0xbfa0_0000, 0x0820_0000, LoadAndStore), // CASP
            (0x3f00_0000, 0x0800_0000, by_l_bit),     // exclusive and ordered
            (0xbe00_0000, 0x0c00_0000, by_l_bit),     // SIMD structures
            (0x3a00_0000, 0x2800_0000, by_l_bit),     // pairs
            (0x3f20_0c00, 0x1900_0000, by_opc),       // LDAPUR and STLUR
            (0x3be0_0c00, 0x19c0_0400, Store),        // SET
            (0x3b20_0c00, 0x1900_0400, LoadAndStore), // CPY
            (0x3f20_fc00, 0x3820_c000, Load),         // LDAPR
            (0x3f20_0c00, 0x3820_0000, LoadAndStore), // atomics
            (0xff20_0400, 0xf820_0400, Load),         // LDRAA and LDRAB
            (0xfec0_0000, 0xf880_0000, Prefetch),     // PRFM and PRFUM
            (0x3e00_0000, 0x3c00_0000, by_l_bit),     // a SIMD register
            (0x3e00_0000, 0x3800_0000, by_opc),       // a general register
        ];
        classes.into_iter().find(|&(mask, bits, _)| self.is(mask, bits)).map_or(Other, |it| it.2)
    }

    /// Where B.cond, CBZ, CBNZ, TBZ or TBNZ at `address` may lead.
    pub(super) fn condition_target(self, address: VirtAddr) -> Option<VirtAddr> {
        let bits = match self.0 {
            _ if self.is(0xff00_0000, 0x5400_0000) || self.is(0x7e00_0000, 0x3400_0000) => 19,
            _ if self.is(0x7e00_0000, 0x3600_0000) => 14,
            _ => return None,
        };
        let words = (self.0 << (27 - bits)).cast_signed() >> (32 - bits);
        Some(VirtAddr(address.0.wrapping_add_signed(4 * i64::from(words))))
    }

    pub(super) fn mask_use(self) -> MaskUse {
        // MSR DAIFSet and DAIFClr, with the I bit; and MSR DAIF.
        let is_msr = self.is(0xffff_f2df, 0xd503_42df) || self.is(0xffff_ffe0, 0xd51b_4220);
        match self.0 {
            word if self.is(0xffff_ffe0, 0xd53b_4220) => MaskUse::Reads(word.to_le_bytes()[0] & 31),
            _ if is_msr || self.flow(true) == Flow::Leave => MaskUse::Writes,
            _ => MaskUse::None,
        }
    }

    pub(super) fn is_wfi(self) -> bool {
        self.0 == WFI
    }

    /// YIELD or WFE.
    pub(super) fn spins(self) -> bool {
        matches!(self.0, 0xd503_203f | 0xd503_205f)
    }

    pub(super) fn is_exclusive_load(self) -> bool {
        self.is_exclusive() && self.0 & 1 << 22 != 0
    }

    pub(super) fn is_exclusive_store(self) -> bool {
        self.is_exclusive() && self.0 & 1 << 22 == 0
    }

    /// Of one register or a pair. A pair's encoding with a narrow size is CASP.
    fn is_exclusive(self) -> bool {
        self.is(0x3fa0_0000, 0x0800_0000) || self.is(0xbfa0_0000, 0x8820_0000)
    }
}
