//! Adds programs of another architecture than ours, and those of a target's root.
//!
//! Their loader cannot be run here, so its search is done by reading `DT_NEEDED` and `DT_RUNPATH`.
//! Wherever a library is found, it goes to the first folder that the guest's loader will try.

use std::collections::BTreeSet;
use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::path::{Component, Path, PathBuf};

use super::host::LOADER_CACHE;
use super::{Archive, Entry, MOST_LINKS, PackError};
use crate::needs::Links;
use crate::payload::STANDARD_PATH;
use crate::target::{Arch, BuiltFor};

/// A file under a folder that stands for some system's root.
pub(crate) struct Rooted {
    /// The path that it was asked for by, in that system.
    pub(crate) asked: PathBuf,
    /// Its path there with no link in it.
    real: PathBuf,
    pub(crate) host: PathBuf,
}

impl Rooted {
    /// Follows links as that system would, so that none leads out of `root`.
    fn find(root: &Path, asked: &Path) -> Option<Self> {
        let mut real = PathBuf::from("/");
        walk(root, &mut real, asked, &mut { MOST_LINKS })?;
        let host = under(root, &real);
        host.is_file().then(|| Self { asked: asked.into(), real, host })
    }
}

fn under(root: &Path, path: &Path) -> PathBuf {
    root.join(path.strip_prefix("/").unwrap_or(path))
}

fn walk(root: &Path, place: &mut PathBuf, path: &Path, links_left: &mut usize) -> Option<()> {
    for component in path.components() {
        match component {
            Component::RootDir => place.push(component),
            Component::ParentDir => drop(place.pop()),
            Component::CurDir | Component::Prefix(_) => {}
            Component::Normal(name) => match under(root, place).join(name).read_link() {
                Ok(target) => {
                    *links_left = links_left.checked_sub(1)?;
                    walk(root, place, &target, links_left)?;
                }
                Err(_) => place.push(name),
            },
        }
    }
    Some(())
}

pub(crate) fn built_for(host: &Path) -> Result<BuiltFor, PackError> {
    let mut header = Vec::new();
    File::open(host)
        .and_then(|file| file.take(BuiltFor::HEADER as u64).read_to_end(&mut header))
        .map_err(PackError::reading(host))?;
    Ok(BuiltFor::of(&header))
}

/// Where the libraries of one architecture are looked for.
struct Search {
    arch: Arch,
    /// The target's, the cross toolchain's, and the host's own with its multiarch folders.
    roots: Vec<PathBuf>,
}

impl Search {
    fn new(arch: Arch, root: Option<&Path>) -> Self {
        let others = [Path::new("/usr").join(arch.triple()), "/".into()];
        Self { arch, roots: root.map(PathBuf::from).into_iter().chain(others).collect() }
    }

    fn fits(&self, host: &Path) -> bool {
        host.is_file() && built_for(host).is_ok_and(|it| it == BuiltFor::Known(self.arch))
    }

    fn in_roots(&self, paths: &[PathBuf]) -> Option<PathBuf> {
        let in_root = |root| paths.iter().filter_map(move |path| Rooted::find(root, path));
        let found = self.roots.iter().map(PathBuf::as_path).flat_map(in_root);
        found.map(|it| it.host).find(|host| self.fits(host))
    }

    /// `origin` is the host's folder of the file that has these `links`.
    fn library(&self, name: &OsStr, links: &Links, origin: &Path) -> Option<PathBuf> {
        let from_origin = links.run_path.iter().filter_map(|folder| {
            let rest = ["$ORIGIN", "${ORIGIN}"].iter().find_map(|it| folder.strip_prefix(it).ok());
            Some(origin.join(rest?))
        });
        let absolute = links.run_path.iter().filter(|folder| folder.is_absolute()).cloned();
        let variable = env::var_os("LD_LIBRARY_PATH");
        let on_host = variable.iter().flat_map(env::split_paths).chain(from_origin);

        let plain = ["/lib", "/usr/lib"].map(PathBuf::from);
        let multiarch = plain.clone().map(|folder| folder.join(self.arch.triple()));
        let folders = absolute.chain(multiarch).chain(plain);
        let paths: Vec<_> = folders.map(|folder| folder.join(name)).collect();
        let mut on_host = on_host.map(|folder| folder.join(name));
        on_host.find(|host| self.fits(host)).or_else(|| self.in_roots(&paths))
    }
}

impl Archive {
    /// The program of the target's root that a bare name or an absolute path means.
    pub(crate) fn find_in_root(&self, name: &Path) -> Option<Rooted> {
        let root = self.target_root.as_deref()?;
        if name.as_os_str().as_encoded_bytes().contains(&b'/') {
            return Rooted::find(root, name).filter(|_| name.is_absolute());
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

    /// Adds the loader and the libraries of the program at `place`, a copy of `program`.
    pub(super) fn add_libraries_by_reading(
        &mut self,
        (program, place): (&Path, &Path),
        arch: Arch,
        loader: &Path,
    ) -> Result<(), PackError> {
        let search = Search::new(arch, self.target_root.as_deref());
        let missing = |name: &OsStr| PackError::Libraries {
            program: program.into(),
            reason: format!("there is no {name:?} for {arch}"),
        };
        let found = search.in_roots(&[loader.into()]).ok_or_else(|| missing(loader.as_os_str()))?;
        self.add_if_absent(&found, loader)?;
        // The cache of an initrd beneath us could pair our loader with another libc.
        let cache = self.resolve(Path::new(LOADER_CACHE));
        if !self.is_file(&cache) {
            self.file(cache, 0o644, []);
        }

        let mut seen: BTreeSet<OsString> = loader.file_name().map(Into::into).into_iter().collect();
        let mut pending = vec![(program.to_owned(), place.to_owned())];
        while let Some((host, place)) = pending.pop() {
            let Some(Entry::File { contents, .. }) = self.entries.get(&place) else { continue };
            let links = Links::of(contents);
            let mut origin = host.canonicalize().map_err(PackError::reading(&host))?;
            origin.pop();
            for name in links.needed.iter().filter(|&name| seen.insert(name.clone())) {
                let is_bare = Path::new(name).file_name() == Some(name);
                let found = search.library(name, &links, &origin).filter(|_| is_bare);
                let found = found.ok_or_else(|| missing(name))?;
                let guest = Path::new("/lib").join(arch.triple()).join(name);
                let place = self.add_if_absent(&found, &guest)?;
                // For a loader that knows nothing of multiarch.
                self.spare_links.entry(loader.with_file_name(name)).or_insert(place.clone());
                pending.push((found, place));
            }
        }
        Ok(())
    }
}
