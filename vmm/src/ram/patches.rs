//! The bytes of the guest's code that we have replaced, and what the guest had there.
//!
//! Any vCPU's thread reads the table while it samples, so it takes no lock. One thread at a time
//! may change it. A slot is never freed.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use tprof_introspect::memory::{PhysAddr, PhysicalMemory};

use super::Ram;

/// The most addresses. The table is never more than half full.
pub(crate) const MAX_PATCHES: usize = 1 << 17;
const SLOTS: usize = 2 * MAX_PATCHES;
const VACANT: u64 = 0;
/// A slot holds the patch in its low bits, and above them one more than its address.
const PATCH_BITS: u32 = 16;

/// One replaced byte. Once it has been undone, the two are equal.
#[derive(Clone, Copy)]
struct Patch {
    original: u8,
    replacement: u8,
}

#[derive(Debug)]
pub(super) struct Patches {
    slots: Box<[AtomicU64]>,
    /// These three let nearly every read skip the slots.
    lowest: AtomicU64,
    highest: AtomicU64,
    is_replacement: [AtomicBool; 256],
}

impl Patches {
    fn new() -> Self {
        Self {
            slots: std::iter::repeat_with(AtomicU64::default).take(SLOTS).collect(),
            lowest: AtomicU64::new(u64::MAX),
            highest: AtomicU64::new(0),
            is_replacement: std::array::from_fn(|_| AtomicBool::new(false)),
        }
    }

    /// The slot that `physical` has, or would get.
    fn slot(&self, physical: PhysAddr) -> Option<&AtomicU64> {
        let hash = physical.0.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - SLOTS.ilog2());
        let (before, from) = self.slots.split_at(usize::try_from(hash).ok()?);
        from.iter().chain(before).find(|slot| match slot.load(SeqCst) {
            VACANT => true,
            held => held >> PATCH_BITS == physical.0 + 1,
        })
    }

    fn get(&self, physical: PhysAddr) -> Option<Patch> {
        let held = self.slot(physical)?.load(SeqCst);
        let [original, replacement, ..] = held.to_le_bytes();
        (held >> PATCH_BITS == physical.0 + 1).then_some(Patch { original, replacement })
    }

    fn put(&self, physical: PhysAddr, patch: Patch) -> Option<()> {
        self.lowest.fetch_min(physical.0, SeqCst);
        self.highest.fetch_max(physical.0, SeqCst);
        if patch.replacement != patch.original {
            self.is_replacement[usize::from(patch.replacement)].store(true, SeqCst);
        }
        let bytes = u16::from_le_bytes([patch.original, patch.replacement]);
        self.slot(physical)?.store((physical.0 + 1) << PATCH_BITS | u64::from(bytes), SeqCst);
        Some(())
    }
}

impl Ram {
    fn raw_byte(&self, physical: PhysAddr) -> Option<u8> {
        let mut byte = [0];
        self.read_raw(physical, &mut byte).map(|()| byte[0])
    }

    /// The patch that was made at `physical` and has not been undone.
    fn patch_record(&self, physical: PhysAddr) -> Option<Patch> {
        self.0.patches.get()?.get(physical).filter(|it| it.replacement != it.original)
    }

    /// Replaces one byte.
    pub(crate) fn patch(&self, physical: PhysAddr, replacement: u8) -> Option<()> {
        let mut original = [0];
        self.read(physical, &mut original)?;
        let patch = Patch { original: original[0], replacement };
        self.0.patches.get_or_init(Patches::new).put(physical, patch)?;
        self.write(physical, &[replacement])
    }

    /// Puts the guest's byte back, unless it has written another since.
    pub(crate) fn unpatch(&self, physical: PhysAddr) -> Option<()> {
        let Patch { original, replacement } = self.patch_record(physical)?;
        if self.raw_byte(physical)? == replacement {
            self.write(physical, &[original])?;
        }
        self.0.patches.get()?.put(physical, Patch { original, replacement: original })
    }

    /// Our byte, if `physical` holds one.
    pub(crate) fn patch_at(&self, physical: PhysAddr) -> Option<u8> {
        let ours = self.patch_record(physical)?.replacement;
        (self.raw_byte(physical)? == ours).then_some(ours)
    }

    /// Whether the guest has written over a patch.
    pub(crate) fn has_lost_patch(&self, physical: PhysAddr) -> bool {
        self.patch_record(physical).is_some() && self.patch_at(physical).is_none()
    }

    /// Turns `bytes`, which were read from `at`, into the guest's own.
    #[inline]
    pub(super) fn hide_patches(&self, at: PhysAddr, bytes: &mut [u8]) {
        if let Some(patches) = self.0.patches.get()
            && at.0 <= patches.highest.load(SeqCst)
            && at.0 + bytes.len() as u64 > patches.lowest.load(SeqCst)
        {
            self.hide(patches, at, bytes);
        }
    }

    #[inline(never)]
    fn hide(&self, patches: &Patches, at: PhysAddr, bytes: &mut [u8]) {
        for (physical, byte) in (at.0..).map(PhysAddr).zip(bytes) {
            if !patches.is_replacement[usize::from(*byte)].load(SeqCst) {
                continue;
            }
            match patches.get(physical) {
                None => {}
                Some(patch) if patch.replacement == *byte => *byte = patch.original,
                // It may have been undone only since it was read.
                Some(_) => *byte = self.raw_byte(physical).unwrap_or(*byte),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_sees_what_the_guest_wrote_last() {
        let (ram, at) = (Ram::new(4096).unwrap(), PhysAddr(0));
        let word = || {
            let mut word = [0; 8];
            ram.read(at, &mut word).map(|()| word)
        };
        ram.write(at, b"abcdefgX").unwrap();
        ram.patch(at, b'X').and(ram.patch(at + 2, b'X')).unwrap();
        assert_eq!((word(), ram.raw_byte(at)), (Some(*b"abcdefgX"), Some(b'X')));

        ram.write(at + 2, b"C").unwrap();
        assert_eq!([0, 1, 2].map(|n| ram.has_lost_patch(at + n)), [false, false, true]);
        ram.unpatch(at).and(ram.unpatch(at + 2)).unwrap();
        assert_eq!((word(), ram.raw_byte(at)), (Some(*b"abCdefgX"), Some(b'a')));

        ram.write(at, b"X").unwrap();
        assert_eq!(word(), Some(*b"XbCdefgX"));
    }
}
