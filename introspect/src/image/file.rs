//! Reads a file that the user named, which may be huge, or a pipe or a device with no end.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::time::SystemTime;

use rustix::fs::{CWD, Mode, OFlags, openat};

/// Only reading shows how long a pipe or a device is, so it is given less than a file.
const MAX_STREAM: u64 = 512 << 20;

/// The contents of `path`. More than `limit` bytes, or 512 MiB from a pipe or a device, are an
/// error that names the limit.
pub fn read(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    read_rest(&File::open(path)?, Vec::new(), limit)
}

/// When `path` was last written, if it is a regular file.
pub fn modified(path: &Path) -> Option<SystemTime> {
    path.metadata().ok().filter(|about| about.is_file())?.modified().ok()
}

/// Opens an absolute `path` that has no link in it. A guest with a writable share can make links
/// at any moment, and they may lead anywhere.
pub(crate) fn open_without_links(path: &Path) -> Option<File> {
    let flags = OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let mut folder = openat(CWD, "/", flags | OFlags::PATH, Mode::empty()).ok()?;
    for name in path.parent()?.strip_prefix("/").ok()? {
        folder = openat(&folder, name, flags | OFlags::PATH, Mode::empty()).ok()?;
    }
    openat(&folder, path.file_name()?, flags | OFlags::NONBLOCK, Mode::empty()).ok().map(File::from)
}

/// Like [`read`], for a `file` whose first `bytes` have been read.
pub(crate) fn read_rest(mut file: &File, mut bytes: Vec<u8>, limit: u64) -> io::Result<Vec<u8>> {
    // A file in /proc claims to be empty, as a pipe does.
    let size = Some(file.metadata()?.len()).filter(|&size| size > 0);
    let is_stream = size.is_none() && limit > MAX_STREAM;
    let limit = if is_stream { MAX_STREAM } else { limit };
    let too_large = || {
        let message = match (is_stream, limit >> 20) {
            (true, mib) => format!("it is over {mib} MiB, the limit of a pipe or a device"),
            (false, mib @ ..1024) => format!("it is over the limit of {mib} MiB"),
            (false, mib) => format!("it is over the limit of {} GiB", mib >> 10),
        };
        io::Error::new(io::ErrorKind::FileTooLarge, message)
    };
    let room = Some(size.unwrap_or(limit)).filter(|&it| it <= limit).ok_or_else(too_large)?;
    // Growing by doubling could take twice the limit. What is set aside costs nothing until used.
    bytes.try_reserve_exact(usize::try_from(room).unwrap_or(0).saturating_sub(bytes.len()))?;
    file.take(limit.saturating_sub(bytes.len() as u64)).read_to_end(&mut bytes)?;
    if bytes.len() as u64 >= limit && file.read(&mut [0])? > 0 {
        return Err(too_large());
    }
    bytes.shrink_to_fit();
    Ok(bytes)
}
