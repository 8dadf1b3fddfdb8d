//! Opens a kernel file and learns all that can be known before it boots.
//!
//! A kernel is an ELF, be it bare, compressed or inside a bzImage, or a flat file: one with a
//! Multiboot header, an arm64 Image, a zImage or raw Arm code. Linux may also be inside a [`Uki`].
//! Content tells which, never the file's name. Anything else is refused with what it seems to be.

mod arm;
mod binary;
mod boot;
mod boot_methods;
pub(crate) mod budget;
mod bzimage;
mod compression;
pub(crate) mod elf;
mod error;
pub mod file;
mod flat;
mod load;
pub mod machine_code;
mod multiboot;
pub mod outline;
pub(crate) mod packed;
mod payload;
mod pe;
mod running;
mod uki;
mod unknown;
mod unpacked;

use std::fmt;
use std::ops::Range;

pub(crate) use arm::is_arm_image;
pub(crate) use binary::{Binary, Region};
pub use boot::{Boot, UnknownBoot};
pub(crate) use bzimage::is_bzimage;
pub use compression::Compression;
pub(crate) use compression::Decompressor;
pub use elf::Segment;
pub use error::ImageError;
pub use load::{ElfImage, LoadPlan, Piece};
pub use uki::Uki;
pub(crate) use uki::is_uki;
pub use unpacked::Unpacked;

use crate::Arch;
use crate::bytes::slice_at;
use crate::os::linux::image::{LinuxImage, release, unnamed_code};
use crate::os::linux::kallsyms::Entry;
use crate::os::linux::kaslr::Locator;
use crate::os::{OsKind, freebsd};
use crate::symbols::{Definition, Definitions, SymbolBudget, SymbolTable};
use boot_methods::BootMethods;
use bzimage::BzImage;
use elf::Elf;

/// A parsed kernel. All its addresses are link-time addresses, unless said otherwise.
#[derive(Default)]
pub struct Kernel {
    arch: Arch,
    os: OsKind,
    pub(crate) binary: Binary,
    text: Range<u64>,
    symbols: SymbolTable,

    // How it is loaded.
    memory_needed: u64,
    boot_methods: BootMethods,
    loadable: Option<Vec<u8>>,
    is_packed_elf: bool,
    is_raw: bool,
    load_bias: u64,
    code_in_file: Vec<Range<u64>>,
    /// What a flat Multiboot image loads.
    pub(crate) flat: Option<LoadPlan>,

    version: Option<String>,

    // What only Linux has.
    kallsyms: Option<Vec<Entry>>,
    section_bounds: Vec<(&'static str, u64)>,
    locator: Option<Locator>,
    /// How far the pointers in its bytes are from their link-time values.
    slide_of_contents: u64,
}

impl Kernel {
    /// Reads a bzImage, an ELF, a flat Multiboot image, an arm64 Image, a zImage, or the kernel in
    /// a UKI.
    ///
    /// A bzImage with an unknown compression can still boot, so it is accepted. Nothing is known
    /// about the ELF inside it: its symbols, text, build id and [`Self::elf`] are empty.
    pub fn parse(file: &[u8]) -> Result<Self, ImageError> {
        let budget = SymbolBudget::for_file(file.len());
        if file.starts_with(elf::MAGIC) {
            Self::from_elf(file, file.len())
        } else if let Some(uki) = Uki::parse(file)? {
            Self::parse(uki.linux)
        } else if is_bzimage(file) {
            let image = BzImage::parse(file)?;
            Self::from_bzimage(&image, payload::unpack(image.payload)?, budget)
        } else if is_arm_image(file) {
            Self::from_arm_image(file, budget)
        } else if packed::head(file, elf::MAGIC.len() as u64)? == elf::MAGIC {
            let elf = packed::unpack(file, u64::from(payload::MAX_UNPACKED >> 20))?;
            Ok(Self { is_packed_elf: true, ..Self::from_elf(&elf, file.len())? })
        } else if let Some(plan) = multiboot_plan(file)? {
            Ok(Self::from_flat(file, plan))
        } else {
            let arch = arm::raw::arch(file).filter(|_| Compression::of(file).is_none());
            let arch = arch.ok_or_else(|| unknown::describe(file))?;
            if memchr::memmem::find(file, b"Linux version ").is_some() {
                return Err(ImageError::NotAKernel("Linux without its header (give the zImage)"));
            }
            Ok(Self::from_raw_arm(file, arch))
        }
    }

    /// Reads only the header of a bzImage, which is all that it takes to boot one. As little is
    /// then known as if its compression were unknown. `None` for any other kind of file.
    pub fn parse_header(file: &[u8]) -> Result<Option<Self>, ImageError> {
        if file.starts_with(elf::MAGIC) || !is_bzimage(file) {
            return Ok(None);
        }
        let image = BzImage::parse(file)?;
        payload::Packed::recognise(image.payload)?;
        Self::from_bzimage(&image, None, SymbolBudget::for_file(file.len())).map(Some)
    }

    fn from_elf(file: &[u8], size_on_disk: usize) -> Result<Self, ImageError> {
        let budget = SymbolBudget::for_file(size_on_disk);
        let (elf, kernel) = (Elf::parse(file)?, Self::read_elf(file.to_vec(), budget)?);
        if elf.arch() != Arch::X86 {
            return kernel.with_arm_loading(&elf, size_on_disk);
        }
        let boot_methods = BootMethods::of(file, Some(&elf), kernel.os);
        boot_methods.check()?;
        // Wrong address fields matter only if the kernel is started by them.
        let multiboot_end = multiboot_plan(file).ok().flatten().map_or(0, |plan| plan.end());
        let memory_needed = match kernel.os {
            // Before version 12, its physical addresses are its virtual ones.
            OsKind::FreeBsd => kernel.text.end - freebsd::KERNBASE,
            _ => kernel.memory_needed.max(multiboot_end),
        };
        // It is the decompressor that moves a kernel, and a bare ELF has none.
        Ok(Self { boot_methods, memory_needed, ..kernel }.relocatable(false))
    }

    fn from_flat(file: &[u8], plan: LoadPlan) -> Self {
        Self {
            text: plan.pieces.first().map_or(0, |piece| piece.at.0)..plan.end(),
            memory_needed: plan.end(),
            boot_methods: BootMethods::of(file, None, OsKind::Bare),
            flat: Some(plan),
            ..Self::default()
        }
    }

    fn from_bzimage(
        image: &BzImage<'_>,
        elf: Option<Vec<u8>>,
        budget: SymbolBudget,
    ) -> Result<Self, ImageError> {
        let inner = match elf {
            Some(file) if elf::is_32_bit(&file) => return Err(ImageError::Not64Bit),
            Some(file) => Self::read_elf(file, budget)?,
            None => Self::default(),
        };
        Ok(Self {
            arch: Arch::X86,
            os: OsKind::Linux,
            memory_needed: image.memory_needed,
            version: inner.version.or_else(|| image.version.and_then(release)),
            ..inner
        }
        .relocatable(image.relocatable))
    }

    /// This kernel, as a loader runs it that may move a Linux, or that does not.
    pub fn relocatable(self, is_relocatable: bool) -> Self {
        Self { locator: self.locator.map(|it| Locator { is_relocatable, ..it }), ..self }
    }

    /// `budget` is that of the file as the user has it, which may be compressed.
    fn read_elf(file: Vec<u8>, budget: SymbolBudget) -> Result<Self, ImageError> {
        let elf = Elf::parse(&file)?;
        if elf.is_user_program() {
            return Err(ImageError::NotAKernel(
                "a user program or library (a command goes after --)",
            ));
        }
        let segments = elf.segments()?;
        load::check_copying(&segments, &file)?;
        let memory_needed = segments.iter().map(|segment| segment.physical.end).max().unwrap_or(0);
        let (binary, symbols) = (elf.to_binary()?, elf.symbols(budget)?);
        let kernel = Self::from_binary(Binary { bytes: file, ..binary }, symbols, None, budget)?;
        Ok(Self { memory_needed, ..kernel })
    }

    /// All but how it is loaded. A flat image has needed its `kallsyms` to find its sections.
    fn from_binary(
        binary: Binary,
        mut symbols: SymbolTable,
        kallsyms: Option<Vec<Entry>>,
        budget: SymbolBudget,
    ) -> Result<Self, ImageError> {
        let (arch, linux) = (binary.arch, LinuxImage::recognise(&binary));
        // Before 6.15, Linux links its per-CPU data at address zero.
        let placed = binary.segments.iter().filter(|it| linux.is_none() || it.span.start != 0);
        let text = placed
            .map(|segment| segment.span.clone())
            .reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))
            .ok_or(ImageError::NotAKernel("an ELF with nothing to load"))?;
        let Some(linux) = linux else {
            let (os, version) = match freebsd::is_kernel(&binary) {
                true => (OsKind::FreeBsd, freebsd::release(&binary, &symbols)),
                false => (OsKind::Bare, None),
            };
            return Ok(Self { arch, os, version, binary, text, symbols, ..Self::default() });
        };

        let kallsyms = match kallsyms {
            None if arch == Arch::X86 => linux.kallsyms(budget)?,
            given => given,
        };
        if let Some(entries) = &kallsyms
            && symbols.is_empty()
        {
            let mut definitions = Definitions::new(budget);
            for entry in entries {
                definitions.push(Definition::listed(entry.address, 0, entry.kind, &entry.name))?;
            }
            symbols = SymbolTable::from_listing(definitions);
        }
        Ok(Self {
            arch,
            os: OsKind::Linux,
            text,
            symbols,
            version: linux.release(),
            kallsyms,
            section_bounds: linux.section_bounds(),
            locator: Some(linux.locator()),
            binary,
            ..Self::default()
        })
    }

    /// The processor that it is built for.
    pub fn arch(&self) -> Arch {
        self.arch
    }

    /// What to load for `file`, which this was parsed from.
    pub fn bytes_to_load(&self, file: Vec<u8>) -> Vec<u8> {
        self.loadable().or(self.is_packed_elf.then(|| self.elf())).map_or(file, Vec::from)
    }

    /// Whether it is Arm code with no header, which starts at its first byte.
    pub fn is_raw(&self) -> bool {
        self.is_raw
    }

    /// How far from its link-time addresses it is loaded, if it is position-independent.
    pub fn load_bias(&self) -> u64 {
        self.load_bias
    }

    /// The unpacked Image of an arm64 kernel, be the file an Image or a `vmlinux`, or a raw kernel.
    pub fn loadable(&self) -> Option<&[u8]> {
        self.loadable.as_deref()
    }

    /// The offsets of an Arm kernel's instructions in [`Self::bytes_to_load`].
    /// Empty for x86, for a zImage, and for an Image without kallsyms.
    pub fn code_in_file(&self) -> Vec<Range<u64>> {
        self.code_in_file.clone()
    }

    /// How to start it: the method `asked` for, or else the first that it has of a Multiboot
    /// header, Linux's 64-bit entry, a PVH note and the plain entry. `None` for Linux's own
    /// formats.
    pub fn boot(&self, asked: Option<Boot>) -> Result<Option<Boot>, ImageError> {
        self.boot_methods.choose(asked)
    }

    /// Linux if this is a bzImage or a zImage, or has Linux's version banner. FreeBSD if it is an
    /// ELF with that brand, linked where that kernel is.
    pub fn os(&self) -> OsKind {
        self.os
    }

    /// Whether [`Self::os`] is Linux.
    pub fn is_linux(&self) -> bool {
        self.os == OsKind::Linux
    }

    /// Its release, as `uname -r` prints it. It is printable ASCII.
    pub fn version(&self) -> Option<&str> {
        self.version.as_deref()
    }

    /// The GNU build id; empty if there is none.
    pub fn build_id(&self) -> &[u8] {
        &self.binary.build_id
    }

    /// The names from `.symtab`, else from kallsyms; empty if there is neither.
    pub fn symbols(&self) -> &SymbolTable {
        &self.symbols
    }

    /// Labels for the code that no build has symbols for.
    pub fn labels(&self) -> SymbolTable {
        unnamed_code(&self.binary).unwrap_or_default()
    }

    /// Every entry of Linux's kallsyms, in the order of /proc/kallsyms.
    pub fn kallsyms(&self) -> Option<&[Entry]> {
        self.kallsyms.as_deref()
    }

    /// The span of the loaded image, code and data, without Linux's zero-based per-CPU segment.
    pub fn text(&self) -> Range<u64> {
        self.text.clone()
    }

    /// The means to find this kernel in a guest, if it is Linux.
    pub fn locator(&self) -> Option<Locator> {
        self.locator.clone()
    }

    /// The bytes from the start of RAM that it takes to load the kernel. RAM starts at zero on x86
    /// and at 1 GiB on Arm.
    pub fn memory_needed(&self) -> u64 {
        self.memory_needed
    }

    /// The ELF, decompressed; empty for a flat image. From a bzImage, it is followed by the
    /// decompressor's relocations.
    pub fn elf(&self) -> &[u8] {
        if self.binary.bytes.starts_with(elf::MAGIC) { &self.binary.bytes } else { &[] }
    }

    /// The contents of the section called `name`, unless it is empty or compressed.
    pub fn section(&self, name: &str) -> Option<&[u8]> {
        Some(self.binary.contents(self.binary.section(name)?)).filter(|bytes| !bytes.is_empty())
    }

    /// The `length` bytes of code at `start`, before any patch, if one section holds them all.
    /// `None` for 32-bit x86, whose bytes would be read as 64-bit instructions.
    pub fn code(&self, start: u64, length: u64) -> Option<&[u8]> {
        if self.binary.is_i386 {
            return None;
        }
        self.binary.code_sections().find_map(|section| {
            slice_at(self.binary.contents(section), start.checked_sub(section.span.start)?, length)
        })
    }

    /// Names and addresses that a symbol file of this build must agree with. For a Linux with no
    /// symbols they are the bounds of its sections.
    pub fn landmarks(&self) -> Vec<(&str, u64)> {
        if self.symbols().is_empty() {
            return self.section_bounds.clone();
        }
        self.symbols().landmarks().iter().map(|symbol| (symbol.name, symbol.start)).collect()
    }
}

/// What the address fields of a Multiboot header say, if `file` has them.
fn multiboot_plan(file: &[u8]) -> Result<Option<LoadPlan>, ImageError> {
    multiboot::Header::find(file).map_or(Ok(None), |header| header.plan(file))
}

/// Leaves out the tens of megabytes.
impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Kernel")
            .field("arch", &self.arch)
            .field("os", &self.os)
            .field("version", &self.version())
            .field("functions", &self.symbols().len())
            .finish_non_exhaustive()
    }
}
