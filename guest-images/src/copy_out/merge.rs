//! Resolves conflicts between an entry from the guest and an existing file on the host.
//!
//! The guest replaces only these: a file that the user named as the
//! destination, one that was copied in, or one that an earlier copy left. And it does so only if
//! that has not changed since the run began. Otherwise both versions are kept, and one gets a
//! numbered name, as with `cp --backup=numbered`.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::time::SystemTime;

use tprof_files::{FileSet, Usage};

use super::place::{NewEntry, Place};

/// Something other than a plain replacement.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Conflict {
    /// The guest has a copy of what one of our outputs held before the run.
    StaleCopy,
    /// The host's file is in use by this run, or has changed during it.
    HostKeepsName,
    /// The guest never had the host's file.
    GuestTakesName,
}

#[derive(Debug)]
struct Conflicts {
    first: PathBuf,
    /// Where the version that lost the name `first` went.
    numbered: PathBuf,
    count: u32,
}

#[derive(Debug)]
pub(super) struct Merger {
    pub(super) files: FileSet,
    began: SystemTime,
    conflicts: BTreeMap<Conflict, Conflicts>,
}

impl Merger {
    pub(super) fn new(files: FileSet, began: SystemTime) -> Self {
        Self { files, began, conflicts: BTreeMap::new() }
    }

    /// Puts `new` at `place`, whose name the user chose if it `is_named`, and else the guest.
    pub(super) fn put(&mut self, new: NewEntry, place: &Place, is_named: bool) -> io::Result<()> {
        let Some(old) = place.existing()? else { return new.replace(place) };
        let path = place.path();
        let (usage, was_given) = (self.files.usage_of(&path), self.files.is_copied_in(&path));
        let has_changed = old.is_file()
            && old.modified().is_ok_and(|it| (self.began..=SystemTime::now()).contains(&it));
        let is_protected = usage.is_some() || has_changed;

        let (conflict, numbered) = if was_given
            && old.is_file()
            && usage.is_some_and(Usage::is_result)
        {
            (Conflict::StaleCopy, PathBuf::new())
        } else if (is_protected || was_given && !is_named || !old.is_file()) && new.equals(place) {
            // The file keeps its time and its hard links.
            return Ok(());
        } else if is_protected {
            (Conflict::HostKeepsName, new.put_beside(place)?)
        } else if is_named || was_given || place.is_earlier_copy() || new.equals(place) {
            return new.replace(place);
        } else {
            let numbered = place.move_aside()?;
            new.replace(place)?;
            (Conflict::GuestTakesName, numbered)
        };
        let first = Conflicts { first: path, numbered, count: 0 };
        self.conflicts.entry(conflict).or_insert(first).count += 1;
        Ok(())
    }

    /// A line for each kind of conflict that there has been.
    pub(super) fn notices(&self) -> impl Iterator<Item = String> {
        self.conflicts.iter().map(|(conflict, Conflicts { first, numbered, count })| {
            let what = match conflict {
                Conflict::StaleCopy => format!("kept {first:?}, which this run has written"),
                Conflict::HostKeepsName => format!(
                    "kept {first:?}, which is in use or has changed; the guest's is {numbered:?}"
                ),
                Conflict::GuestTakesName => {
                    format!("replaced {first:?}; yours is now {numbered:?}")
                }
            };
            match count - 1 {
                0 => format!("--copy-out {what}"),
                more => format!("--copy-out {what} (and so for {more} more)"),
            }
        })
    }
}
