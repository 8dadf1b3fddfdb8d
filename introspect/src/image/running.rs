//! Takes a Linux from the memory of the guest that runs it.
//!
//! Its code and constants are there as in a flat file, but moved by KASLR. They are put back where
//! kernels are usually linked, so that profiles of two boots compare, and a `vmlinux` fits.

use rustc_hash::FxHashSet;

use super::flat::Flat;
use super::{ImageError, Kernel};
use crate::Arch;
use crate::memory::{VirtAddr, VirtualMemory};
use crate::symbols::{SymbolBudget, SymbolTable};

const PAGE_SIZE: usize = 4096;
/// Linux unmaps the padding between the parts of its image, which is always shorter than this.
const BLOCK: usize = 2 << 20;
/// Debian's kernels take about 60 MiB.
const MAX_SIZE: usize = 256 << 20;

impl Kernel {
    /// Reads the Linux whose code is mapped at `inside`. `None` if there is none with kallsyms.
    pub fn from_memory(
        arch: Arch,
        memory: &impl VirtualMemory,
        inside: VirtAddr,
    ) -> Result<Option<Self>, ImageError> {
        let step = arch.slide_alignment();
        let below = (0..MAX_SIZE as u64 / step)
            .map(|it| (inside.0 / step).wrapping_sub(it).wrapping_mul(step));
        let is_mapped = |&start: &u64| memory.to_physical(VirtAddr(start)).is_some();
        let Some(start) = below.take_while(is_mapped).last() else { return Ok(None) };
        let bytes = read_image(memory, start);
        let (size, budget) = (bytes.len() as u64, SymbolBudget::for_file(bytes.len()));
        let mut flat = Flat::new(arch, bytes, start, size, budget)?;
        let Some(slide) = flat.undo_slide() else { return Ok(None) };
        let kernel =
            Self { slide_of_contents: slide, ..Self::from_flat_linux(Some(flat), budget)? };
        Ok(kernel.is_linux().then_some(kernel))
    }

    /// The starts of the functions of an x86-64 Linux whose addresses its code or data holds. An
    /// instruction has only their low halves.
    pub fn address_taken_functions(&self, symbols: &SymbolTable) -> FxHashSet<u64> {
        let (bytes, slide) = (&self.binary.bytes, self.slide_of_contents);
        let starts: FxHashSet<_> = symbols.iter().map(|it| it.start).collect();
        let top_bytes: FxHashSet<_> =
            starts.iter().map(|it| it.wrapping_add(slide).to_le_bytes()[3]).collect();
        let ends = top_bytes.into_iter().flat_map(|byte| memchr::memchr_iter(byte, bytes));
        let halves = ends.filter_map(|last| bytes[..=last].last_chunk().copied());
        let addresses = halves.map(|it| i64::from(i32::from_le_bytes(it)).cast_unsigned());
        addresses.map(|it| it.wrapping_sub(slide)).filter(|it| starts.contains(it)).collect()
    }
}

/// The bytes from `start` to the last page before a whole block that is not mapped. Pages that
/// cannot be read are zeros.
fn read_image(memory: &impl VirtualMemory, start: u64) -> Vec<u8> {
    // The last addresses are left out, so that the image has an end.
    let room = usize::try_from(!start).map_or(MAX_SIZE, |it| it.min(MAX_SIZE));
    let (mut bytes, mut length) = (vec![0; room / BLOCK * BLOCK], 0);
    for (offset, block) in (0..).step_by(BLOCK).zip(bytes.chunks_mut(BLOCK)) {
        let page = |index: usize| VirtAddr(start) + (offset + index * PAGE_SIZE) as u64;
        let places: Vec<_> =
            (0..BLOCK / PAGE_SIZE).map(|it| memory.to_physical(page(it))).collect();
        let Some(last) = places.iter().rposition(Option::is_some) else { break };
        length = offset + (last + 1) * PAGE_SIZE;
        let mut rest = block;
        for run in places.chunk_by(|a, b| a.map(|it| it + PAGE_SIZE as u64) == *b) {
            let part = rest.split_off_mut(..run.len() * PAGE_SIZE).unwrap_or_default();
            if run[0].is_some_and(|first| memory.read_physical(first, part).is_none()) {
                for (place, page) in run.iter().flatten().zip(part.chunks_mut(PAGE_SIZE)) {
                    memory.read_physical(*place, page);
                }
            }
        }
    }
    bytes.truncate(length);
    bytes
}
