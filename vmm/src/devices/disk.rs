//! A disk's bytes: an image, and perhaps a scratch file that takes the writes in its place.
//!
//! A written sector has the same offset in the scratch file as in the image, and one bit says
//! which of the two holds it. A guest writes whole sectors only, so nothing is ever copied up.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, OnceLock};

use parking_lot::RwLock;
use serde::{Deserialize, Serialize};

use super::Effect;
use crate::Stop;

const SECTOR: usize = 512;

/// The open files behind a disk. They may be block devices, and opened with `O_DIRECT`.
#[derive(Clone, Debug)]
pub struct Disk {
    /// What the guest finds on the disk.
    pub image: Arc<File>,
    /// If there is one, it takes the writes and the image is only read.
    pub scratch: Option<Arc<File>>,
    /// The first access that the host refused, and its error number.
    failure: Arc<OnceLock<(DiskAccess, i32)>>,
}

/// What the host was asked to do with a disk's files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DiskAccess {
    /// To read.
    Read,
    /// To write, or to flush what was written.
    Write,
}

/// An access that the host refused. It ends the run: the guest's programs may have been told long
/// before that their writes had succeeded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DiskFailure {
    /// The disk's index in [`Config::disks`](crate::Config::disks).
    pub disk: usize,
    /// What failed.
    pub access: DiskAccess,
    /// The host's error number.
    pub errno: i32,
}

impl DiskFailure {
    pub(crate) fn among(disks: &[Disk]) -> Option<Self> {
        disks.iter().enumerate().find_map(|(disk, files)| {
            let &(access, errno) = files.failure.get()?;
            Some(Self { disk, access, errno })
        })
    }
}

/// For a vCPU that may just have served a queue.
pub(crate) fn stop_if_failed(disks: &[Disk]) -> Effect {
    if DiskFailure::among(disks).is_some() { Effect::Stop(Stop::Asked) } else { Effect::None }
}

impl Disk {
    /// The unit of a disk's size, and of every access.
    pub const SECTOR: u64 = SECTOR as u64;
    /// The largest image that can have a scratch file. Its map of written sectors is 256 MiB.
    pub const MAX_WITH_SCRATCH: u64 = 1 << 40;

    /// See the fields.
    pub fn new(image: File, scratch: Option<File>) -> Self {
        Self { image: image.into(), scratch: scratch.map(Arc::new), failure: Arc::default() }
    }

    /// Passes on the result of an access, and remembers the first failure.
    fn note(&self, access: DiskAccess, result: io::Result<()>) -> io::Result<()> {
        result.inspect_err(|error| {
            self.failure.get_or_init(|| (access, error.raw_os_error().unwrap_or(libc::EIO)));
        })
    }
}

/// A disk in use. Every access must be to whole sectors below [`Store::sectors`].
pub(crate) struct Store {
    disk: Disk,
    sectors: u64,
    /// A bit for each sector, set if the scratch file has it. Empty if there is no such file.
    written: RwLock<Vec<u64>>,
}

impl Store {
    pub(crate) fn new(disk: Disk) -> io::Result<Self> {
        // A block device's metadata has no length.
        let bytes = (&*disk.image).seek(SeekFrom::End(0))?;
        let sectors = bytes / Disk::SECTOR;
        let words = match disk.scratch {
            Some(_) if bytes > Disk::MAX_WITH_SCRATCH => Err(io::ErrorKind::FileTooLarge)?,
            Some(_) => usize::try_from(sectors.div_ceil(64)).map_err(io::Error::other)?,
            None => 0,
        };
        Ok(Self { disk, sectors, written: vec![0; words].into() })
    }

    pub(crate) fn sectors(&self) -> u64 {
        self.sectors
    }

    pub(crate) fn read(&self, mut sector: u64, mut into: &mut [u8]) -> io::Result<()> {
        while !into.is_empty() {
            let (is_written, alike) = self.run_at(sector, into.len().div_ceil(SECTOR));
            let (run, rest) = into.split_at_mut(into.len().min(alike * SECTOR));
            let file = if is_written { self.written_file() } else { &self.disk.image };
            self.disk.note(DiskAccess::Read, file.read_exact_at(run, sector * Disk::SECTOR))?;
            (sector, into) = (sector + alike as u64, rest);
        }
        Ok(())
    }

    pub(crate) fn write(&self, sector: u64, bytes: &[u8]) -> io::Result<()> {
        let written = self.written_file().write_all_at(bytes, sector * Disk::SECTOR);
        self.disk.note(DiskAccess::Write, written)?;
        let mut map = self.written.write();
        for (word, bit) in (sector..).take(bytes.len() / SECTOR).map(place_in_map) {
            if let Some(word) = map.get_mut(word) {
                *word |= bit;
            }
        }
        Ok(())
    }

    /// Writes that will be thrown away need not survive a power cut.
    pub(crate) fn flush(&self) -> io::Result<()> {
        if self.disk.scratch.is_some() {
            return Ok(());
        }
        self.disk.note(DiskAccess::Write, self.disk.image.sync_data())
    }

    fn written_file(&self) -> &File {
        self.disk.scratch.as_ref().unwrap_or(&self.disk.image)
    }

    /// Whether the scratch file has `first`, and for how many sectors, up to `most`, that holds.
    fn run_at(&self, first: u64, most: usize) -> (bool, usize) {
        let map = self.written.read();
        let has = |sector| {
            let (word, bit) = place_in_map(sector);
            map.get(word).is_some_and(|word| word & bit != 0)
        };
        (has(first), (first..).take(most).take_while(|&it| has(it) == has(first)).count())
    }
}

fn place_in_map(sector: u64) -> (usize, u64) {
    (usize::try_from(sector / 64).unwrap_or(usize::MAX), 1 << (sector % 64))
}
