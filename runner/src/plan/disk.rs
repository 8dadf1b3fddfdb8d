//! Opens, checks and flushes the disks, and finds what the built-in init needs to use them.

use std::env;
use std::ffi::OsStr;
use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use tprof_guest_images::modules::Tree;
use tprof_guest_images::storage::{self, Root, Storage};
use tprof_introspect::image::Kernel;
use tprof_machine::{Disk, DiskAccess, DiskFailure, Protocol};

use crate::{Error, Options};

const MAX_DISKS: usize = 4;
const WRITE: &str = "write to the disk";
/// A driver, and a function that shows it to be built in.
type Driver = (&'static str, &'static str);
const BLOCK: Driver = ("virtio_blk", "virtblk_probe");
const PCI: Driver = ("virtio_pci", "virtio_pci_probe");
const MMIO: Driver = ("virtio_mmio", "virtio_mmio_probe");

/// A raw image, to be a disk of the guest.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DiskFile {
    /// The image.
    pub path: PathBuf,
    /// Whether the guest's writes reach it. If not, they are thrown away after the run.
    pub keeps_writes: bool,
}

impl DiskFile {
    /// Reads `FILE[,rw]`. Any other comma belongs to the path.
    pub fn parse(text: &OsStr) -> Self {
        let before = text.as_bytes().strip_suffix(b",rw");
        Self { path: before.map_or(text, OsStr::from_bytes).into(), keeps_writes: before.is_some() }
    }

    fn open(&self) -> Result<Disk, Error> {
        let path = &self.path;
        let failed = || Error::file("open the disk", path);
        let refuse = |why: &str| Err(Error::Refused(format!("the disk {} {why}", path.display())));
        // Opening a FIFO would wait for a writer.
        let metadata = fs::metadata(path).map_err(failed())?;
        if !metadata.is_file() {
            let kind = if metadata.is_dir() { "a directory" } else { "not a regular file" };
            return refuse(&format!("is {kind}; name a raw image"));
        }
        let image = File::options().read(true).write(self.keeps_writes).open(path);
        let (image, bytes) = (image.map_err(failed())?, metadata.len());
        let mut magic = [0; 4];
        if image.read_exact_at(&mut magic, 0).is_ok() && magic == *b"QFI\xfb" {
            return refuse("is a qcow2 image; convert it with qemu-img convert -O raw");
        } else if bytes == 0 {
            return refuse("is empty; give it a size with truncate -s");
        } else if !bytes.is_multiple_of(Disk::SECTOR) {
            return refuse("is not a multiple of 512 bytes; pad it with truncate -s %512");
        } else if !self.keeps_writes && bytes > Disk::MAX_WITH_SCRATCH {
            return refuse("is over 1 TiB, which needs ,rw");
        }
        match if self.keeps_writes { image.try_lock() } else { image.try_lock_shared() } {
            Err(TryLockError::WouldBlock) => {
                return refuse("is in use, and with ,rw it cannot be shared; wait, or use a copy");
            }
            Err(TryLockError::Error(cause)) if self.keeps_writes => return Err(failed()(cause)),
            // A file system without locks can still be read.
            _ => {}
        }
        Ok(Disk::new(image, (!self.keeps_writes).then(|| scratch(bytes)).transpose()?))
    }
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
    files.iter().map(DiskFile::open).collect()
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
                result = result.and(Err(explain(failure, path, disk)));
            }
            if disk.scratch.is_none() {
                result = result.and(disk.image.sync_data().map_err(Error::file(WRITE, path)));
            }
        }
        result
    }
}

fn explain(failure: DiskFailure, path: &Path, disk: &Disk) -> Error {
    let mut cause = io::Error::from_raw_os_error(failure.errno);
    if failure.access == DiskAccess::Read {
        return Error::file("read the disk", path)(cause);
    }
    // Virtio has one status for every failure, so on the emulated host each is EIO.
    let file = disk.scratch.as_ref().unwrap_or(&disk.image);
    if failure.errno == Errno::IO.raw_os_error() && is_out_of_room(file) {
        cause = Errno::NOSPC.into();
    }
    let verb = match disk.scratch {
        Some(_) => "write to the scratch file, in $TMPDIR or else /var/tmp, of the disk",
        None => WRITE,
    };
    Error::file(verb, path)(cause)
}

fn is_out_of_room(file: &File) -> bool {
    /// A file system may refuse a write while it still has a few blocks.
    const LITTLE: u64 = 1 << 20;
    rustix::fs::fstatvfs(file).is_ok_and(|it| it.f_bavail.saturating_mul(it.f_frsize) < LITTLE)
}

/// The files behind `disks`, in the order in which [`assemble`] takes them.
pub(crate) fn take_apart(disks: &[Disk]) -> io::Result<Vec<File>> {
    let files = disks.iter().flat_map(|disk| [Some(&disk.image), disk.scratch.as_ref()]);
    files.flatten().map(|file| file.try_clone()).collect()
}

/// Puts disks together again, given whether each has a scratch file.
pub(crate) fn assemble(
    has_scratch: &[bool],
    open: impl Fn(u8) -> io::Result<File>,
) -> io::Result<Vec<Disk>> {
    let mut count = 0;
    let mut next = || {
        count += 1;
        open(count - 1)
    };
    has_scratch.iter().map(|has| Ok(Disk::new(next()?, has.then(&mut next).transpose()?))).collect()
}

/// The built-in init's work on `disks`.
pub(crate) fn storage(
    options: &Options,
    kernel: &Kernel,
    protocol: Protocol,
    disks: &[Disk],
) -> Result<Storage, Error> {
    let mut storage = Storage::default();
    let named_tree = options.modules.as_deref().map(|it| Tree::find(it, kernel.version()));
    let named_tree = named_tree.transpose().map_err(unfit_modules)?;
    let has_command = !options.payload.command.is_empty();
    if options.initrd.is_some() && !has_command {
        return Ok(storage);
    }
    let names: Vec<_> = ('a'..).take(disks.len()).map(|it| format!("/dev/vd{it}")).collect();
    storage.root = root(options, disks, &names)?;
    if disks.is_empty() || !has_command && storage.root.is_none() {
        return Ok(storage);
    }
    storage.disks = names;

    let symbols = kernel.symbols();
    let drivers = [if protocol.is_arm() { MMIO } else { PCI }, BLOCK];
    let lacking = drivers.iter().filter(|it| symbols.address_of(it.1).is_none());
    let lacking: Vec<_> = lacking.map(|it| it.0).collect();
    let beside = || Tree::beside(options.kernel.as_deref()?, kernel.version()?);
    let Some(tree) = named_tree.or_else(beside) else {
        // Of a kernel without symbols, only a boot can tell.
        if lacking.is_empty() || symbols.address_of("start_kernel").is_none() {
            return Ok(storage);
        }
        return Err(Error::Refused(format!(
            "--disk needs {}, which this kernel has neither built in nor beside it; name its \
             modules with --modules",
            lacking.join(" and ")
        )));
    };

    let mut types = Vec::new();
    for found in disks.iter().map(|disk| storage::file_systems(&disk.image)) {
        // A blank disk is likely to be formatted by the command.
        types.extend(if found.is_empty() { vec!["ext4"] } else { found });
    }
    types.extend(storage.root.iter().flat_map(|root| &root.types).map(String::as_str));
    let optional: Vec<_> = types.into_iter().flat_map(storage::drivers).collect();
    storage.modules = tree.resolve(&lacking, &optional).map_err(unfit_modules)?;
    Ok(storage)
}

fn root(options: &Options, disks: &[Disk], names: &[String]) -> Result<Option<Root>, Error> {
    let Some(mut root) = options.append.as_deref().and_then(Root::named_in) else {
        return Ok(None);
    };
    let refuse = |why| Err(Error::Refused(format!("root={} {why}", root.device)));
    let whole = root.device.trim_end_matches(|it: char| it.is_ascii_digit());
    let disk = match names.iter().zip(disks).find(|it| it.0 == whole) {
        Some((_, disk)) => disk,
        None if disks.is_empty() && !whole.starts_with("/dev/vd") => return Ok(None),
        None => return refuse("is on no --disk; the first is /dev/vda, with /dev/vda1 and so on"),
    };
    root.keeps_writes = disk.scratch.is_none();
    if root.types.is_empty() {
        root.types = storage::file_systems(&disk.image).into_iter().map(Into::into).collect();
    }
    if root.types.is_empty() {
        return refuse("holds no file system that is known here; name its type with rootfstype=");
    }
    Ok(Some(root))
}

fn unfit_modules(cause: io::Error) -> Error {
    Error::Refused(format!("cannot use the kernel's modules: {cause}; check --modules"))
}
