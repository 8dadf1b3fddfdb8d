//! A program's loader, and the places where it looks for a library that no path of its own leads
//! to.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{self, Path, PathBuf};

use super::LOADER_CACHE;
use super::dynamic::{Abi, Dynamic};
use crate::rooted::{self, Rooted};

/// Far more than any loader, cache or list of folders.
const LARGEST_FILE: u64 = 64 << 20;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Glibc,
    Musl,
}

pub(super) struct Loader {
    pub(super) kind: Kind,
    pub(super) file: Rooted,
    pub(super) dynamic: Dynamic,
    /// glibc's cache, or musl's list of folders.
    pub(super) configuration: PathBuf,
}

/// What a loader knows of the system under one root.
pub(super) struct System<'a> {
    pub(super) root: &'a Path,
    pub(super) cache: Vec<u8>,
    pub(super) default_folders: Vec<PathBuf>,
}

impl Loader {
    /// The loader at `path` in the first of `roots` that has one for `abi`.
    pub(super) fn find(path: &Path, abi: Abi, roots: &[PathBuf]) -> Option<Self> {
        let path = path::absolute(path).ok()?;
        let (file, dynamic) = roots.iter().find_map(|root| {
            let file = Rooted::find(root, &path)?;
            let dynamic = Dynamic::of_file(&file.host).filter(|it| it.abi == abi)?;
            Some((file, dynamic))
        })?;
        let (kind, configuration) = match musl_folder_list(&path) {
            Some(list) => (Kind::Musl, list),
            None => (Kind::Glibc, cache_named_in(&read(&file.host)?).into()),
        };
        Some(Self { kind, file, dynamic, configuration })
    }

    /// Whether the loader itself is that library. musl's is the whole C library.
    pub(super) fn provides(&self, name: &OsStr) -> bool {
        let parts = ["libc.", "libpthread.", "librt.", "libm.", "libdl.", "libutil.", "libxnet."];
        let is_libc = parts.iter().any(|it| name.as_bytes().starts_with(it.as_bytes()));
        self.kind == Kind::Musl && is_libc
            || self.dynamic.soname.as_deref() == Some(name)
            || self.file.asked.file_name() == Some(name)
    }

    pub(super) fn system<'a>(&self, root: &'a Path) -> System<'a> {
        let configuration = rooted::on_host(root, &self.configuration).and_then(|it| read(&it));
        if self.kind == Kind::Musl {
            let list = configuration.unwrap_or_else(|| b"/lib:/usr/local/lib:/usr/lib".into());
            let folders = list.split(|byte| b":\n".contains(byte)).map(OsStr::from_bytes);
            let default_folders =
                folders.map(PathBuf::from).filter(|it| it.is_absolute()).collect();
            return System { root, cache: Vec::new(), default_folders };
        }
        // glibc searches the folder that it was installed in, and then those of its distribution.
        let mut default_folders = Vec::from_iter(self.file.real.parent().map(PathBuf::from));
        for lib in self.lib_folders() {
            default_folders.extend(["/", "/usr"].map(|prefix| Path::new(prefix).join(&lib)));
        }
        System { root, cache: configuration.unwrap_or_default(), default_folders }
    }

    /// What `$LIB` may stand for.
    pub(super) fn lib_folders(&self) -> [String; 3] {
        let abi = self.dynamic.abi;
        let by_width = if abi.is_64_bit { "lib64" } else { "lib32" };
        [format!("lib/{}", abi.triple()), by_width.into(), "lib".into()]
    }
}

/// `PREFIX/lib/ld-musl-ARCH.so.1` reads `PREFIX/etc/ld-musl-ARCH.path`.
fn musl_folder_list(loader: &Path) -> Option<PathBuf> {
    let arch = loader.file_name()?.to_str()?.strip_prefix("ld-musl-")?.split('.').next()?;
    let prefix = loader.ancestors().nth(2).unwrap_or(Path::new("/"));
    Some(prefix.join(format!("etc/ld-musl-{arch}.path")))
}

/// A glibc that was built for another prefix has its own cache, and does not read the system's.
fn cache_named_in(loader: &[u8]) -> &Path {
    let mut strings = loader.split(|&byte| byte == 0);
    let named = strings.find(|it| it.starts_with(b"/") && it.ends_with(LOADER_CACHE.as_bytes()));
    OsStr::from_bytes(named.unwrap_or(LOADER_CACHE.as_bytes())).as_ref()
}

fn read(path: &Path) -> Option<Vec<u8>> {
    path.metadata().ok().filter(|it| it.is_file() && it.len() <= LARGEST_FILE)?;
    fs::read(path).ok()
}
