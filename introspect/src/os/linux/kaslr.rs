//! Finds how far a running kernel is from the addresses that it was linked at.
//!
//! With KASLR, Linux moves itself by a random multiple of its alignment. On x86 that leaves 512
//! places to look. On arm64 it leaves millions, so the search needs an address that is known to be
//! in the kernel's code. 32-bit Arm moves only while it starts, at its physical address.
//!
//! Code is no good for recognising a kernel, since relocation and self-patching rewrite it. The
//! version banner and the build id are never written to, so the right place is the one where both
//! stand at their own offsets.
//!
//! Both may also survive as literals in a compressed payload. They would then have to lie at an
//! aligned offset and as far apart as they do unpacked, which compression does not allow.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::Arch;
use crate::memory::{VirtAddr, VirtualMemory};

/// The most places tried for one stretch of code. They span 64 MiB of an arm64 kernel.
const MAX_PLACES: u64 = 1024;
/// A table of Arm exception vectors is aligned to its size.
const VECTORS_SIZE: u64 = 2048;
const PAGE_SIZE: u64 = 4096;
/// KPTI's trampoline has up to three pages of 4 KiB, or one of up to 64.
const MAX_TRAMPOLINE_PAGES: u64 = 16;

/// Bytes that stay as they are in the image, and their link-time address.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Marker {
    pub address: VirtAddr,
    pub bytes: Vec<u8>,
}

impl Marker {
    fn is_at(&self, memory: &impl VirtualMemory, bias: u64) -> bool {
        const STEP: usize = 64;
        let mut buffer = [0; STEP];
        self.bytes.chunks(STEP).zip((0..).step_by(STEP)).all(|(expected, offset)| {
            let found = &mut buffer[..expected.len()];
            memory.read(self.address + bias + offset, found).is_some() && found == expected
        })
    }
}

/// What it takes to recognise one kernel in guest memory: a few hundred bytes.
///
/// Its searches give the *bias*, the run-time address minus the link-time address, wrapping.
/// They do not allocate.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Locator {
    pub(crate) arch: Arch,
    pub(crate) banner: Marker,
    pub(crate) build_id: Option<Marker>,
    /// The link-time spans of executable code.
    pub(crate) code: Vec<Range<u64>>,
    pub(crate) is_relocatable: bool,
}

impl Locator {
    /// Whether the kernel may be mapped away from its link-time address. Even one that is not starts
    /// at its physical address.
    pub fn is_relocatable(&self) -> bool {
        self.is_relocatable
    }

    /// Searches the kernel's virtual window. `None` until the kernel has mapped itself there.
    /// On Arm it tries only the link-time address.
    pub fn find(&self, memory: &impl VirtualMemory) -> Option<u64> {
        if self.arch != Arch::X86 {
            return self.is_at(memory, 0).then_some(0);
        }
        let (window, alignment) = (self.arch.linux_window(), self.arch.slide_alignment());
        let linked = self.banner.address.0 & !(alignment - 1);
        (0..(window.end - window.start) / alignment)
            .map(|place| (window.start + place * alignment).wrapping_sub(linked))
            .find(|&bias| self.is_at(memory, bias))
    }

    /// Tries only the places that put `ip` in the kernel's code, wherever that is mapped. This
    /// also finds early code that runs at its physical address.
    ///
    /// Inside the decompressor it gives `None` even once the kernel is unpacked: the decompressor
    /// may run from what will be the kernel's bss, but never from its code.
    ///
    /// On arm64 `ip` may be VBAR_EL1, whichever of Linux's vectors that points to. For those of
    /// KPTI, `memory` must be the whole kernel's and not the trampoline's.
    pub fn find_around(&self, memory: &impl VirtualMemory, ip: VirtAddr) -> Option<u64> {
        self.find_in_code(memory, ip).or_else(|| self.find_from_trampoline(memory, ip))
    }

    /// KPTI's vectors are mapped at a fixed address, far from the kernel. The page that follows
    /// them starts with a pointer to the real ones (`tramp_data_read_var` in entry.S).
    fn find_from_trampoline(&self, memory: &impl VirtualMemory, vectors: VirtAddr) -> Option<u64> {
        let may_be_vectors = |address: &u64| {
            self.arch == Arch::Arm64
                && address.is_multiple_of(VECTORS_SIZE)
                && address.cast_signed() < 0
        };
        let page = VirtAddr(Some(vectors.0).filter(may_be_vectors)? & !(PAGE_SIZE - 1));
        let words =
            (1..=MAX_TRAMPOLINE_PAGES).filter_map(|n| memory.read_u64(page + n * PAGE_SIZE));
        words.filter(may_be_vectors).find_map(|real| self.find_in_code(memory, VirtAddr(real)))
    }

    fn find_in_code(&self, memory: &impl VirtualMemory, ip: VirtAddr) -> Option<u64> {
        let alignment = self.arch.slide_alignment();
        let biases = |code: &Range<u64>| {
            let (start, length) = (code.start, code.end.saturating_sub(code.start));
            let distance = ip.0.wrapping_sub(start);
            (0..MAX_PLACES)
                .map(move |place| distance % alignment + place * alignment)
                .take_while(move |&offset| offset < length)
                .map(move |offset| distance.wrapping_sub(offset))
        };
        self.code.iter().flat_map(biases).find(|&bias| self.is_at(memory, bias))
    }

    fn is_at(&self, memory: &impl VirtualMemory, bias: u64) -> bool {
        self.banner.is_at(memory, bias) && self.build_id.iter().all(|id| id.is_at(memory, bias))
    }
}
