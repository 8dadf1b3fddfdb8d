//! Reads one module's file.

use std::fs::File;
use std::io;
use std::path::Path;

use object::{Object, ObjectSection, ReadCache, ReadRef};
use tprof_introspect::image::{Compression, file};

/// Bounds a damaged stream. KVM with its debug information is a fraction of this.
const MAX_MODULE_BYTES: u64 = 256 << 20;

pub(super) fn unpack(path: &Path) -> io::Result<Vec<u8>> {
    let bytes = file::read(path, MAX_MODULE_BYTES)?;
    match Compression::of(&bytes) {
        Some(compression) => compression.decompress(&bytes, MAX_MODULE_BYTES),
        None => Ok(bytes),
    }
}

/// `.modinfo`, a run of NUL-terminated `key=value` strings.
pub(super) struct Info(String);

impl Info {
    pub(super) fn of<'a>(elf: impl ReadRef<'a>) -> io::Result<Self> {
        let elf = object::File::parse(elf).map_err(io::Error::other)?;
        let info = elf.section_by_name(".modinfo");
        let info = info.ok_or_else(|| io::Error::other("not a module"))?;
        Ok(Self(String::from_utf8_lossy(info.data().map_err(io::Error::other)?).into()))
    }

    /// Reads as little as it can, since a module may have megabytes of debug information.
    pub(super) fn of_file(path: &Path) -> io::Result<Self> {
        if path.extension().is_some_and(|it| it == "ko") {
            Self::of(&ReadCache::new(File::open(path)?))
        } else {
            Self::of(unpack(path)?.as_slice())
        }
    }

    pub(super) fn values(&self, key: &str) -> impl Iterator<Item = &str> {
        self.0.split('\0').filter_map(move |it| it.strip_prefix(key)?.strip_prefix('='))
    }

    /// The words of every value that `key` has.
    pub(super) fn words(&self, key: &str) -> impl Iterator<Item = &str> {
        self.values(key).flat_map(|value| value.split([',', ' '])).filter(|word| !word.is_empty())
    }
}
