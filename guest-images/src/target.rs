//! The kind of machine that a payload is packed for.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use object::elf::{self, FileHeader32, FileHeader64};
use object::read::elf::FileHeader;
use object::{Endianness, FileKind};
use tprof_introspect::Arch;

use crate::error::PackError;

const INIT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/init"));

/// The architecture of this program.
pub const HOST_ARCH: Arch = if cfg!(target_arch = "aarch64") { Arch::Arm64 } else { Arch::X86 };

/// What kind of CPU a file is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BuiltFor {
    /// It is no ELF: a script, or data.
    Any,
    Known(Arch),
    Other,
}

impl BuiltFor {
    pub(crate) fn of_file(host: &Path) -> Result<Self, PackError> {
        let (mut header, size) = (Vec::new(), size_of::<FileHeader64<Endianness>>());
        File::open(host)
            .and_then(|file| file.take(size as u64).read_to_end(&mut header))
            .map_err(PackError::reading(host))?;
        Ok(Self::of(&header))
    }

    pub(crate) fn of(contents: &[u8]) -> Self {
        fn machine<Elf: FileHeader>(contents: &[u8]) -> Option<elf::Machine> {
            let header = Elf::parse(contents).ok()?;
            Some(header.e_machine(header.endian().ok()?))
        }
        let machine = match FileKind::parse(contents) {
            Ok(FileKind::Elf32) => machine::<FileHeader32<Endianness>>(contents),
            Ok(FileKind::Elf64) => machine::<FileHeader64<Endianness>>(contents),
            _ => None,
        };
        match machine {
            None => Self::Any,
            Some(elf::EM_X86_64 | elf::EM_386) => Self::Known(Arch::X86),
            Some(elf::EM_AARCH64) => Self::Known(Arch::Arm64),
            Some(elf::EM_ARM) => Self::Known(Arch::Arm),
            Some(_) => Self::Other,
        }
    }

    pub(crate) fn runs_on(self, kernel: Arch) -> bool {
        match self {
            Self::Any => true,
            Self::Known(arch) => kernel.runs(arch),
            Self::Other => false,
        }
    }
}

/// A guest's architecture, and the programs that go with it.
#[derive(Clone)]
pub struct Target {
    pub(crate) arch: Arch,
    pub(crate) init: Vec<u8>,
    pub(crate) root: Option<PathBuf>,
}

impl Target {
    /// A guest whose built-in init is the ELF `init`. Commands, interpreters and libraries are
    /// looked for under `root` first, which is laid out like the root of such a system.
    pub fn new(arch: Arch, init: Vec<u8>, root: Option<PathBuf>) -> Self {
        Self { arch, init, root }
    }

    /// A guest of our own architecture, which runs the host's programs.
    pub fn native() -> Self {
        Self::new(HOST_ARCH, INIT.into(), None)
    }

    /// The root of a system whose programs the guest can run.
    pub fn software_root(&self) -> Option<&Path> {
        self.root.as_deref().or((self.arch == HOST_ARCH).then_some("/".as_ref()))
    }
}

impl fmt::Debug for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Target");
        fields.field("arch", &self.arch).field("root", &self.root).finish_non_exhaustive()
    }
}
