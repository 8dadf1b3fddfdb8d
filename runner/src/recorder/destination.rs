//! Creates the profile without overwriting another run's file.
//!
//! A profile is begun as a draft, with no name. Only once that has worked does the last one become
//! `NAME.old`, so a full disk loses nothing. A run holds a lock on its profile from before the
//! file has its name until the run ends, however it ends. Another run that finds `NAME` locked
//! leaves it alone, and goes on to `NAME.2`, `NAME.3` and so on.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::Access;
use rustix::io::Errno;
use tprof_files::{Draft, follow_links, open_parent};
use tprof_profile::{Batch, Writer};

use crate::Error;

const VERB: &str = "write the profile";
const OLD: &str = "old";
/// How many runs can ask for one name at a time.
const MAX_CONCURRENT_RUNS: u32 = 1000;
/// A profile holds the command line and the guest's code, so only its owner may read it.
const MODE: u32 = 0o600;

/// A place where a profile can be written. Nothing there has been touched yet.
pub(super) struct Destination {
    /// As the user wrote it.
    asked: PathBuf,
    /// With links followed: this is the file that gets replaced.
    real: PathBuf,
    /// Whether that is a pipe or a device, which is written as it is.
    is_stream: bool,
}

/// A profile that has been begun.
pub(super) struct Output {
    pub(super) path: PathBuf,
    /// Whether `path` was chosen because another run is writing the one that was asked for.
    pub(super) is_redirected: bool,
    pub(super) writer: Writer<File>,
}

impl Output {
    pub(super) fn write(&mut self, batch: &Batch) -> Result<(), Error> {
        self.writer.write(batch).map_err(|cause| Error::file(VERB, &self.path)(cause))
    }
}

impl Destination {
    pub(super) fn check(path: &Path) -> Result<Self, Error> {
        let real = follow_links(path);
        let can_create = || locked_draft(&real).map(drop);
        let can_write = || match rustix::fs::access(path, Access::WRITE_OK) {
            // Another run has just moved it away.
            Err(Errno::NOENT) => Ok(()),
            answer => answer.map_err(io::Error::from),
        };
        let is_stream = match fs::metadata(path) {
            Ok(it) if it.is_dir() => Err(ErrorKind::IsADirectory.into()),
            Ok(it) if it.is_file() => can_write().and_then(|()| can_create()).map(|()| false),
            Ok(_) => can_write().map(|()| true),
            Err(error) if error.kind() == ErrorKind::NotFound => can_create().map(|()| false),
            Err(error) => Err(error),
        };
        let is_stream = is_stream.map_err(Error::file(VERB, path))?;
        Ok(Self { asked: path.into(), real, is_stream })
    }

    /// Starts the profile with `first`.
    pub(super) fn create(self, first: &Batch) -> Result<Output, Error> {
        let begin = |file| {
            let mut writer = Writer::new(file)?;
            writer.write(first).map(|()| writer)
        };
        let failed = || Error::file(VERB, &self.asked);
        if self.is_stream {
            let writer = File::create(&self.asked).and_then(begin).map_err(failed())?;
            return Ok(Output { path: self.asked, is_redirected: false, writer });
        }
        let mut draft = locked_draft(&self.real).map_err(failed())?;
        let writer = draft.file().try_clone().and_then(begin).map_err(failed())?;
        for number in 1..=MAX_CONCURRENT_RUNS {
            let is_redirected = number > 1;
            let extension = if is_redirected { number.to_string() } else { String::new() };
            let path = self.real.with_added_extension(extension);
            if !move_to_old(&path)? {
                continue;
            }
            match draft.publish_new(path.file_name().unwrap_or_default()) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                named => {
                    named.map_err(failed())?;
                    let path = if is_redirected { path } else { self.asked };
                    return Ok(Output { path, is_redirected, writer });
                }
            }
        }
        let path = self.asked.display();
        Err(Error::Refused(format!(
            "{MAX_CONCURRENT_RUNS} runs are writing {path}; give -o another name"
        )))
    }
}

/// The name that a new profile at `path` moves the last one to, if there is one.
pub(crate) fn old_name(path: &Path) -> Option<PathBuf> {
    path.is_file().then(|| follow_links(path).with_added_extension(OLD))
}

fn locked_draft(beside: &Path) -> io::Result<Draft> {
    let draft = Draft::new(open_parent(beside)?, MODE)?;
    // A file system without locks can still take a profile.
    _ = draft.file().try_lock();
    Ok(draft)
}

/// Keeps any profile at `path` as `NAME.old`. False if another run is writing it, or moving it.
fn move_to_old(path: &Path) -> Result<bool, Error> {
    // NFS locks only a file that is open for writing.
    let last = match File::options().read(true).write(true).open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(true),
        opened => opened.map_err(Error::file(VERB, path))?,
    };
    if matches!(last.try_lock(), Err(TryLockError::WouldBlock)) {
        return Ok(false);
    }
    // Until we had the lock, another run could put its own file in this one's place.
    let identity = |file: io::Result<fs::Metadata>| file.ok().map(|it| (it.dev(), it.ino()));
    if identity(last.metadata()) != identity(fs::metadata(path)) {
        return Ok(false);
    }
    let old = path.with_added_extension(OLD);
    fs::rename(path, &old).map(|()| true).map_err(Error::file("keep the last profile as", &old))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::sync::Barrier;
    use std::thread;

    use super::*;

    fn begin(path: &Path) -> Output {
        Destination::check(path).unwrap().create(&Batch::default()).unwrap()
    }

    #[test]
    fn runs_that_start_together_each_get_a_file_and_keep_the_last_profile() {
        const RUNS: usize = 8;
        for _ in 0..50 {
            let (folder, start) = (tempfile::tempdir().unwrap(), Barrier::new(RUNS));
            let path = folder.path().join("p");
            fs::write(&path, "earlier").unwrap();
            let outputs = thread::scope(|scope| {
                let run = || (start.wait(), begin(&path)).1;
                [(); RUNS].map(|()| scope.spawn(run)).map(|run| run.join().unwrap())
            });
            let mut expected = BTreeSet::from(outputs.each_ref().map(|it| it.path.clone()));
            assert_eq!(expected.len(), RUNS);
            expected.insert(folder.path().join("p.old"));
            let found = fs::read_dir(&folder).unwrap().map(|it| it.unwrap().path());
            assert_eq!(found.collect::<BTreeSet<_>>(), expected);
            assert_eq!(fs::read(folder.path().join("p.old")).unwrap(), b"earlier");
        }
    }

    #[test]
    fn a_link_stays_whether_or_not_its_file_exists() {
        let folder = tempfile::tempdir().unwrap();
        let at = |name| folder.path().join(name);
        std::os::unix::fs::symlink("real", at("link")).unwrap();
        for _ in 0..2 {
            assert!(!begin(&at("link")).is_redirected);
            assert!(at("link").is_symlink() && at("real").is_file());
        }
        assert!(at("real.old").is_file());
    }
}
