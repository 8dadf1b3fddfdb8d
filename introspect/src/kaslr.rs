//! Finds how far a running kernel is from the addresses that it was linked at.
//!
//! With KASLR, Linux's decompressor moves the kernel by a random multiple of its alignment, which
//! leaves at most 512 places to look. Code is no good for recognising it, since relocation and
//! self-patching rewrite it. The version banner and the build id are never written to, so the
//! right place is the one where both stand at their own offsets.
//!
//! Both may also survive as literals in a compressed payload. They would then have to lie at an
//! aligned offset and as far apart as they do unpacked, which compression does not allow.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::memory::{VirtAddr, VirtualMemory};

/// Where x86-64 Linux maps its image (Documentation/arch/x86/x86_64/mm.rst).
pub(crate) const KERNEL_WINDOW: Range<u64> = 0xffff_ffff_8000_0000..0xffff_ffff_c000_0000;
/// The image is mapped with 2 MiB pages, so every `CONFIG_PHYSICAL_ALIGN` is a multiple of this.
pub(crate) const ALIGNMENT: u64 = 2 << 20;
const PLACES: u64 = (KERNEL_WINDOW.end - KERNEL_WINDOW.start) / ALIGNMENT;

/// Bytes that stay as they are in the image, and their link-time address.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Anchor {
    pub address: VirtAddr,
    pub bytes: Vec<u8>,
}

impl Anchor {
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
    pub(crate) banner: Anchor,
    pub(crate) build_id: Option<Anchor>,
    /// The link-time spans of executable code.
    pub(crate) code: Vec<Range<u64>>,
}

impl Locator {
    /// Searches the kernel's virtual window. `None` until the kernel has mapped itself there.
    pub fn find(&self, memory: &impl VirtualMemory) -> Option<u64> {
        let linked = self.banner.address.0 & !(ALIGNMENT - 1);
        (0..PLACES)
            .map(|place| (KERNEL_WINDOW.start + place * ALIGNMENT).wrapping_sub(linked))
            .find(|&bias| self.is_at(memory, bias))
    }

    /// Tries only the places that put `ip` in the kernel's code, wherever that is mapped. This
    /// also finds early code that runs at its physical address.
    ///
    /// Inside the decompressor it gives `None` even once the kernel is unpacked: the decompressor
    /// may run from what will be the kernel's bss, but never from its code.
    pub fn find_around(&self, memory: &impl VirtualMemory, ip: VirtAddr) -> Option<u64> {
        let biases = |code: &Range<u64>| {
            let (start, length) = (code.start, code.end.saturating_sub(code.start));
            let distance = ip.0.wrapping_sub(start);
            (0..PLACES)
                .map(move |place| distance % ALIGNMENT + place * ALIGNMENT)
                .take_while(move |&offset| offset < length)
                .map(move |offset| distance.wrapping_sub(offset))
        };
        self.code.iter().flat_map(biases).find(|&bias| self.is_at(memory, bias))
    }

    fn is_at(&self, memory: &impl VirtualMemory, bias: u64) -> bool {
        self.banner.is_at(memory, bias) && self.build_id.iter().all(|id| id.is_at(memory, bias))
    }
}
