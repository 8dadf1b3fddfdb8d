//! A Linux module's file with DWARF: a `.ko` from a build tree or from a debug package.

use std::borrow::Cow;
use std::path::{Path, PathBuf};

use super::SymbolFileError;
use super::contents::Contents;
use crate::image::elf::{Elf, malformed, relocatable};

/// A file that may have a module's source lines.
#[derive(Debug)]
pub struct ModuleFile {
    /// The module's name, as the kernel spells it.
    pub(crate) name: String,
    pub(crate) path: PathBuf,
    source: Source,
}

#[derive(Debug)]
enum Source {
    /// The user named it. These are its bytes, linked.
    Named(Vec<u8>),
    /// It is one of maybe thousands in a folder, and is read and checked only if it is needed.
    Found { release: Option<String> },
}

impl ModuleFile {
    /// Reads a relocatable file of `size_on_disk`, which unpacks to `bytes`, for Linux `release`.
    pub fn parse(
        path: &Path,
        bytes: Vec<u8>,
        size_on_disk: usize,
        release: Option<&str>,
    ) -> Result<Self, SymbolFileError> {
        let (name, linked) = link(Contents { bytes, size_on_disk }, release)?;
        let name = name.or_else(|| name_of(path)).ok_or(SymbolFileError::NotAModule)?;
        Ok(Self { name, path: path.to_owned(), source: Source::Named(linked) })
    }

    /// Notes a file in a folder, if it is named like a module.
    pub(super) fn found(path: &Path, release: Option<&str>) -> Option<Self> {
        let name = name_of(path)?;
        let source = Source::Found { release: release.map(str::to_owned) };
        Some(Self { name, path: path.to_owned(), source })
    }

    /// Whether the user named this very file, and so expects it to fit.
    pub(crate) fn is_named(&self) -> bool {
        matches!(self.source, Source::Named(_))
    }

    /// The file as a linked ELF, if it has DWARF and is for this kernel.
    pub(crate) fn linked(&self) -> Option<Cow<'_, [u8]>> {
        Some(match &self.source {
            Source::Named(linked) => linked.into(),
            Source::Found { release } => {
                link(Contents::read(&self.path).ok()?, release.as_deref()).ok()?.1.into()
            }
        })
    }
}

/// The module's name, if the file says it, and the file as a linked ELF.
fn link(
    file: Contents,
    release: Option<&str>,
) -> Result<(Option<String>, Vec<u8>), SymbolFileError> {
    let linked = relocatable::link(file.bytes, file.size_on_disk);
    let linked = linked.ok_or_else(|| malformed("it is no sound 64-bit module"))?;
    let elf = Elf::parse(&linked)?;
    // In a separate debug file this section is empty.
    let (_, info) = elf.contents(".modinfo").ok_or(SymbolFileError::NotAModule)?;
    let info = String::from_utf8_lossy(info);
    let value = |key: &str| {
        let value = info.split('\0').find_map(|it| it.strip_prefix(key))?;
        value.split(' ').next().map(str::to_owned)
    };
    if let (Some(found), Some(expected)) = (value("vermagic="), release)
        && found != expected
    {
        return Err(SymbolFileError::OtherRelease { found, expected: expected.to_owned() });
    }
    elf.section(".debug_info").ok_or(SymbolFileError::NoLines)?;
    let name = value("name=");
    Ok((name, linked))
}

/// `dm_mod`, for `dm-mod.ko`, `dm-mod.ko.xz` or `dm-mod.ko.debug`.
fn name_of(path: &Path) -> Option<String> {
    let (name, ending) = path.file_name()?.to_str()?.split_once('.')?;
    (ending == "ko" || ending.starts_with("ko.")).then(|| name.replace('-', "_"))
}
