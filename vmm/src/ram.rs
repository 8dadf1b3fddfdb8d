//! The guest's RAM.
//!
//! The guest changes it at any moment, so it is only ever copied from and to: no Rust reference
//! points into it. Whoever reads it gets the guest's own code, without our patches.

#[cfg(target_arch = "x86_64")]
mod patches;

use std::sync::Arc;

use tprof_introspect::memory::{PhysAddr, PhysicalMemory};
use vm_memory::{
    Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion, VolatileMemory,
};

#[cfg(target_arch = "x86_64")]
pub(crate) use self::patches::MAX_PATCHES;
use crate::Error;
use crate::arch::ram_banks;
use crate::sys::memory::{populate, prefer_huge_pages};

/// The guest's RAM. Clones share it.
#[derive(Clone, Debug)]
pub struct Ram(Arc<Contents>);

#[derive(Debug)]
struct Contents {
    mmap: GuestMemoryMmap,
    #[cfg(target_arch = "x86_64")]
    patches: std::sync::OnceLock<patches::Patches>,
}

impl Ram {
    pub(crate) fn new(bytes: u64) -> Result<Self, Error> {
        let banks = ram_banks(bytes).map(|bank| {
            (GuestAddress(bank.start), usize::try_from(bank.end - bank.start).unwrap_or(usize::MAX))
        });
        let mmap = GuestMemoryMmap::from_ranges(&banks.collect::<Vec<_>>())
            .map_err(|cause| Error::NoMemory { bytes, cause: cause.to_string() })?;
        prefer_huge_pages(&mmap);
        Ok(Self(Arc::new(Contents {
            mmap,
            #[cfg(target_arch = "x86_64")]
            patches: Default::default(),
        })))
    }

    /// RAM that has all its pages already.
    pub fn populated(bytes: u64) -> Result<Self, Error> {
        let ram = Self::new(bytes)?;
        if !populate(ram.mmap()) {
            for page in ram_banks(bytes).flat_map(|bank| bank.step_by(4096)) {
                ram.write(PhysAddr(page), &[0]);
            }
        }
        Ok(ram)
    }

    pub(crate) fn mmap(&self) -> &GuestMemoryMmap {
        &self.0.mmap
    }

    /// Fails if any of the range is not RAM.
    pub(crate) fn write(&self, at: PhysAddr, bytes: &[u8]) -> Option<()> {
        self.mmap().write_slice(bytes, GuestAddress(at.0)).ok()
    }

    /// Reads what the CPU would, patches and all.
    #[inline]
    pub(crate) fn read_raw(&self, at: PhysAddr, into: &mut [u8]) -> Option<()> {
        // A stack walk makes hundreds of small reads. This is the shortest way to one bank's bytes.
        let bank = self.mmap().iter().find(|it| at.0.wrapping_sub(it.start_addr().0) < it.len())?;
        let offset = usize::try_from(at.0 - bank.start_addr().0).ok()?;
        // Most are of one word, which is then a single load.
        if let Ok(word) = <&mut [u8; 8]>::try_from(&mut *into) {
            *word = bank.get_ref::<u64>(offset).ok()?.load().to_ne_bytes();
            return Some(());
        }
        VolatileMemory::get_slice(&**bank, offset, into.len()).ok()?.copy_to(into);
        Some(())
    }
}

impl PhysicalMemory for Ram {
    #[inline]
    fn read(&self, at: PhysAddr, into: &mut [u8]) -> Option<()> {
        self.read_raw(at, into)?;
        #[cfg(target_arch = "x86_64")]
        self.hide_patches(at, into);
        Some(())
    }
}
