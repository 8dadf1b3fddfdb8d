//! Names from a file other than the kernel: an ELF, a bzImage, or a listing.
//!
//! The symbols of another build look just as plausible as the right ones, and name every sample
//! wrongly. So a file's names are used only after it has been checked against the kernel's
//! [`Identity`]. Build ids decide if both sides have one. Otherwise the file must agree with the
//! kernel's landmarks, but for the slide that a saved /proc/kallsyms has from KASLR. A
//! bare-metal kernel is also known by a digest of its code, and a stripped one by its [`Outline`].
//!
//! User programs and modules are only gathered here. Which of them the guest runs shows later.

mod contents;
mod listing;
mod load;
mod module;
mod outline_check;

pub use load::{LoadError, SymbolFiles};
pub use module::ModuleFile;

use tprof_profile::{Object, Symbol};

use crate::Arch;
use crate::image::elf::{self, Elf};
use crate::image::outline::Outline;
use crate::image::{ImageError, Kernel, is_arm_image, is_bzimage, is_uki};
use crate::symbols::{SymbolBudget, SymbolTable};
use crate::user::Header;

/// No kernel has this many functions and none that is static.
const MANY_FUNCTIONS: usize = 100;

/// Why a file gives no names. The message reads well after `PATH: `.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message says what it is")]
pub enum SymbolFileError {
    #[error("the file is empty; give an ELF with symbols, a System.map, or nm or kallsyms text")]
    Empty,
    #[error("this is Debian's placeholder; the real System.map is in the kernel's -dbg package")]
    Placeholder,
    #[error(
        "every address is zero; read /proc/kallsyms as root, with kernel.kptr_restrict below 2"
    )]
    ZeroAddresses,
    #[error("it is stripped of its symbols; give the unstripped ELF or the build's System.map")]
    Stripped,
    #[error("it lists no function of the kernel itself; give the whole System.map or kallsyms")]
    NoFunctions,
    /// This line, counted from 1, is not in any known form.
    #[error(
        "line {0} is not `ADDRESS TYPE NAME`; give an ELF, a System.map, or nm or kallsyms text"
    )]
    NotASymbol(usize),
    #[error(
        "it is from another build (id {found}, not {expected}); give this kernel's own symbols"
    )]
    OtherBuildId { found: String, expected: String },
    #[error("it is from another build ({0:?} is elsewhere); give this kernel's own symbols")]
    MisplacedLandmark(String),
    #[error("it is from another build or program (it lacks {0:?}); give this kernel's own symbols")]
    NoLandmark(String),
    #[error(transparent)]
    Image(#[from] ImageError),
    /// It is the output of `nm -t d` or `nm -t o`.
    #[error("its addresses are not hexadecimal; run nm without -t or --radix")]
    NotHexadecimal,
    #[error("it is from another build (its code differs); give this kernel's own symbols")]
    OtherCode,
    #[error(
        "it is from another build, or incomplete (the kernel has a function at {0:#x}, and it has \
         none); give this build's unstripped ELF, or all of its nm"
    )]
    UnlistedFunction(u64),
    #[error(
        "it is from another build or program (none of its functions is where the kernel has one); \
         give this kernel's own symbols"
    )]
    NoFunctionFits,
    /// It is the output of `nm -g`.
    #[error(
        "it lists no static functions, whose samples would go to their neighbours; run nm without \
         -g, or with -S"
    )]
    OnlyGlobals,
    /// The kernel was read from a guest's memory, which does not tell where it was linked.
    #[error("it is linked at an unusual address; give it to tprof-vmm attach --symbols")]
    LinkedElsewhere,
    #[error("it is an object file, and no module; give the file that it was linked into")]
    NotAModule,
    #[error("it is a module for Linux {found:?}, not {expected:?}; give this kernel's own")]
    OtherRelease { found: String, expected: String },
    #[error("it is a module with no DWARF; give the one from the build tree or the debug package")]
    NoLines,
}

/// What tells one build of a kernel from another.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Identity<'a> {
    /// The GNU build id; empty if there is none.
    pub build_id: &'a [u8],
    /// Some unique names, with their link-time addresses.
    pub landmarks: Vec<(&'a str, u64)>,
    /// A hash of a bare-metal kernel's executable sections; else empty.
    pub code_digest: Vec<u8>,
    /// Of a bare-metal kernel with no symbols; else empty.
    pub outline: Outline,
    /// Linux's release, which its modules name too.
    pub release: Option<&'a str>,
}

impl<'a> Identity<'a> {
    /// With neither a build id nor landmarks, every file fits.
    pub fn new(build_id: &'a [u8], landmarks: Vec<(&'a str, u64)>) -> Self {
        Self { build_id, landmarks, ..Self::default() }
    }

    /// The identity that a profile's record of the kernel holds.
    pub fn from_object(object: &'a Object) -> Self {
        Self {
            build_id: &object.build_id,
            landmarks: object.landmarks.iter().map(|it| (it.name.as_str(), it.start)).collect(),
            code_digest: object.code_digest.clone(),
            outline: Outline::from_numbers(&object.outline),
            release: None,
        }
    }

    /// Stores it in the profile's record of the kernel, which is object `number`.
    pub fn store_in(self, object: &mut Object, number: u32) {
        let landmark = |(name, address)| Symbol::new(number, address, 0, name);
        object.build_id = self.build_id.to_vec();
        object.landmarks = self.landmarks.into_iter().map(landmark).collect();
        object.code_digest = self.code_digest;
        object.outline = self.outline.to_numbers();
    }

    /// Which 64-bit Linux this is, if any, by where it is linked.
    fn linux_arch(&self) -> Option<Arch> {
        let holds =
            |arch: &Arch| self.landmarks.iter().any(|(_, at)| arch.linux_window().contains(at));
        [Arch::X86, Arch::Arm64].into_iter().find(holds)
    }

    /// Whether an ELF is a user program, and so need not fit this kernel.
    fn takes_for_program(&self, header: &Header) -> bool {
        let is_linux = self.linux_arch().is_some();
        let is_this_kernel = !self.build_id.is_empty() && header.build_id() == self.build_id;
        header.is_user_program(is_linux) && !is_this_kernel
    }
}

/// A file of names that has not yet been checked against a kernel.
#[derive(Debug)]
pub struct SymbolFile {
    build_id: Vec<u8>,
    /// Empty unless it is an ELF that holds its code.
    code_digest: Vec<u8>,
    symbols: SymbolTable,
}

impl SymbolFile {
    /// Reads an ELF, a kernel image, a System.map, the output of `nm`, or a copy of /proc/kallsyms.
    pub fn parse(bytes: &[u8]) -> Result<Self, SymbolFileError> {
        if !is_image(bytes) {
            let symbols = listing::parse(&String::from_utf8_lossy(bytes))?;
            return Ok(Self { build_id: Vec::new(), code_digest: Vec::new(), symbols });
        }
        // A debug file has symbols, but is no kernel: its segments are hollow.
        if bytes.starts_with(elf::MAGIC) {
            let elf = Elf::parse(bytes)?;
            let symbols = elf.symbols(SymbolBudget::for_file(bytes.len()))?;
            if !symbols.is_empty() {
                let (build_id, code_digest) = (elf.build_id().to_vec(), elf.code_digest());
                return Ok(Self { build_id, code_digest, symbols });
            }
        }
        match Kernel::parse(bytes) {
            Ok(kernel) if !kernel.symbols().is_empty() => {
                let (build_id, symbols) = (kernel.build_id().to_vec(), kernel.symbols().clone());
                Ok(Self { build_id, code_digest: Vec::new(), symbols })
            }
            Ok(_) | Err(ImageError::NotAKernel(_) | ImageError::No32BitEntry) => {
                Err(SymbolFileError::Stripped)
            }
            Err(error) => Err(error.into()),
        }
    }

    /// The file's names at the link-time addresses of `target`, if it is of the same build.
    pub fn fit(&self, target: &Identity<'_>) -> Result<SymbolTable, SymbolFileError> {
        if !self.build_id.is_empty() && !target.build_id.is_empty() {
            if self.build_id != target.build_id {
                let (found, expected) = (hex(&self.build_id), hex(target.build_id));
                return Err(SymbolFileError::OtherBuildId { found, expected });
            }
            if self.slide(target).is_ok_and(|slide| slide != 0) {
                return Err(SymbolFileError::LinkedElsewhere);
            }
            return Ok(self.symbols.clone());
        }
        if !self.code_digest.is_empty() && !target.code_digest.is_empty() {
            if self.code_digest != target.code_digest {
                return Err(SymbolFileError::OtherCode);
            }
            return Ok(self.symbols.clone());
        }
        self.fit_by_addresses(target).map_err(|cause| match self.fits_in_other_radix(target) {
            true => SymbolFileError::NotHexadecimal,
            false => cause,
        })
    }

    fn fit_by_addresses(&self, target: &Identity<'_>) -> Result<SymbolTable, SymbolFileError> {
        let symbols = self.symbols.without_slide(self.slide(target)?);
        if !target.outline.is_empty() {
            // A position-independent Arm kernel is linked at zero, and a raw one does not say so.
            let bases = [Arch::Arm64, Arch::Arm].map(Arch::raw_load_address);
            let is_at_zero = symbols.lookup(0).is_some();
            let moved = bases.into_iter().filter(|_| is_at_zero).find_map(|base| {
                outline_check::confine(symbols.without_slide(base.wrapping_neg()), &target.outline)
                    .ok()
            });
            moved.map_or_else(|| outline_check::confine(symbols, &target.outline), Ok)
        } else if symbols.len() >= MANY_FUNCTIONS && symbols.may_lack_statics() {
            Err(SymbolFileError::OnlyGlobals)
        } else {
            Ok(symbols)
        }
    }

    /// Decimal and octal addresses pass for hexadecimal ones. In their own radix they match.
    fn fits_in_other_radix(&self, target: &Identity<'_>) -> bool {
        let is_known = |address: &u64| {
            target.landmarks.iter().any(|(_, it)| it == address)
                || target.outline.is_start(*address)
        };
        [10, 8].into_iter().any(|radix| {
            let reread = |address| u64::from_str_radix(&format!("{address:x}"), radix).ok();
            let addresses: Option<Vec<_>> = self.symbols.addresses().map(reread).collect();
            addresses.is_some_and(|all| all.iter().any(is_known))
        })
    }

    /// The one distance by which all the landmarks that the file has are displaced.
    fn slide(&self, target: &Identity<'_>) -> Result<u64, SymbolFileError> {
        let landmarks = &target.landmarks;
        let alignment = target.linux_arch().unwrap_or_default().slide_alignment();
        let mut agreed = None;
        for &(name, linked) in landmarks {
            let Some(listed) = self.symbols.address_of(name) else { continue };
            let slide = listed.wrapping_sub(linked);
            // A distance that KASLR cannot produce means that the code itself has changed.
            if slide % alignment != 0 || *agreed.get_or_insert(slide) != slide {
                return Err(SymbolFileError::MisplacedLandmark(name.to_owned()));
            }
        }
        match (agreed, landmarks.first()) {
            (None, Some(&(name, _))) => Err(SymbolFileError::NoLandmark(name.to_owned())),
            _ => Ok(agreed.unwrap_or(0)),
        }
    }
}

/// Linux's magic numbers are letters, which a name in a listing may spell at just the right place.
fn is_image(bytes: &[u8]) -> bool {
    bytes.starts_with(elf::MAGIC)
        || bytes.contains(&0) && (is_bzimage(bytes) || is_arm_image(bytes) || is_uki(bytes))
}

pub(super) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
