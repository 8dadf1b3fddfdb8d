//! The state in which a 64-bit kernel starts: long mode, ring 0, interrupts off, flat segments.

use std::ops::Range;

use kvm_bindings::{kvm_dtable, kvm_regs, kvm_segment, kvm_sregs};
use kvm_ioctls::VcpuFd;
use zerocopy::IntoBytes;

use super::cpuid;
use super::layout::{self, PAGE};

pub(super) const CR0_PE: u64 = 1;
/// MP, ET and NE: there is an FPU, and it reports errors as exceptions.
const CR0_FPU: u64 = 1 << 1 | 1 << 4 | 1 << 5;
const CR0_PG: u64 = 1 << 31;
const CR4_PAE: u64 = 1 << 5;
const CR4_LA57: u64 = 1 << 12;
/// OSFXSR and OSXMMEXCPT: compilers assume that SSE is enabled.
const CR4_SSE: u64 = 1 << 9 | 1 << 10;
const EFER_LME_LMA: u64 = 1 << 8 | 1 << 10;
/// The bit of RFLAGS that is always set.
pub(super) const RFLAGS_FIXED: u64 = 1 << 1;

pub(super) const CODE_32_SELECTOR: u16 = 0x08;
pub(super) const CODE_SELECTOR: u16 = 0x10;
/// 64-bit code at 0x10 and data at 0x18, as Linux's boot protocol asks.
pub(super) const GDT: [u64; 4] =
    [0, 0x00cf_9b00_0000_ffff, 0x00af_9b00_0000_ffff, 0x00cf_9300_0000_ffff];

/// The entry point, and the state that it starts with.
pub(crate) struct Start {
    pub address: u64,
    /// Goes in RSI.
    pub argument: u64,
    pub has_fallback_idt: bool,
    /// The tables to start with if the CPU has five paging levels.
    pub five_level_root: Option<u64>,
}

/// The system registers of a new vCPU, with our GDT and its 64-bit segments loaded, and no IDT.
pub(super) fn flat_segments(vcpu: &VcpuFd) -> Result<kvm_sregs, kvm_ioctls::Error> {
    let flat = kvm_segment { limit: u32::MAX, present: 1, s: 1, g: 1, ..Default::default() };
    let data = kvm_segment { selector: 0x18, type_: 0x3, db: 1, ..flat };
    let mut sregs = vcpu.get_sregs()?;
    sregs.cs = kvm_segment { selector: CODE_SELECTOR, type_: 0xb, l: 1, ..flat };
    [sregs.ds, sregs.es, sregs.fs, sregs.gs, sregs.ss] = [data; 5];
    sregs.gdt = kvm_dtable { base: layout::GDT.0, limit: 31, ..Default::default() };
    sregs.idt = kvm_dtable::default();
    Ok(sregs)
}

pub(super) fn enter(vcpu: &VcpuFd, start: &Start) -> Result<(), kvm_ioctls::Error> {
    let mut sregs = flat_segments(vcpu)?;
    if start.has_fallback_idt {
        (sregs.idt.base, sregs.idt.limit) = (layout::FALLBACK_IDT.0, 0xff);
    }
    sregs.cr0 = CR0_PE | CR0_FPU | CR0_PG;
    sregs.cr3 = layout::PAGE_TABLES.start;
    sregs.cr4 = CR4_PAE | CR4_SSE;
    if let Some(root) = start.five_level_root
        && cpuid::has_five_levels(vcpu)?
    {
        (sregs.cr3, sregs.cr4) = (root, sregs.cr4 | CR4_LA57);
    }
    sregs.efer = EFER_LME_LMA;
    vcpu.set_sregs(&sregs)?;
    vcpu.set_regs(&kvm_regs {
        rip: start.address,
        rsi: start.argument,
        // As just after a call, so that the entry point may be a C function.
        rsp: layout::STACK_TOP - 8,
        rflags: RFLAGS_FIXED,
        ..Default::default()
    })
}

const PRESENT_WRITABLE: u64 = 0b11;
const LARGE: u64 = 1 << 7;
const LARGE_PAGE: u64 = 2 << 20;
const ENTRIES: usize = 512;

/// Four-level page tables, to be put at [`layout::PAGE_TABLES`].
pub(super) struct PageTables(Vec<[u64; ENTRIES]>);

impl PageTables {
    /// Maps the low 4 GiB to themselves.
    pub(super) fn identity() -> Self {
        let mut tables = Self(vec![[0; ENTRIES]]);
        tables.map(0..4 << 30, 0).expect("4 GiB take six tables");
        tables
    }

    /// Maps `range` to the RAM at `physical`. Fails if that takes too many tables.
    pub(super) fn map(&mut self, range: Range<u64>, physical: u64) -> Option<()> {
        let offset = physical.wrapping_sub(range.start);
        let mut page = range.start - range.start % PAGE;
        while page < range.end {
            let frame = page.wrapping_add(offset);
            let large = (page | frame).is_multiple_of(LARGE_PAGE) && range.end - page >= LARGE_PAGE;
            let (level, flags, size) = if large { (1, LARGE, LARGE_PAGE) } else { (0, 0, PAGE) };
            *self.entry(page, level)? = frame | flags | PRESENT_WRITABLE;
            page = page.saturating_add(size);
        }
        Some(())
    }

    /// Adds a root above the fourth level, and gives its address.
    pub(super) fn add_fifth_level(&mut self) -> Option<u64> {
        let root = self.add_table(0)? & !PRESENT_WRITABLE;
        self.0.last_mut()?[0] = layout::PAGE_TABLES.start | PRESENT_WRITABLE;
        Some(root)
    }

    /// The entry for `address` at `level`, where level 0 maps 4 KiB.
    fn entry(&mut self, address: u64, level: u32) -> Option<&mut u64> {
        let index = |level: u32| (address >> (12 + 9 * level) & 511) as usize;
        let mut table = 0;
        for above in (level + 1..4).rev() {
            let mut entry = self.0[table][index(above)];
            if entry == 0 || entry & LARGE != 0 {
                entry = self.add_table(entry)?;
                self.0[table][index(above)] = entry;
            }
            table = usize::try_from((entry - layout::PAGE_TABLES.start) / PAGE).ok()?;
        }
        Some(&mut self.0[table][index(level)])
    }

    /// Adds a table that maps what `replaced`, an empty entry or a large page, did.
    fn add_table(&mut self, replaced: u64) -> Option<u64> {
        let address = layout::PAGE_TABLES.start + self.0.len() as u64 * PAGE;
        let part = |n: usize| if replaced == 0 { 0 } else { (replaced & !LARGE) + n as u64 * PAGE };
        self.0.push(std::array::from_fn(part));
        layout::PAGE_TABLES.contains(&address).then_some(address | PRESENT_WRITABLE)
    }

    pub(super) fn as_bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }
}
