//! Opens a kernel file and learns all that can be known before it boots.
//!
//! A kernel is an ELF, either bare or packed inside a bzImage, or a flat file: one with a Multiboot
//! header, an arm64 Image or a zImage. Content tells which, never the file's name. Anything else is
//! refused with what it seems to be, since the usual mistake is to give the file next to the right
//! one.

pub(crate) mod allowance;
mod arm;
mod blocks;
mod boot;
mod bzimage;
mod compression;
pub(crate) mod elf;
mod error;
pub mod file;
mod linux;
pub mod machine_code;
mod multiboot;
pub mod outline;
mod payload;
mod wrapper;

use std::fmt;
use std::ops::Range;

pub(crate) use arm::is_arm_image;
pub use boot::{Boot, LoadPlan, Piece, UnknownBoot};
pub(crate) use bzimage::is_bzimage;
pub use compression::Compression;
pub(crate) use compression::Unpacker;
pub use error::ImageError;
pub(crate) use wrapper::{is_64_bit_code, widen};

use crate::Arch;
use crate::os::OsKind;
use crate::os::linux::kallsyms::Entry;
use crate::os::linux::kaslr::Locator;
use crate::symbols::{Definition, Definitions, Room, SymbolTable, TooManySymbols};
use boot::Ways;
use bzimage::BzImage;
use elf::Elf;
use linux::Linux;

/// The kind of a kernel file, which decides how it is loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// Linux as it is installed: a bzImage, or on Arm an Image or a zImage.
    BzImage,
    /// `vmlinux` or a bare-metal program: an ELF, or a Multiboot image that was flattened from one.
    Elf,
}

/// A kernel. All its addresses are link-time addresses, unless said otherwise.
pub struct Kernel {
    arch: Arch,
    format: Format,
    memory_needed: u64,
    elf: Vec<u8>,
    loadable: Option<Vec<u8>>,
    code_in_file: Vec<Range<u64>>,
    ways: Ways,
    /// What a flat Multiboot image loads.
    pub(crate) flat: Option<LoadPlan>,
    contents: Contents,
}

/// What the ELF tells.
#[derive(Default)]
struct Contents {
    is_linux: bool,
    version: Option<String>,
    build_id: Vec<u8>,
    text: Range<u64>,
    physical_end: u64,
    symbols: SymbolTable,
    kallsyms: Option<Vec<Entry>>,
    section_bounds: Vec<(&'static str, u64)>,
    locator: Option<Locator>,
}

impl Contents {
    /// `room` is that of the file as the user has it, which may be packed.
    fn read(
        file: &[u8],
        room: Room,
        kallsyms: impl FnOnce(&Linux<'_>) -> Result<Option<Vec<Entry>>, TooManySymbols>,
    ) -> Result<Self, ImageError> {
        let elf = Elf::parse(file)?;
        if elf.is_user_program() {
            return Err(ImageError::NotAKernel(
                "a user program or library (a command goes after --)",
            ));
        }
        let segments = elf.segments()?;
        boot::check_copying(&segments, file)?;
        let linux = Linux::recognise(&elf, &segments);
        let linux = linux.as_ref();

        // Before 6.15, Linux links its per-CPU data at address zero.
        let placed = segments.iter().filter(|it| linux.is_none() || it.span.start != 0);
        let text = placed
            .map(|segment| segment.span.clone())
            .reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))
            .ok_or(ImageError::NotAKernel("an ELF with nothing to load"))?;

        let kallsyms = linux.map_or(Ok(None), kallsyms)?;
        let mut symbols = elf.symbols(room)?;
        if let Some(entries) = kallsyms.as_ref().filter(|_| symbols.is_empty()) {
            let mut definitions = Definitions::new(room);
            for entry in entries {
                definitions.push(Definition::listed(entry.address, 0, entry.kind, &entry.name))?;
            }
            symbols = SymbolTable::from_listing(definitions);
        }
        Ok(Self {
            is_linux: linux.is_some(),
            version: linux.and_then(Linux::release),
            build_id: elf.build_id().to_vec(),
            text,
            physical_end: segments.iter().map(|segment| segment.physical.end).max().unwrap_or(0),
            symbols,
            kallsyms,
            section_bounds: linux.map(Linux::section_bounds).unwrap_or_default(),
            locator: linux.map(Linux::locator),
        })
    }
}

impl Kernel {
    /// Reads a bzImage, an ELF, a flat Multiboot image, an arm64 Image or a zImage.
    ///
    /// A bzImage with an unknown compression can still boot, so it is accepted. Nothing is known
    /// about the ELF inside it: its symbols, text, build id and [`Self::elf`] are empty.
    pub fn parse(file: &[u8]) -> Result<Self, ImageError> {
        let room = Room::for_file(file.len());
        if file.starts_with(elf::MAGIC) {
            Self::from_elf(file, room)
        } else if is_bzimage(file) {
            let image = BzImage::parse(file)?;
            Self::from_bzimage(&image, payload::unpack(image.payload)?, room)
        } else if is_arm_image(file) {
            Self::from_arm_image(file, room)
        } else {
            let plan = addressed(file)?.ok_or_else(|| ImageError::for_unknown(file))?;
            Ok(Self::from_flat(file, plan))
        }
    }

    /// Reads only the header of a bzImage, which is all that it takes to boot one. As little is then
    /// known as if its compression were unknown. `None` for any other kind of file.
    pub fn skim(file: &[u8]) -> Result<Option<Self>, ImageError> {
        if file.starts_with(elf::MAGIC) || !is_bzimage(file) {
            return Ok(None);
        }
        let image = BzImage::parse(file)?;
        payload::Packed::recognise(image.payload)?;
        Self::from_bzimage(&image, None, Room::for_file(file.len())).map(Some)
    }

    fn new(format: Format, memory_needed: u64, elf: Vec<u8>, contents: Contents) -> Self {
        let (arch, loadable, code_in_file, ways, flat) = Default::default();
        Self { arch, format, memory_needed, elf, loadable, code_in_file, ways, flat, contents }
    }

    fn from_elf(file: &[u8], room: Room) -> Result<Self, ImageError> {
        let elf = widen(file)?;
        if Elf::parse(&elf)?.arch() != Arch::X86 {
            return Self::from_arm_elf(elf.into_owned(), file.len(), room);
        }
        // It is the decompressor that moves a kernel, and a bare ELF has none.
        let contents =
            Contents { locator: None, ..Contents::read(&elf, room, |linux| linux.kallsyms(room))? };
        let ways = Ways::of(file, Some(&Elf::parse(&elf)?), contents.is_linux);
        ways.check()?;
        // Wrong address fields matter only if the kernel is started by them.
        let addressed_end = addressed(file).ok().flatten().map_or(0, |plan| plan.end());
        let memory_needed = contents.physical_end.max(addressed_end);
        Ok(Self { ways, ..Self::new(Format::Elf, memory_needed, elf.into_owned(), contents) })
    }

    fn from_flat(file: &[u8], plan: LoadPlan) -> Self {
        let start = plan.pieces.first().map_or(0, |piece| piece.at.0);
        let contents = Contents { text: start..plan.end(), ..Contents::default() };
        let ways = Ways::of(file, None, false);
        let kernel = Self::new(Format::Elf, plan.end(), Vec::new(), contents);
        Self { ways, flat: Some(plan), ..kernel }
    }

    fn from_bzimage(
        image: &BzImage<'_>,
        elf: Option<Vec<u8>>,
        room: Room,
    ) -> Result<Self, ImageError> {
        let read = |elf| Contents::read(elf, room, |linux| linux.kallsyms(room));
        let inner = elf.as_deref().map(read).transpose()?.unwrap_or_default();
        let contents = Contents {
            is_linux: true,
            version: inner.version.or_else(|| image.version.and_then(linux::release)),
            locator: inner.locator.filter(|_| image.relocatable),
            ..inner
        };
        Ok(Self::new(Format::BzImage, image.memory_needed, elf.unwrap_or_default(), contents))
    }

    /// The processor that it is built for.
    pub fn arch(&self) -> Arch {
        self.arch
    }

    /// What to load in place of the file: the unpacked Image of an arm64 kernel, be the file an
    /// Image or a `vmlinux`. `None` if the file is loaded as it is.
    pub fn loadable(&self) -> Option<&[u8]> {
        self.loadable.as_deref()
    }

    /// The offsets of an Arm kernel's instructions in [`Self::loadable`], or else in the file.
    /// Empty for x86, for a zImage, and for an Image without kallsyms.
    pub fn code_in_file(&self) -> Vec<Range<u64>> {
        self.code_in_file.clone()
    }

    /// The kind of file that this came from.
    pub fn format(&self) -> Format {
        self.format
    }

    /// The way in: the one `asked` for, or else the first that it has of a Multiboot header,
    /// Linux's 64-bit entry, a PVH note and the plain entry. `None` for Linux's own formats.
    pub fn boot(&self, asked: Option<Boot>) -> Result<Option<Boot>, ImageError> {
        self.ways.choose(asked)
    }

    /// Linux if this is a bzImage or a zImage, or has Linux's version banner.
    pub fn os(&self) -> OsKind {
        if self.contents.is_linux { OsKind::Linux } else { OsKind::Bare }
    }

    /// Whether [`Self::os`] is Linux.
    pub fn is_linux(&self) -> bool {
        self.contents.is_linux
    }

    /// Linux's release, as `uname -r` prints it. It is printable ASCII.
    pub fn version(&self) -> Option<&str> {
        self.contents.version.as_deref()
    }

    /// The GNU build id; empty if there is none.
    pub fn build_id(&self) -> &[u8] {
        &self.contents.build_id
    }

    /// The names from `.symtab`, else from kallsyms; empty if there is neither.
    pub fn symbols(&self) -> &SymbolTable {
        &self.contents.symbols
    }

    /// Every entry of Linux's kallsyms, in the order of /proc/kallsyms.
    pub fn kallsyms(&self) -> Option<&[Entry]> {
        self.contents.kallsyms.as_deref()
    }

    /// The span of the loaded image, code and data, without Linux's zero-based per-CPU segment.
    pub fn text(&self) -> Range<u64> {
        self.contents.text.clone()
    }

    /// The means to find this kernel in a guest, if it may run away from its link-time address.
    pub fn locator(&self) -> Option<Locator> {
        self.contents.locator.clone()
    }

    /// The bytes from the start of RAM that it takes to load the kernel. RAM starts at zero on x86
    /// and at 1 GiB on Arm.
    pub fn memory_needed(&self) -> u64 {
        self.memory_needed
    }

    /// The ELF, unpacked and with 64-bit tables; empty for a flat bare-metal image. From a bzImage,
    /// it is followed by the decompressor's relocations. For an Image or a zImage it is made up,
    /// with no symbol table and only the sections that could be recognised.
    pub fn elf(&self) -> &[u8] {
        &self.elf
    }

    /// Names and addresses that a symbol file of this build must agree with. For a Linux with no
    /// symbols they are the bounds of its sections.
    pub fn landmarks(&self) -> Vec<(&str, u64)> {
        if self.symbols().is_empty() {
            return self.contents.section_bounds.clone();
        }
        self.symbols().landmarks().iter().map(|symbol| (symbol.name, symbol.start)).collect()
    }
}

/// What the address fields of a Multiboot header say, if `file` has them.
fn addressed(file: &[u8]) -> Result<Option<LoadPlan>, ImageError> {
    multiboot::Header::find(file).map_or(Ok(None), |header| header.plan(file))
}

/// Leaves out the tens of megabytes.
impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Kernel")
            .field("arch", &self.arch)
            .field("format", &self.format)
            .field("version", &self.version())
            .field("functions", &self.symbols().len())
            .finish_non_exhaustive()
    }
}
