//! Reads and writes the guest's RAM by virtual address.
//!
//! Other vCPUs use it meanwhile. An access of up to eight bytes within a page is one volatile access
//! of the host, which is an x86 too and so orders them as the guest expects.
//!
//! A write to decoded code or to a watched address is declined, and then runs as a block of its own.

use std::ops::Range;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering::SeqCst};

use rustc_hash::{FxBuildHasher, FxHashMap};
use vm_memory::{VolatileMemory, VolatileSlice};

use super::paging::{self, Access, PAGE};
use super::tlb::{Page, Tlb};
use super::{Core, Exit};

/// Code is guarded in 64 lines a page.
const LINE: u64 = PAGE / 64;
const MAX_CODE_PAGES: usize = 3000;

/// A stretch of RAM.
#[derive(Clone, Copy, Debug)]
pub struct Bank<'m> {
    /// Its physical address, which is a page's.
    pub start: u64,
    /// Its contents.
    pub bytes: VolatileSlice<'m>,
}

/// The guards that writes have passed while those were lifted.
#[derive(Clone, Copy, Default)]
pub(super) struct Passed {
    pub(super) code: bool,
    pub(super) watch: bool,
}

pub(super) struct Memory<'m> {
    reads: Tlb<'m>,
    writes: Tlb<'m>,
    banks: Vec<Bank<'m>>,
    /// For each frame, the lines that hold a block which has run since the last flush.
    code_lines: FxHashMap<u64, u64>,
    watches: [Range<u64>; 2],
    /// `Some` while the guards are lifted.
    passed: Option<Passed>,
    has_written: bool,
}

impl<'m> Memory<'m> {
    pub(super) fn new(banks: Vec<Bank<'m>>) -> Self {
        Self {
            reads: Tlb::new(),
            writes: Tlb::new(),
            banks,
            code_lines: FxHashMap::with_capacity_and_hasher(MAX_CODE_PAGES, FxBuildHasher),
            watches: Default::default(),
            passed: None,
            has_written: false,
        }
    }

    pub(super) fn set_mode(&mut self, is_user: bool) {
        self.reads.set_mode(is_user);
        self.writes.set_mode(is_user);
    }

    pub(super) fn flush(&mut self) {
        self.reads.flush();
        self.writes.flush();
        self.code_lines.clear();
    }

    pub(super) fn watch(&mut self, ranges: &[Range<u64>; 2]) {
        if self.watches != *ranges {
            self.watches.clone_from(ranges);
            self.writes.flush();
        }
    }

    pub(super) fn take_has_written(&mut self) -> bool {
        // The next write must miss, to be noted.
        self.writes.flush();
        std::mem::take(&mut self.has_written)
    }

    pub(super) fn lift_guards(&mut self) {
        self.passed = Some(Passed::default());
    }

    pub(super) fn restore_guards(&mut self) -> Passed {
        self.passed.take().unwrap_or_default()
    }

    /// Whether it must be flushed before another block's code is guarded.
    pub(super) fn is_full(&self) -> bool {
        self.code_lines.len() + 2 > MAX_CODE_PAGES
    }

    /// Guards the `length` bytes of code at `physical`, which are in one page.
    pub(super) fn guard_code(&mut self, physical: u64, length: u64) {
        let guarded = self.code_lines.entry(physical & !(PAGE - 1)).or_default();
        if std::mem::replace(guarded, *guarded | lines(physical, length)) == 0 {
            self.writes.flush();
        }
    }

    /// Reads a word, if its page is in the TLB and holds all of it.
    #[inline(always)]
    pub(super) fn load_quickly(&self, address: u64, size: u8) -> Option<u64> {
        load(&self.reads.get(address, false)?.bytes, offset(address), size)
    }

    /// The same for a write.
    #[inline(always)]
    pub(super) fn store_quickly(&self, address: u64, size: u8, value: u64) -> Option<()> {
        store(&self.writes.get(address, false)?.bytes, offset(address), size, value)
    }

    #[inline]
    fn physical(&self, address: u64, length: u64) -> Option<VolatileSlice<'m>> {
        let bank = self.banks.iter().rfind(|bank| bank.start <= address)?;
        bank.bytes.subslice((address - bank.start) as usize, length as usize).ok()
    }

    fn is_watched(&self, address: u64, length: u64) -> bool {
        self.watches.iter().any(|it| address < it.end && it.start <= address + (length - 1))
    }

    /// Whether a write within one page may go ahead.
    fn may_write(&mut self, address: u64, length: u64, frame: u64) -> bool {
        let code = self.code_lines.get(&frame).is_some_and(|it| it & lines(address, length) != 0);
        let watch = self.is_watched(address, length);
        match &mut self.passed {
            Some(it) => *it = Passed { code: it.code | code, watch: it.watch | watch },
            None => return !(code || watch),
        }
        true
    }
}

impl<'m> Core<'m> {
    /// The page that holds `address`, by a walk, and whether a TLB may keep it.
    #[inline]
    pub(super) fn walk(&mut self, address: u64, access: Access) -> Option<(Page<'m>, bool)> {
        let read_entry = |at| load(&self.memory.physical(at, 8)?, 0, 8);
        match paging::translate(&self.state, address, access, read_entry) {
            Ok(it) => {
                let bytes = self.memory.physical(it.frame, PAGE)?;
                Some((Page { bytes, frame: it.frame }, it.may_be_cached))
            }
            Err(exit) => self.decline(exit),
        }
    }

    /// The `length` bytes at `address`, or those of them that are in its page. There is at least one.
    pub(super) fn span(
        &mut self,
        address: u64,
        length: u64,
        access: Access,
    ) -> Option<VolatileSlice<'m>> {
        let length = length.min(PAGE - address % PAGE);
        let page = match access {
            Access::Write => self.page_to_write(address, length)?,
            _ => self.page_to_read(address)?,
        };
        page.bytes.subslice(offset(address), length as usize).ok()
    }

    #[inline]
    fn page_to_read(&mut self, address: u64) -> Option<Page<'m>> {
        if let Some(&page) = self.memory.reads.get(address, false) {
            return Some(page);
        }
        let (page, may_be_cached) = self.walk(address, Access::Read)?;
        if may_be_cached {
            self.memory.reads.put(address, false, page);
        }
        Some(page)
    }

    #[inline]
    fn page_to_write(&mut self, address: u64, length: u64) -> Option<Page<'m>> {
        if let Some(&page) = self.memory.writes.get(address, false) {
            return Some(page);
        }
        let page = match self.memory.writes.get(address, true) {
            Some(&page) => page,
            None => {
                let ((page, may_be_cached), it) =
                    (self.walk(address, Access::Write)?, &mut self.memory);
                let is_guarded = it.code_lines.contains_key(&page.frame)
                    || it.is_watched(address & !(PAGE - 1), PAGE);
                if may_be_cached {
                    it.writes.put(address, is_guarded, page);
                }
                it.has_written = true;
                if !is_guarded {
                    return Some(page);
                }
                page
            }
        };
        match self.memory.may_write(address, length, page.frame) {
            true => Some(page),
            false => self.decline(Exit::Wrote),
        }
    }

    /// The parts in one page and the next of an operand of `length` bytes.
    fn spans(
        &mut self,
        address: u64,
        length: usize,
        access: Access,
    ) -> Option<(VolatileSlice<'m>, Option<VolatileSlice<'m>>)> {
        let first = self.span(address, length as u64, access)?;
        let rest = (length - first.len()) as u64;
        if rest == 0 {
            return Some((first, None));
        }
        Some((first, Some(self.span(address.checked_add(first.len() as u64)?, rest, access)?)))
    }

    pub(super) fn read(&mut self, address: u64, into: &mut [u8]) -> Option<()> {
        let (first, second) = self.spans(address, into.len(), Access::Read)?;
        first.copy_to(into);
        if let Some(second) = second {
            second.copy_to(&mut into[first.len()..]);
        }
        Some(())
    }

    /// Writes all of `bytes`, or none.
    pub(super) fn write(&mut self, address: u64, bytes: &[u8]) -> Option<()> {
        let (first, second) = self.spans(address, bytes.len(), Access::Write)?;
        first.copy_from(bytes);
        if let Some(second) = second {
            second.copy_from(&bytes[first.len()..]);
        }
        Some(())
    }

    #[inline(never)]
    pub(super) fn load(&mut self, address: u64, size: u8) -> Option<u64> {
        let page = self.page_to_read(address)?;
        load(&page.bytes, offset(address), size).or_else(|| {
            let mut word = [0; 8];
            self.read(address, &mut word[..size.into()]).map(|()| u64::from_le_bytes(word))
        })
    }

    #[inline(never)]
    pub(super) fn store(&mut self, address: u64, size: u8, value: u64) -> Option<()> {
        let span = self.span(address, size.into(), Access::Write)?;
        store(&span, 0, size, value)
            .or_else(|| self.write(address, &value.to_le_bytes()[..size.into()]))
    }

    /// Changes an aligned word atomically, and gives what it held.
    #[inline(never)]
    pub(super) fn update_atomically(
        &mut self,
        address: u64,
        size: u8,
        change: &dyn Fn(u64) -> u64,
    ) -> Option<u64> {
        let span = self.span(address, size.into(), Access::Write)?;
        macro_rules! update {
            ($atomic:ty) => {{
                let word = span.get_atomic_ref::<$atomic>(0).ok()?;
                let old = word.fetch_update(SeqCst, SeqCst, |it| Some(change(it.into()) as _));
                old.ok().map(u64::from)
            }};
        }
        match size {
            1 => update!(AtomicU8),
            2 => update!(AtomicU16),
            4 => update!(AtomicU32),
            _ => update!(AtomicU64),
        }
    }
}

#[inline(always)]
fn offset(address: u64) -> usize {
    (address % PAGE) as usize
}

/// One bit for each line of its page that the bytes at `address` touch.
fn lines(address: u64, length: u64) -> u64 {
    let [first, last] = [address, address + (length - 1)].map(|it| it % PAGE / LINE);
    u64::MAX << first & u64::MAX >> (63 - last)
}

#[inline(always)]
fn load(bytes: &VolatileSlice<'_>, offset: usize, size: u8) -> Option<u64> {
    Some(match size {
        1 => bytes.get_ref::<u8>(offset).ok()?.load().into(),
        2 => bytes.get_ref::<u16>(offset).ok()?.load().into(),
        4 => bytes.get_ref::<u32>(offset).ok()?.load().into(),
        _ => bytes.get_ref::<u64>(offset).ok()?.load(),
    })
}

#[inline(always)]
fn store(bytes: &VolatileSlice<'_>, offset: usize, size: u8, value: u64) -> Option<()> {
    match size {
        1 => bytes.get_ref(offset).ok()?.store(value as u8),
        2 => bytes.get_ref(offset).ok()?.store(value as u16),
        4 => bytes.get_ref(offset).ok()?.store(value as u32),
        _ => bytes.get_ref(offset).ok()?.store(value),
    }
    Some(())
}
