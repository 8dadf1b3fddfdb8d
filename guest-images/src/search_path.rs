//! The guest's `PATH`.
//!
//! It has the standard folders, after those of the host's `PATH` that something was taken from.
//! A program that the user copied in comes before any other of its name.

use std::env;
use std::path::{Path, PathBuf};

use crate::error::PackError;
use crate::initramfs::{Archive, is_executable};

pub(crate) const STANDARD_PATH: [&str; 6] =
    ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"];
/// Comes first, if any copy would not be found without a link here.
const LINKS: &str = "/opt/tprof-vmm/bin";

#[derive(Default)]
pub(crate) struct SearchPath {
    /// The folders that come before the standard ones.
    added: Vec<PathBuf>,
    /// The guest's path of each file and folder that the user copied in.
    copies: Vec<PathBuf>,
}

impl SearchPath {
    pub(crate) fn add_copy(&mut self, guest: &Path) {
        self.copies.push(guest.into());
    }

    /// Makes a file that the host's `PATH` leads to one that the guest's does.
    pub(crate) fn keep_folder_of(&mut self, file: &Path) {
        let host_path = env::var_os("PATH").unwrap_or_default();
        let mut folders = env::split_paths(&host_path);
        self.added.extend(folders.find(|folder| file.parent() == Some(folder)));
    }

    pub(crate) fn folders(&self) -> Vec<PathBuf> {
        let standard = STANDARD_PATH.map(PathBuf::from);
        let mut folders = Vec::new();
        for folder in &self.added {
            if !standard.contains(folder) && !folders.contains(folder) {
                folders.push(folder.clone());
            }
        }
        folders.extend(standard);
        folders
    }

    /// The first program of this name on the path that is a copy, or is in a copied folder.
    pub(crate) fn named_on_path(&self, root: &mut Archive, name: &Path) -> Option<PathBuf> {
        self.folders()
            .into_iter()
            .map(|folder| folder.join(name))
            .find(|path| program_at(root, path).is_some() && self.is_copy(root, path))
    }

    fn is_copy(&self, root: &mut Archive, path: &Path) -> bool {
        let Some(entry) = root.place_for(path) else { return false };
        self.copies.iter().any(|copy| match root.look_up(copy).filter(|place| root.is_dir(place)) {
            Some(folder) => entry.starts_with(folder),
            None => root.place_for(copy).as_ref() == Some(&entry),
        })
    }

    /// Adds the programs that scripts will look for, and gives the folders.
    pub(crate) fn finish(mut self, root: &mut Archive) -> Result<Vec<PathBuf>, PackError> {
        let mut wanted = Vec::new();
        for name in self.copies.iter().filter_map(|copy| copy.file_name()) {
            wanted.extend(self.named_on_path(root, name.as_ref()));
        }
        let folders = root.add_env_interpreters(|root, name| {
            if name.file_name() != Some(name.as_os_str()) {
                return false;
            }
            let copy = self.named_on_path(root, name).or_else(|| {
                let mut copies = self.copies.iter();
                copies.find(|it| it.ends_with(name) && program_at(root, it).is_some()).cloned()
            });
            wanted.extend(copy.clone());
            copy.is_some()
        })?;
        self.added.extend(folders);

        for copy in wanted {
            let Some(name) = copy.file_name() else { continue };
            let first = self.folders().iter().find_map(|it| program_at(root, &it.join(name)));
            if first != program_at(root, &copy) {
                root.symlink(Path::new(LINKS).join(name), &copy);
                self.added.insert(0, LINKS.into());
            }
        }
        Ok(self.folders())
    }
}

/// The place of the program that `path` leads to, if it leads to one.
fn program_at(root: &Archive, path: &Path) -> Option<PathBuf> {
    let place = root.look_up(path)?;
    root.origin(&place).is_some_and(is_executable).then_some(place)
}
