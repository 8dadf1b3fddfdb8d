//! Reads one file of a tree.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

use object::{Object, ObjectSection, ReadCache, ReadRef};
use rustix::fs::{Mode, OFlags};
use tprof_introspect::image::{Compression, file};

/// Bounds a damaged stream. KVM with its debug information is a fraction of this.
const MAX_MODULE_BYTES: u64 = 256 << 20;

/// Calls `read` with a path that is sure to lead to a regular file of the same name as `path`. A
/// tree may lie in a writable share, where the guest can put a link to any other file.
fn checked<T>(path: &Path, read: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    let held = File::from(rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?);
    let sure = Path::new("/proc/self/fd").join(held.as_raw_fd().to_string());
    if !held.metadata()?.is_file() || fs::read_link(&sure)?.file_name() != path.file_name() {
        return Err(io::Error::other("it is not a regular file of that name"));
    }
    read(&sure)
}

pub(super) fn read(path: &Path) -> io::Result<Vec<u8>> {
    checked(path, |path| file::read(path, MAX_MODULE_BYTES))
}

pub(super) fn unpack(path: &Path) -> io::Result<Vec<u8>> {
    let bytes = read(path)?;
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
            Self::of(&ReadCache::new(checked(path, |path| File::open(path))?))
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
