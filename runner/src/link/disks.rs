//! Passes disks to an engine on the emulated host, which gets their files as block devices.

use std::fs::File;
use std::io;

use tprof_machine::Disk;

/// The files behind `disks`, in the order in which [`from_files`] takes them.
pub(crate) fn to_files(disks: &[Disk]) -> io::Result<Vec<File>> {
    let files = disks.iter().flat_map(|disk| [Some(&disk.image), disk.scratch.as_ref()]);
    files.flatten().map(|file| file.try_clone()).collect()
}

/// Rebuilds the disks, given whether each has a scratch file.
pub(crate) fn from_files(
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
