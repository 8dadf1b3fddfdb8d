//! Finds the kernel's own page tables in the RAM of an x86-64 Linux, with no symbol.
//!
//! A process's tables go when it does, and KVM does not always know CR3. But `init_top_pgt` stays.
//! It lies early in the image's data, which starts on a large page with the first task's stack
//! (arch/x86/kernel/vmlinux.lds.S), and a stack starts with a magic number.

use std::ops::Range;

use crate::Arch;
use crate::memory::{PhysAddr, PhysicalMemory, VirtAddr};
use crate::paging::x86_64::Paging;

/// `STACK_END_MAGIC` in include/uapi/linux/magic.h.
const STACK_END: u64 = 0x57ac_6e9d;
const PAGE_SIZE: usize = 4096;
const LARGE_PAGE: u64 = Arch::X86.slide_alignment();
/// How far into the data the table is looked for.
const REACH: u64 = 2 * LARGE_PAGE;
/// Another task's stack may lie on a large page by chance.
const MAX_STACKS: usize = 256;
/// The next table is in the image too.
const NEAR: u64 = 64 << 20;

/// Where `paging` maps the start of a kernel's image, and where in RAM that is.
pub fn image_start(ram: &impl PhysicalMemory, paging: Paging) -> Option<(VirtAddr, PhysAddr)> {
    let window = Arch::X86.linux_window();
    let mut places = (0..(window.end - window.start) / LARGE_PAGE)
        .map(|it| VirtAddr(window.start) + it * LARGE_PAGE);
    places.find_map(|it| Some((it, paging.translate(ram, it)?)))
}

/// The tables, in the mode of `paging`, of each kernel that is in `ranges`, and the start of its
/// data. An earlier boot may have left some of them.
pub fn search(
    ram: &impl PhysicalMemory,
    ranges: impl Iterator<Item = Range<u64>>,
    paging: Paging,
) -> Vec<(Paging, PhysAddr)> {
    let word = |at| {
        let mut bytes = [0; 8];
        ram.read(PhysAddr(at), &mut bytes).map(|()| u64::from_le_bytes(bytes))
    };
    let large_pages = |it: Range<u64>| {
        (it.start.div_ceil(LARGE_PAGE)..it.end / LARGE_PAGE).map(|it| it * LARGE_PAGE)
    };
    let stacks = ranges.flat_map(large_pages).filter(|&at| word(at) == Some(STACK_END));
    let maps_itself = |root: u64| {
        let last_entry = word(root + PAGE_SIZE as u64 - 8)? & (u64::MAX >> 12);
        let tables =
            Some(paging.with_root(PhysAddr(root))).filter(|_| last_entry.abs_diff(root) < NEAR)?;
        let (start, in_ram) = image_start(ram, tables)?;
        (tables.translate(ram, start + root.checked_sub(in_ram.0)?)?.0 == root).then_some(tables)
    };
    let in_data = |data: u64| {
        Some(((data..data + REACH).step_by(PAGE_SIZE).find_map(maps_itself)?, PhysAddr(data)))
    };
    stacks.take(MAX_STACKS).filter_map(in_data).collect()
}
