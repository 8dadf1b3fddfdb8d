//! Advice to the host about the guest's RAM. A host that refuses it is only slower.

use vm_memory::{GuestMemoryBackend, GuestMemoryMmap};

/// Call it before the RAM is first touched.
pub(crate) fn prefer_huge_pages(ram: &GuestMemoryMmap) {
    advise(ram, libc::MADV_HUGEPAGE);
}

/// Backs all of the RAM with writable pages, and says whether it has. It needs Linux 5.14.
pub(crate) fn populate(ram: &GuestMemoryMmap) -> bool {
    advise(ram, libc::MADV_POPULATE_WRITE)
}

fn advise(ram: &GuestMemoryMmap, advice: i32) -> bool {
    ram.iter().all(|bank| {
        // SAFETY: the range is one whole mapping, and neither advice above changes its content.
        unsafe { libc::madvise(bank.as_ptr().cast(), bank.size(), advice) == 0 }
    })
}
