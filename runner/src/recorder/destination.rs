//! Gives a new profile its name, at the cost of no other.
//!
//! A profile is begun under a passing name. Only once that has worked does the last one become
//! `NAME.old`, so a full disk displaces nothing. A run holds a lock on its profile from before the
//! file has its name until the run ends, however it ends. Another run that finds `NAME` locked
//! leaves it alone, and goes on to `NAME.2`, `NAME.3` and so on.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, ErrorKind};
use std::iter;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::Access;
use tempfile::{PathPersistError, TempPath};
use tprof_profile::{Batch, Writer};

use crate::Error;

pub(super) const VERB: &str = "write the profile";
/// How many runs can ask for one name at a time.
const MAX_RIVALS: u32 = 1000;
/// How many symbolic links Linux follows (path_resolution(7)).
const MAX_LINKS: usize = 40;

/// A place where a profile can be written. Nothing there has been touched yet.
pub(super) struct Destination {
    /// As the user wrote it.
    asked: PathBuf,
    /// It is the file behind a link that gets replaced.
    real: PathBuf,
    /// Whether that is a pipe or a device, which is written as it is.
    is_stream: bool,
}

/// A profile that has been begun.
pub(super) struct Output {
    pub(super) path: PathBuf,
    /// Whether `path` stands in for one that another run has.
    pub(super) is_diverted: bool,
    pub(super) writer: Writer<File>,
}

impl Destination {
    pub(super) fn check(path: &Path) -> Result<Self, Error> {
        let links = iter::successors(Some(path.to_owned()), |link| {
            Some(link.with_file_name(fs::read_link(link).ok()?))
        });
        let real = links.take(MAX_LINKS + 1).last().unwrap_or_default();
        let can_create =
            || tempfile::tempfile_in(folder_of(&real)).map(drop).map_err(|it| it.kind().into());
        let can_write = || rustix::fs::access(path, Access::WRITE_OK).map_err(io::Error::from);
        let is_stream = match fs::metadata(path) {
            Ok(it) if it.is_dir() => Err(ErrorKind::IsADirectory.into()),
            Ok(it) if it.is_file() => can_write().and_then(|()| can_create()).map(|()| false),
            Ok(_) => can_write().map(|()| true),
            Err(error) if error.kind() == ErrorKind::NotFound => can_create().map(|()| false),
            Err(error) => Err(error),
        };
        Ok(Self {
            is_stream: is_stream.map_err(Error::file(VERB, path))?,
            asked: path.into(),
            real,
        })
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
            return Ok(Output { path: self.asked, is_diverted: false, writer });
        }
        let (file, mut draft) = locked_draft(folder_of(&self.real)).map_err(failed())?;
        let writer = begin(file).map_err(failed())?;
        for turn in 1..=MAX_RIVALS {
            let is_diverted = turn > 1;
            let extension = if is_diverted { turn.to_string() } else { String::new() };
            let path = self.real.with_added_extension(extension);
            if !vacate(&path)? {
                continue;
            }
            match draft.persist_noclobber(&path) {
                Err(lost) if lost.error.kind() == ErrorKind::AlreadyExists => draft = lost.path,
                named => {
                    // Some file systems have no rename that refuses to replace.
                    let named = named.or_else(|it: PathPersistError| it.path.persist(&path));
                    named.map_err(|it| failed()(it.error))?;
                    let path = if is_diverted { path } else { self.asked };
                    return Ok(Output { path, is_diverted, writer });
                }
            }
        }
        let path = self.asked.display();
        Err(Error::Refused(format!("{MAX_RIVALS} runs are writing {path}; give -o another name")))
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// A new file, which goes away unless it is given another name.
fn locked_draft(folder: &Path) -> io::Result<(File, TempPath)> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(".tprof-").permissions(Permissions::from_mode(0o666));
    let (file, path) = builder.tempfile_in(folder).map_err(|it| it.kind())?.into_parts();
    // A file system without locks can still take a profile.
    _ = file.try_lock();
    Ok((file, path))
}

/// Keeps any profile at `path` as `NAME.old`. False if another run is writing it, or moving it.
fn vacate(path: &Path) -> Result<bool, Error> {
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
    let old = path.with_added_extension("old");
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
            assert!(!begin(&at("link")).is_diverted);
            assert!(at("link").is_symlink() && at("real").is_file());
        }
        assert!(at("real.old").is_file());
    }
}
