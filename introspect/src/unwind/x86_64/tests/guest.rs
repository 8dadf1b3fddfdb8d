//! A made-up kernel: a page of code, ORC tables and two stacks.

use std::cell::Cell;

use crate::memory::{VirtAddr, VirtualMemory};
use crate::unwind::rules::{Orc, SpecialCode};
use crate::unwind::x86_64::orc::Layout;
use crate::unwind::x86_64::{End, KernelWalker, Registers};
use crate::unwind::{Code, Frame, OrcTables, Rules};

pub const BIAS: u64 = 0x1e0_0000;
pub const TEXT: u64 = 0xffff_ffff_8100_0000 + BIAS;
pub const TABLES: u64 = TEXT + PAGE;
pub const IRQ_STACK: u64 = 0xffff_c900_0000_0000;
pub const STACK: u64 = IRQ_STACK + 0x10_0000;
pub const PAGE: u64 = 0x1000;

/// An entry's `sp_offset`, `bp_offset` and fields.
pub type Entry = (i16, i16, u16);
/// A frame's address, and whether it is a return address.
pub type Seen = (u64, bool);

/// The start of function `n`. Each takes 0x100 bytes.
pub fn start(n: u64) -> u64 {
    TEXT + n * 0x100
}

/// An address in function `n`, after a call.
pub fn within(n: u64) -> u64 {
    start(n) + 0x20
}

pub fn at(ip: u64, sp: u64, bp: u64) -> Registers {
    let mut registers = Registers { ip, ..Registers::default() };
    registers.general[Registers::SP] = sp;
    registers.general[Registers::BP] = bp;
    registers
}

pub fn encode((sp_offset, bp_offset, fields): Entry) -> Vec<u8> {
    [sp_offset.to_le_bytes(), bp_offset.to_le_bytes(), fields.to_le_bytes()].concat()
}

pub struct Guest {
    pub rules: Rules,
    pub reads: Cell<usize>,
    regions: Vec<(u64, Vec<u8>)>,
}

impl Guest {
    pub fn with_frame_pointers() -> Self {
        let code = 0xffff_ffff_8000_0000..u64::MAX;
        let rules =
            Rules { os: crate::os::OsKind::Linux, code, orc: None, places: SpecialCode::default() };
        let regions = [(TEXT, 0xcc), (TABLES, 0), (IRQ_STACK, 0), (STACK, 0)];
        let regions = regions.map(|(start, fill)| (start, vec![fill; 0x1000])).into();
        let mut guest = Self { rules, reads: Cell::new(0), regions };
        for n in 0..16 {
            guest.write(within(n) - 5, &[0xe8, 0, 0, 0, 0]);
        }
        guest
    }

    /// Gives function `n` the `n`th entry.
    pub fn with_orc(layout: Layout, entries: &[Entry]) -> Self {
        let mut guest = Self::with_frame_pointers();
        let OrcTables { ips, entries, count } = guest.write_tables(TABLES, entries);
        let linked = |address: VirtAddr| VirtAddr(address.0 - BIAS);
        guest.rules.orc = Some(Orc { layout, ips: linked(ips), entries: linked(entries), count });
        guest
    }

    pub fn write_tables(&mut self, ips: u64, entries: &[Entry]) -> OrcTables {
        for (n, &entry) in (0..).zip(entries) {
            let slot = ips + 4 * n;
            self.write(slot, &start(n).wrapping_sub(slot).to_le_bytes()[..4]);
            self.write(ips + 0x100 + 6 * n, &encode(entry));
        }
        let count = entries.len().try_into().unwrap();
        OrcTables { ips: VirtAddr(ips), entries: VirtAddr(ips + 0x100), count }
    }

    pub fn write(&mut self, at: u64, bytes: &[u8]) {
        let (start, region) = self.regions.iter_mut().find(|it| it.0 == at & !0xfff).unwrap();
        region[usize::try_from(at - *start).unwrap()..][..bytes.len()].copy_from_slice(bytes);
    }

    pub fn put(&mut self, at: u64, words: &[u64]) {
        self.write(at, &words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>());
    }

    pub fn put_iret(&mut self, at: u64, ip: u64, sp: u64) {
        let (cs, ss) = if sp >= IRQ_STACK { (0x10, 0x18) } else { (0x33, 0x2b) };
        self.put(at, &[ip, cs, 0x202, sp, ss]);
    }

    /// Each general register holds its place in the structure, from 100.
    pub fn put_pt_regs(&mut self, at: u64, ip: u64, sp: u64) {
        self.put(at, &(100..116).collect::<Vec<_>>());
        self.put_iret(at + 128, ip, sp);
    }

    pub fn walk(&self, from: Registers) -> (Vec<Seen>, End) {
        self.walk_with(&mut KernelWalker::new(&self.rules), from, |_| Code::Image)
    }

    pub fn walk_with(
        &self,
        walker: &mut KernelWalker,
        from: Registers,
        code: impl Fn(u64) -> Code,
    ) -> (Vec<Seen>, End) {
        let mut frames = Vec::new();
        let end = walker.walk(self, BIAS, &from, |frame: Frame| {
            frames.push((frame.address.0, frame.is_return));
            code(frame.address.0)
        });
        (frames, end)
    }
}

impl VirtualMemory for Guest {
    fn read(&self, at: VirtAddr, into: &mut [u8]) -> Option<()> {
        self.reads.set(self.reads.get() + 1);
        let (start, region) = self.regions.iter().find(|it| it.0 == at.0 & !0xfff)?;
        into.copy_from_slice(crate::bytes::slice_at(region, at.0 - start, into.len() as u64)?);
        Some(())
    }
}
