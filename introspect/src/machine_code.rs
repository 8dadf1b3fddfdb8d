//! Machine code as a file has it: before any relocation or patch.

use object::read::elf::ElfFile64;
use object::{Architecture, LittleEndian, Object, ObjectSection, SectionKind};

/// The `length` bytes of code that `elf` has at the link-time address `start`, if one section holds
/// them all. Segments would not do: a separate debug file keeps them, but not their contents.
pub fn in_file(elf: &[u8], start: u64, length: u64) -> Option<&[u8]> {
    let file = ElfFile64::<LittleEndian>::parse(elf).ok()?;
    // A widened 32-bit kernel's bytes would be read as 64-bit instructions.
    (file.architecture() != Architecture::I386).then_some(())?;
    let mut code = file.sections().filter(|section| section.kind() == SectionKind::Text);
    code.find_map(|section| section.data_range(start, length).ok()?)
}
