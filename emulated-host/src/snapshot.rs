//! The cache of hosts that have booted. Restoring one is quicker than a boot.
//!
//! A snapshot is QEMU's migration stream. Its name is a digest of what it is made from, and it
//! gets that name only once it is whole. Failing to keep one only makes the next start slower.

use std::cmp::Reverse;
use std::fs::{self, DirBuilder, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::SystemTime;

use rustix::fs::{AtFlags, CWD, Mode, OFlags, linkat, open};
use rustix::process::{Resource, getrlimit};

use crate::{cache_folder, qemu, qmp};

/// Those that were used longest ago are deleted to stay under this.
const MAX_CACHE_BYTES: u64 = 1 << 30;

/// Where the snapshot of one kind of host is, or would be.
pub(crate) struct SnapshotPath(PathBuf);

/// A snapshot that exists.
pub(crate) struct Snapshot(PathBuf);

/// A file without a name, for QEMU to save the host in.
pub(crate) struct UnsavedSnapshot {
    path: PathBuf,
    file: File,
    /// How QEMU reaches `file`.
    path_in_qemu: String,
    monitor: UnixStream,
}

impl SnapshotPath {
    /// The path for a host that has these `settings`, and is made from these `files`.
    pub fn of(settings: impl Hash, files: &[PathBuf]) -> Option<Self> {
        let mut digest = DefaultHasher::new();
        settings.hash(&mut digest);
        // The host's kernel has been told this machine's TSC rate, and a cache may be shared.
        fs::read("/proc/sys/kernel/random/boot_id").ok()?.hash(&mut digest);
        for file in files {
            let it = file.metadata().ok()?;
            (it.dev(), it.ino(), it.size(), it.mtime(), it.mtime_nsec()).hash(&mut digest);
        }
        let name = format!("{:016x}", digest.finish());
        Some(Self(cache_folder()?.join("snapshots").join(name)))
    }

    /// Has QEMU's `command` restore the snapshot, if there is one.
    pub fn restore(&self, command: &mut Command) -> Option<Snapshot> {
        let file = File::open(&self.0).ok()?;
        _ = file.set_modified(SystemTime::now());
        qemu::restore(command, file);
        Some(Snapshot(self.0.clone()))
    }

    /// Gives QEMU's `command` all that it needs to save one, if the cache can be written.
    pub fn prepare_to_save(self, command: &mut Command) -> Option<UnsavedSnapshot> {
        // QEMU would die of passing a limit on a file's size.
        let folder = self.0.parent().filter(|_| getrlimit(Resource::Fsize).current.is_none())?;
        DirBuilder::new().recursive(true).mode(0o700).create(folder).ok()?;
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        let file = File::from(open(folder, flags, Mode::RUSR | Mode::WUSR).ok()?);
        let (monitor, theirs) = UnixStream::pair().ok()?;
        let path_in_qemu = qemu::inherit(command, file.try_clone().ok()?);
        qemu::add_monitor(command, theirs);
        Some(UnsavedSnapshot { path: self.0, file, path_in_qemu, monitor })
    }
}

impl Snapshot {
    /// For one that could not be restored.
    pub fn discard(self) {
        _ = fs::remove_file(self.0);
    }
}

impl UnsavedSnapshot {
    /// Fails only if the host cannot go on.
    pub fn save(self) -> io::Result<()> {
        if qmp::save(&self.monitor, &self.path_in_qemu)? {
            let file = format!("/proc/self/fd/{}", self.file.as_raw_fd());
            // Another run may have been first.
            _ = linkat(CWD, &file, CWD, &self.path, AtFlags::SYMLINK_FOLLOW);
            self.path.parent().inspect(|folder| prune(folder, MAX_CACHE_BYTES));
        }
        Ok(())
    }
}

fn prune(folder: &Path, most_bytes: u64) {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut files: Vec<_> =
        entries.filter_map(|it| Some((it.metadata().ok()?, it.path()))).collect();
    files.sort_by_key(|(about, _)| Reverse(about.modified().ok()));
    let mut bytes = 0;
    for (about, path) in files {
        bytes += about.len();
        if bytes > most_bytes {
            _ = fs::remove_file(path);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use super::*;

    #[test]
    fn pruning_keeps_those_that_were_used_last() {
        let folder = tempfile::tempdir().unwrap();
        for (name, used) in [("a", 2), ("b", 1), ("c", 3)] {
            let file = File::create(folder.path().join(name)).unwrap();
            file.set_len(100).unwrap();
            file.set_modified(UNIX_EPOCH + Duration::from_secs(used)).unwrap();
        }
        prune(folder.path(), 299);
        assert_eq!(["a", "b", "c"].map(|it| folder.path().join(it).exists()), [true, false, true]);
    }

    #[test]
    fn a_changed_setting_or_file_has_another_place() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let place = |cpus: u32| SnapshotPath::of(cpus, &[file.path().into()]).unwrap().0;
        let first = place(1);
        assert!(place(1) == first && place(2) != first);
        file.as_file().set_modified(UNIX_EPOCH).unwrap();
        assert_ne!(place(1), first);
    }
}
