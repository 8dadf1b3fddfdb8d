//! Opens, checks and flushes the disks.

use std::env;
use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use tprof_machine::{Disk, DiskAccess, DiskFailure};

use crate::{DiskFile, Error};

const MAX_DISKS: usize = 4;
const WRITE: &str = "write to the disk";

/// Formats that are not raw, each with its magic number and the offset of that.
const OTHER_FORMATS: [(&str, &[u8], u64); 8] = [
    ("qcow2", b"QFI\xfb", 0),
    ("QED", b"QED\0", 0),
    ("VMDK", b"KDMV", 0),
    ("VMDK", b"COWD", 0),
    ("VMDK", b"# Disk DescriptorFile", 0),
    ("VHDX", b"vhdxfile", 0),
    ("VHD", b"conectix", 0),
    ("VDI", b"\x7f\x10\xda\xbe", 0x40),
];

fn other_format(image: &File) -> Option<&'static str> {
    OTHER_FORMATS.into_iter().find_map(|(name, magic, offset)| {
        let mut found = vec![0; magic.len()];
        (image.read_exact_at(&mut found, offset).is_ok() && found == magic).then_some(name)
    })
}

fn open_one(file: &DiskFile) -> Result<Disk, Error> {
    let path = &file.path;
    let failed = || Error::file("open the disk", path);
    let refuse = |why: &str| Err(Error::Refused(format!("the disk {} {why}", path.display())));
    // Opening a FIFO would wait for a writer.
    let metadata = fs::metadata(path).map_err(failed())?;
    if !metadata.is_file() {
        let kind = if metadata.is_dir() { "a directory" } else { "not a regular file" };
        return refuse(&format!("is {kind}; name a raw image"));
    }
    let image = File::options().read(true).write(file.keeps_writes).open(path);
    let (image, bytes) = (image.map_err(failed())?, metadata.len());
    if let Some(format) = other_format(&image) {
        return refuse(&format!("is a {format} image; convert it with qemu-img convert -O raw"));
    } else if bytes == 0 {
        return refuse("is empty; give it a size with truncate -s");
    } else if !bytes.is_multiple_of(Disk::SECTOR) {
        return refuse("is not a multiple of 512 bytes; pad it with truncate -s %512");
    } else if !file.keeps_writes && bytes > Disk::MAX_WITH_SCRATCH {
        return refuse("is over 1 TiB, which needs ,rw");
    }
    match if file.keeps_writes { image.try_lock() } else { image.try_lock_shared() } {
        Err(TryLockError::WouldBlock) => {
            return refuse("is in use, and with ,rw it cannot be shared; wait, or use a copy");
        }
        Err(TryLockError::Error(cause)) if file.keeps_writes => return Err(failed()(cause)),
        // A file system without locks can still be read.
        _ => {}
    }
    Ok(Disk::new(image, (!file.keeps_writes).then(|| scratch(bytes)).transpose()?))
}

/// A sparse file with no name. `/tmp` is often in memory, so it is the last choice.
fn scratch(bytes: u64) -> Result<File, Error> {
    let file = match env::var_os("TMPDIR") {
        Some(_) => tempfile::tempfile(),
        None => tempfile::tempfile_in("/var/tmp").or_else(|_| tempfile::tempfile()),
    };
    let file = file.and_then(|file| file.set_len(bytes).map(|()| file));
    file.map_err(Error::file("keep a disk's writes in", &env::temp_dir()))
}

pub(crate) fn open(files: &[DiskFile]) -> Result<Vec<Disk>, Error> {
    if files.len() > MAX_DISKS {
        return Err(Error::Refused(format!("--disk can be given at most {MAX_DISKS} times")));
    }
    files.iter().map(open_one).collect()
}

/// A run's disks, with the paths by which the user knows them.
pub(crate) struct OpenDisks(Vec<(PathBuf, Disk)>);

impl OpenDisks {
    pub(crate) fn new(files: &[DiskFile], disks: &[Disk]) -> Self {
        Self(files.iter().map(|it| it.path.clone()).zip(disks.iter().cloned()).collect())
    }

    /// Flushes the images once the guest has stopped. Fails unless all of its writes are in them.
    pub(crate) fn close(self, failure: Option<DiskFailure>) -> Result<(), Error> {
        let mut result = Ok(());
        for (index, (path, disk)) in self.0.iter().enumerate() {
            if let Some(failure) = failure.filter(|it| it.disk == index) {
                result = result.and(Err(failure_to_error(failure, path, disk)));
            }
            if disk.scratch.is_none() {
                result = result.and(disk.image.sync_data().map_err(Error::file(WRITE, path)));
            }
        }
        result
    }
}

fn failure_to_error(failure: DiskFailure, path: &Path, disk: &Disk) -> Error {
    let mut cause = io::Error::from_raw_os_error(failure.errno);
    if failure.access == DiskAccess::Read {
        return Error::file("read the disk", path)(cause);
    }
    // Virtio has one status for every failure, so on the emulated host each is EIO.
    let file = disk.scratch.as_ref().unwrap_or(&disk.image);
    if failure.errno == Errno::IO.raw_os_error() && is_nearly_full(file) {
        cause = Errno::NOSPC.into();
    }
    let verb = match disk.scratch {
        Some(_) => "write to the scratch file, in $TMPDIR or else /var/tmp, of the disk",
        None => WRITE,
    };
    Error::file(verb, path)(cause)
}

fn is_nearly_full(file: &File) -> bool {
    /// A file system may refuse a write while it still has a few blocks.
    const MIN_FREE: u64 = 1 << 20;
    rustix::fs::fstatvfs(file).is_ok_and(|it| it.f_bavail.saturating_mul(it.f_frsize) < MIN_FREE)
}
