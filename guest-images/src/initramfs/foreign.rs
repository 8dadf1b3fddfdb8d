//! Adds programs of another architecture than ours, and those of a target's root.
//!
//! Their libraries come from several roots, whose paths mean nothing in the guest. So wherever a
//! library is found, it goes to the first folder that the guest's loader will try.

use std::path::{Path, PathBuf};

use tprof_introspect::Arch;

use super::{Archive, PackError};
use crate::libraries::{self, LOADER_CACHE};
use crate::rooted::Rooted;
use crate::search_path::STANDARD_PATH;

impl Archive {
    /// The program of the target's root that a bare name or an absolute path means.
    pub(crate) fn find_in_root(&self, name: &Path) -> Option<Rooted> {
        let root = self.target_root.as_deref()?;
        if name.as_os_str().as_encoded_bytes().contains(&b'/') {
            return if name.is_absolute() { Rooted::find(root, name) } else { None };
        }
        STANDARD_PATH.iter().find_map(|folder| Rooted::find(root, &Path::new(folder).join(name)))
    }

    /// Adds a file of the target's root under both of its paths, and gives its place.
    pub(super) fn add_rooted(&mut self, file: &Rooted) -> Result<PathBuf, PackError> {
        let place = self.add_if_absent(&file.host, &file.real)?;
        let asked = self.resolve(&file.asked);
        if !self.is_file(&asked) {
            self.symlink(&file.asked, &place);
        }
        self.host_paths.insert(file.asked.clone());
        Ok(place)
    }

    fn add_if_absent(&mut self, host: &Path, guest: &Path) -> Result<PathBuf, PackError> {
        let place = self.resolve(guest);
        if !self.is_file(&place) {
            self.add_file(host, &place)?;
        }
        Ok(place)
    }

    /// Adds the loader and the libraries of `program`. They are looked for in the target's root,
    /// the cross toolchain's, and the host's own with its multiarch folders.
    pub(super) fn add_foreign_libraries(
        &mut self,
        program: &Path,
        arch: Arch,
        loader: &Path,
    ) -> Result<(), PackError> {
        let mut roots = Vec::from_iter(self.target_root.clone());
        roots.extend([Path::new("/usr").join(arch.triple()), "/".into()]);
        let found = libraries::find(program, loader, &roots)?;
        self.add_if_absent(&found.loader, loader)?;
        // The cache of an initrd beneath us could pair our loader with another libc.
        let cache = self.resolve(Path::new(LOADER_CACHE));
        if !self.is_file(&cache) {
            self.file(cache, 0o644, []);
        }
        for library in found.libraries {
            let Some(name) = library.name else {
                self.mirror_file(&library.path)?;
                continue;
            };
            let guest = Path::new("/lib").join(arch.triple()).join(&name);
            let place = self.add_if_absent(&library.path, &guest)?;
            // For a loader that knows nothing of multiarch.
            self.spare_link(loader.with_file_name(name), place);
        }
        Ok(())
    }
}
