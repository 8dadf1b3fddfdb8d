//! The registers, named as in the Intel SDM.

use super::flags::{ARITHMETIC, Flags};

pub(super) const RAX: u8 = 0;
pub(super) const RCX: u8 = 1;
pub(super) const RDX: u8 = 2;
pub(super) const RBX: u8 = 3;
pub(super) const RSP: u8 = 4;
pub(super) const RBP: u8 = 5;
pub(super) const RSI: u8 = 6;
pub(super) const RDI: u8 = 7;
pub(super) const R11: u8 = 11;
/// These three follow the general registers, so that any address is a sum of registers.
pub(super) const ZERO: u8 = 16;
pub(super) const FS_BASE: u8 = 17;
pub(super) const GS_BASE: u8 = 18;

pub(super) const CS: usize = 1;
pub(super) const SS: usize = 2;

pub(super) const ALWAYS_SET: u64 = 1 << 1;
pub(super) const TF: u64 = 1 << 8;
pub(super) const IF: u64 = 1 << 9;
pub(super) const DF: u64 = 1 << 10;
pub(super) const IOPL: u64 = 3 << 12;
pub(super) const RF: u64 = 1 << 16;
pub(super) const AC: u64 = 1 << 18;

pub(super) const CR0_EM: u64 = 1 << 2;
pub(super) const CR0_TS: u64 = 1 << 3;
pub(super) const CR0_WP: u64 = 1 << 16;
const CR0_AM: u64 = 1 << 18;
pub(super) const CR4_TSD: u64 = 1 << 2;
pub(super) const CR4_OSFXSR: u64 = 1 << 9;
const CR4_LA57: u64 = 1 << 12;
pub(super) const CR4_FSGSBASE: u64 = 1 << 16;
pub(super) const CR4_OSXSAVE: u64 = 1 << 18;
pub(super) const CR4_SMEP: u64 = 1 << 20;
pub(super) const CR4_SMAP: u64 = 1 << 21;
pub(super) const CR4_PKE: u64 = 1 << 22;
/// CET, and all that has come since.
const CR4_UNKNOWN: u64 = u64::MAX << 23;
pub(super) const EFER_SCE: u64 = 1;
const EFER_LMA: u64 = 1 << 10;
pub(super) const EFER_NXE: u64 = 1 << 11;

/// The registers that no interpreted instruction changes.
#[derive(Clone, Copy, Debug, Default)]
#[expect(missing_docs, reason = "they are the manual's")]
pub struct Control {
    pub cr0: u64,
    pub cr2: u64,
    pub cr3: u64,
    pub cr4: u64,
    pub efer: u64,
}

/// The MSRs that interpreted instructions use. Only `kernel_gs_base` is ever changed.
#[derive(Clone, Copy, Debug, Default)]
#[expect(missing_docs, reason = "they are the manual's")]
pub struct Msrs {
    pub star: u64,
    pub lstar: u64,
    pub fmask: u64,
    pub kernel_gs_base: u64,
    /// `None` if the guest has no RDTSCP.
    pub tsc_aux: Option<u64>,
}

/// What interpreted instructions use of the state that XSAVE holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extended {
    /// Each YMM register's low and high half.
    pub vectors: [[u128; 2]; 16],
    /// One bit for each register whose ZMM part an instruction has cleared.
    pub cleared_zmm: u16,
    /// Which of the states are on.
    pub xcr0: u64,
    /// The rights of each protection key.
    pub pkru: u32,
}

/// A CPU in 64-bit mode.
#[derive(Clone, Debug)]
pub struct State {
    /// As many as a byte can name, so that no index needs a check.
    registers: [u64; 256],
    /// RIP.
    pub ip: u64,
    pub(super) flags: Flags,
    /// The rest of RFLAGS.
    pub(super) system_flags: u64,
    /// ES, CS, SS, DS, FS and GS. SYSCALL and SYSRET change CS and SS to flat segments.
    pub selectors: [u16; 6],
    /// The control registers.
    pub control: Control,
    /// `None` until it is needed.
    pub msrs: Option<Msrs>,
    /// `None` until it is needed.
    pub extended: Option<Extended>,
    /// The time-stamp counter, for the one instruction that has needed it.
    pub tsc: Option<u64>,
}

impl Default for State {
    fn default() -> Self {
        Self {
            registers: [0; 256],
            ip: 0,
            flags: Flags::from_rflags(0),
            system_flags: ALWAYS_SET,
            selectors: [0; 6],
            control: Control::default(),
            msrs: None,
            extended: None,
            tsc: None,
        }
    }
}

impl State {
    /// RAX to R15, in the order of their encodings.
    pub fn general(&self) -> [u64; 16] {
        std::array::from_fn(|index| self.registers[index])
    }

    /// Sets them.
    pub fn set_general(&mut self, general: [u64; 16]) {
        self.registers[..16].copy_from_slice(&general);
    }

    /// The bases of FS and GS.
    pub fn bases(&self) -> [u64; 2] {
        [self[FS_BASE], self[GS_BASE]]
    }

    /// Sets them.
    pub fn set_bases(&mut self, bases: [u64; 2]) {
        [self[FS_BASE], self[GS_BASE]] = bases;
    }

    /// RFLAGS.
    pub fn rflags(&self) -> u64 {
        self.system_flags | self.flags.to_rflags()
    }

    /// Sets it, without RF. That flag only holds back a breakpoint, for one instruction.
    pub fn set_rflags(&mut self, rflags: u64) {
        self.flags = Flags::from_rflags(rflags);
        self.system_flags = rflags & !(ARITHMETIC | RF) | ALWAYS_SET;
    }

    /// Whether it runs in ring 3.
    pub fn is_user(&self) -> bool {
        self.selectors[CS] & 3 != 0
    }

    pub(super) fn sp(&self) -> u64 {
        self[RSP]
    }

    /// Whether its mode is one that the interpreter follows.
    pub(super) fn is_supported(&self) -> bool {
        let Control { cr0, cr4, efer, .. } = self.control;
        let checks_alignment = self.is_user() && cr0 & CR0_AM != 0 && self.system_flags & AC != 0;
        matches!(self.selectors[CS] & 3, 0 | 3)
            && efer & EFER_LMA != 0
            && cr4 & CR4_UNKNOWN == 0
            && self.system_flags & TF == 0
            && !checks_alignment
    }

    /// How many levels its page tables have.
    #[inline(always)]
    pub(super) fn levels(&self) -> u32 {
        if self.control.cr4 & CR4_LA57 == 0 { 4 } else { 5 }
    }

    #[inline(always)]
    pub(super) fn is_canonical(&self, address: u64) -> bool {
        Self::is_always_canonical(address)
            || self.levels() == 5 && matches!(address.cast_signed() >> 56, 0 | -1)
    }

    /// Whether it is canonical with four levels, and so with five too.
    #[inline(always)]
    pub(super) fn is_always_canonical(address: u64) -> bool {
        matches!(address.cast_signed() >> 47, 0 | -1)
    }

    /// Writes a register's low `size` bytes. A write of four clears the rest.
    #[inline(always)]
    pub(super) fn write(&mut self, register: u8, size: u8, value: u64) {
        let kept = if size < 4 { self[register] & !mask(size) } else { 0 };
        self[register] = kept | value & mask(size);
    }
}

impl std::ops::Index<u8> for State {
    type Output = u64;

    #[inline(always)]
    fn index(&self, register: u8) -> &u64 {
        &self.registers[usize::from(register)]
    }
}

impl std::ops::IndexMut<u8> for State {
    #[inline(always)]
    fn index_mut(&mut self, register: u8) -> &mut u64 {
        &mut self.registers[usize::from(register)]
    }
}

/// The number of a word's bits that an operand of `size` bytes leaves unused.
#[inline(always)]
pub(super) fn unused_bits(size: u8) -> u32 {
    (64 - 8 * u32::from(size)) % 64
}

/// The bits of an operand of `size` bytes.
#[inline(always)]
pub(super) fn mask(size: u8) -> u64 {
    u64::MAX >> unused_bits(size)
}

/// The low `size` bytes of `value`, as a signed number.
#[inline(always)]
pub(super) fn signed(value: u64, size: u8) -> i64 {
    (value << unused_bits(size)).cast_signed() >> unused_bits(size)
}
