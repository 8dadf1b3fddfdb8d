//! Builds an initramfs: a cpio archive in the `newc` format.
//!
//! The kernel's unpacker makes no missing parent and silently drops what it cannot
//! create. So an [`Archive`] is kept as a tree, in which paths resolve as they will in the guest,
//! and is written out parents first. `host` adds the host's files and programs to that tree,
//! and `foreign` those of another architecture.

mod foreign;
mod host;

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::path::{Component, Path, PathBuf};

use cpio::newc::{Builder, ModeFileType};

use tprof_introspect::Arch;

use self::host::EnvLookup;
pub(crate) use self::host::is_executable;
pub use crate::error::PackError;
use crate::finder::ProgramFinder;
use crate::rooted::{self, MAX_LINKS};
use crate::target::Target;

/// An initramfs under construction. Paths start at the guest's root, with or without a `/`.
/// Missing parents are made, links among them are followed, and a later entry replaces an earlier.
#[derive(Debug, Default)]
pub struct Archive {
    /// By absolute path with no link in it. Paths sort by component, so parents come first.
    entries: BTreeMap<PathBuf, Entry>,
    /// The paths by which host files were asked for.
    host_paths: BTreeSet<PathBuf>,
    /// Links to add at the end, wherever nothing else has taken their place.
    spare_links: BTreeMap<PathBuf, PathBuf>,
    /// The programs that scripts will look for on `PATH`, and that are still to be added.
    env_lookups: Vec<EnvLookup>,
    /// Bytes read from the host so far.
    host_bytes: u64,
    /// The guest's architecture, if it was named.
    arch: Option<Arch>,
    /// Where the guest's programs are looked for before the host's.
    target_root: Option<PathBuf>,
    /// Finds the host's programs by name.
    pub(crate) finder: ProgramFinder,
}

#[derive(Debug)]
enum Entry {
    Dir { mode: u32 },
    File { mode: u32, modified: u32, contents: Vec<u8>, origin: Option<PathBuf> },
    Symlink { target: PathBuf },
    CharDevice { major: u32, minor: u32 },
}

impl Archive {
    /// An empty archive.
    pub fn new() -> Self {
        Self::default()
    }

    pub(crate) fn for_target(target: &Target) -> Self {
        Self { arch: Some(target.arch), target_root: target.root.clone(), ..Self::default() }
    }

    /// Adds a directory, or sets the mode of one that is there.
    pub fn dir(&mut self, path: impl AsRef<Path>, mode: u32) {
        let path = self.resolve(path.as_ref());
        self.insert(&path, Entry::Dir { mode });
    }

    /// Adds a file, which must be shorter than the format's limit of 4 GiB.
    pub fn file(&mut self, path: impl AsRef<Path>, mode: u32, bytes: impl Into<Vec<u8>>) {
        let file = Entry::File { mode, modified: 0, contents: bytes.into(), origin: None };
        self.insert(path.as_ref(), file);
    }

    /// Adds a symbolic link at `path`.
    pub fn symlink(&mut self, path: impl AsRef<Path>, target: impl AsRef<Path>) {
        self.insert(path.as_ref(), Entry::Symlink { target: target.as_ref().into() });
    }

    /// The same, unless something else has taken that path by the end.
    pub(crate) fn spare_link(&mut self, path: impl Into<PathBuf>, target: impl Into<PathBuf>) {
        self.spare_links.entry(path.into()).or_insert(target.into());
    }

    /// Adds a character device.
    pub fn char_device(&mut self, path: impl AsRef<Path>, major: u32, minor: u32) {
        self.insert(path.as_ref(), Entry::CharDevice { major, minor });
    }

    /// The archive's bytes. It can follow another archive that is padded to four bytes.
    ///
    /// # Panics
    ///
    /// If a file of 4 GiB or more was given to [`Archive::file`].
    pub fn finish(self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.append_to(&mut bytes, Path::new(""));
        bytes
    }

    /// Appends the archive to `bytes`, with its root moved to `root`, which must exist by then.
    pub(crate) fn append_to(mut self, bytes: &mut Vec<u8>, root: &Path) {
        for (path, target) in std::mem::take(&mut self.spare_links) {
            self.insert_if_vacant(&path, Entry::Symlink { target });
        }
        let write = || {
            for (path, entry) in self.entries {
                let name: PathBuf = root.iter().chain(&path).filter(|&part| part != "/").collect();
                entry.write(&name, bytes)?;
            }
            cpio::newc::trailer(bytes)
        };
        write().expect("every file is under 4 GiB, and writing to memory cannot fail");
    }

    /// Where `path` leads in the guest. Makes the directories on the way, as `..` needs them.
    pub(crate) fn resolve(&mut self, path: &Path) -> PathBuf {
        let mut place = PathBuf::from("/");
        self.walk(&mut place, path, &mut { MAX_LINKS });
        place
    }

    fn walk(&mut self, place: &mut PathBuf, path: &Path, links_left: &mut usize) {
        for component in path.components() {
            self.make_dir(place);
            match component {
                Component::RootDir | Component::Normal(_) => place.push(component),
                Component::ParentDir => drop(place.pop()),
                Component::CurDir | Component::Prefix(_) => {}
            }
            if let (Some(Entry::Symlink { target }), 1..) = (self.entries.get(place), *links_left) {
                let target = target.clone();
                *links_left -= 1;
                place.pop();
                self.walk(place, &target, links_left);
            }
        }
    }

    /// Like `resolve`, but it makes nothing, and gives nothing for a loop of links.
    pub(crate) fn look_up(&self, path: &Path) -> Option<PathBuf> {
        let link_at = |place: &Path| match self.entries.get(place)? {
            Entry::Symlink { target } => Some(target.clone()),
            _ => None,
        };
        rooted::follow_links(path, &link_at)
    }

    fn make_dir(&mut self, place: &Path) {
        if !self.is_dir(place) {
            self.entries.insert(place.into(), Entry::Dir { mode: 0o755 });
        }
    }

    /// Whether the resolved path `place` is a directory.
    pub(crate) fn is_dir(&self, place: &Path) -> bool {
        place.parent().is_none() || matches!(self.entries.get(place), Some(Entry::Dir { .. }))
    }

    /// The key for an entry at `path`: like `resolve`, but a link at the very end is not followed.
    pub(crate) fn place_for(&mut self, path: &Path) -> Option<PathBuf> {
        let (parent, name) = (path.parent()?, path.file_name()?);
        let parent = self.resolve(parent);
        self.make_dir(&parent);
        Some(parent.join(name))
    }

    fn insert(&mut self, path: &Path, entry: Entry) {
        let Some(place) = self.place_for(path) else { return };
        if self.is_dir(&place) && !matches!(entry, Entry::Dir { .. }) {
            self.entries.retain(|other, _| !other.starts_with(&place));
        }
        self.entries.insert(place, entry);
    }

    fn insert_if_vacant(&mut self, path: &Path, entry: Entry) {
        if let Some(place) = self.place_for(path) {
            self.entries.entry(place).or_insert(entry);
        }
    }
}

impl Entry {
    fn write(&self, name: &Path, out: &mut Vec<u8>) -> io::Result<()> {
        // The cpio crate takes names as text, but a Linux name is any bytes. So it lays out a
        // blank name of the same length, which is then filled in.
        const HEADER_LEN: usize = 110;
        let name = name.as_os_str().as_encoded_bytes();
        let header = Builder::new(&" ".repeat(name.len()));
        let (kind, header, body) = match self {
            Self::Dir { mode } => (ModeFileType::Directory, header.mode(*mode), &[][..]),
            Self::File { mode, modified, contents, .. } => {
                (ModeFileType::Regular, header.mode(*mode).mtime(*modified), &contents[..])
            }
            Self::Symlink { target } => {
                (ModeFileType::Symlink, header.mode(0o777), target.as_os_str().as_encoded_bytes())
            }
            Self::CharDevice { major, minor } => {
                let header = header.mode(0o600).rdev_major(*major).rdev_minor(*minor);
                (ModeFileType::Char, header, &[][..])
            }
        };
        let name_at = out.len() + HEADER_LEN;
        let size = u32::try_from(body.len()).map_err(io::Error::other)?;
        let mut writer = header.set_mode_file_type(kind).write(&mut *out, size);
        writer.write_all(body)?;
        writer.finish()?;
        out[name_at..][..name.len()].copy_from_slice(name);
        Ok(())
    }
}
