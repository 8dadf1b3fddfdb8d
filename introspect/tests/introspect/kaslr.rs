use tprof_introspect::image::Kernel;
use tprof_introspect::memory::{VirtAddr, VirtualMemory};
use tprof_introspect::os::linux::kaslr::Locator;

use crate::build::*;

const MIB: u64 = 1 << 20;

/// An address space in which only the kernel's first segment is mapped.
struct Loaded {
    at: u64,
    bytes: Vec<u8>,
}

impl Loaded {
    fn at(at: u64) -> Self {
        Self { at, bytes: linux(&[]).split_off(SEGMENT_OFFSET) }
    }
}

impl VirtualMemory for Loaded {
    fn read(&self, at: VirtAddr, into: &mut [u8]) -> Option<()> {
        let offset = usize::try_from(at.0.checked_sub(self.at)?).ok()?;
        into.copy_from_slice(self.bytes.get(offset..)?.get(..into.len())?);
        Some(())
    }
}

fn locator() -> Locator {
    Kernel::parse(&bzimage(&linux(&[]))).unwrap().locator().unwrap()
}

#[test]
fn the_slide_is_found_anywhere_in_the_window() {
    for slide in [0, 2 * MIB, 346 * MIB, 1006 * MIB] {
        let memory = Loaded::at(TEXT + slide);
        assert_eq!(locator().find(&memory), Some(slide));
        assert_eq!(locator().find_around(&memory, VirtAddr(TEXT + slide + 0x123)), Some(slide));
    }
}

#[test]
fn identity_mapped_code_is_found_around_its_address() {
    let physical = 5000 * MIB;
    let memory = Loaded::at(physical);
    assert_eq!(locator().find(&memory), None);
    let bias = locator().find_around(&memory, VirtAddr(physical + 0x40)).unwrap();
    assert_eq!(TEXT.wrapping_add(bias), physical);
}

#[test]
fn the_decompressor_is_not_taken_for_the_kernel_that_it_has_unpacked() {
    let in_future_bss = VirtAddr(PHYSICAL + IMAGE_SIZE - 0x1000);
    assert_eq!(locator().find_around(&Loaded::at(PHYSICAL), in_future_bss), None);
}

#[test]
fn the_banner_alone_is_no_match() {
    let mut memory = Loaded::at(TEXT);
    memory.bytes[TEXT_SIZE + 0x80..].fill(0);
    assert_eq!(locator().find(&memory), None);
}

#[test]
fn a_kernel_that_cannot_move_is_still_found_at_its_physical_address() {
    let mut file = bzimage(&linux(&[]));
    file[0x234] = 0;
    for file in [file, linux(&[])] {
        let fixed = Kernel::parse(&file).unwrap().locator().unwrap();
        assert!(locator().is_relocatable() && !fixed.is_relocatable());
        let bias = fixed.find_around(&Loaded::at(PHYSICAL), VirtAddr(PHYSICAL + 0x40));
        assert_eq!(bias, Some(PHYSICAL.wrapping_sub(TEXT)));
    }
}
