//! Finds the libraries that a program loads as it starts, by reading it and them.
//!
//! The program names its own loader, so to ask that loader would be to run untrusted code. The
//! search is that of ld.so(8), or of musl. The guest's CPU is not ours, so every build of a library
//! for CPUs with some feature is taken, and the guest's loader chooses among them.

mod cache;
mod dynamic;
mod loader;

use std::collections::BTreeSet;
use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{self, Path, PathBuf};

use self::dynamic::Dynamic;
use self::loader::{Kind, Loader, System};
use crate::error::PackError;
use crate::rooted;
use crate::target::BuiltFor;

pub(crate) const LOADER_CACHE: &str = "/etc/ld.so.cache";
const VARIANTS: &str = "glibc-hwcaps";

/// All that a dynamic program needs to start.
pub(crate) struct Dependencies {
    /// The loader's path on the host.
    pub(crate) loader: PathBuf,
    /// The file that tells the loader where libraries are. It need not exist.
    pub(crate) configuration: PathBuf,
    /// A folder that the loader searches for every program.
    pub(crate) default_folder: PathBuf,
    pub(crate) libraries: Vec<Library>,
}

pub(crate) struct Library {
    /// Its path on the host. Under the host's own root, that is the one which the loader opens.
    pub(crate) path: PathBuf,
    /// Its path within a folder that the loader searches. None if only `path` leads to it.
    pub(crate) name: Option<PathBuf>,
}

/// `loader` is the one that `program` names. It and each library come from the first of `roots`
/// that has them.
pub(crate) fn find(
    program: &Path,
    loader: &Path,
    roots: &[PathBuf],
) -> Result<Dependencies, PackError> {
    let failed = |reason| PackError::Libraries { program: program.into(), reason };
    let missing = |name: &OsStr| match BuiltFor::of_file(program) {
        Ok(BuiltFor::Known(arch)) => failed(format!("there is no {name:?} for {arch}")),
        _ => failed(format!("there is no {name:?}")),
    };
    // A program's `$ORIGIN` has every link resolved, and a library's has none.
    let path = program.canonicalize().map_err(PackError::reading(program))?;
    let dynamic = Dynamic::of_file(&path);
    let dynamic = dynamic.ok_or_else(|| failed("its dynamic section is damaged".into()))?;
    let loader =
        Loader::find(loader, dynamic.abi, roots).ok_or_else(|| missing(loader.as_ref()))?;
    let mut search = Search {
        systems: roots.iter().map(|root| loader.system(root)).collect(),
        loader,
        objects: vec![Object { path, dynamic, parent: None }],
    };

    // Breadth first, since a name that one object has found is not searched for again.
    let (mut names, mut files, mut libraries) = (BTreeSet::new(), BTreeSet::new(), Vec::new());
    let mut next = 0;
    while let Some(object) = search.objects.get_mut(next) {
        for name in std::mem::take(&mut object.dynamic.needed) {
            let is_path = name.as_bytes().contains(&b'/');
            if search.loader.provides(&name) || !is_path && !names.insert(name.clone()) {
                continue;
            }
            let builds = match is_path {
                true => search.by_path(&name, next),
                false => search.by_name(&name, next),
            };
            if builds.is_empty() {
                return Err(missing(&name));
            }
            for (library, dynamic) in builds {
                let path = library.path.clone();
                names.extend(dynamic.soname.clone());
                if files.insert(path.canonicalize().map_err(PackError::reading(&path))?) {
                    search.objects.push(Object { path, dynamic, parent: Some(next) });
                }
                libraries.push(library);
            }
        }
        next += 1;
    }

    let Search { loader, systems, .. } = search;
    let default_folder = systems.into_iter().flat_map(|it| it.default_folders).next();
    Ok(Dependencies {
        loader: loader.file.host,
        configuration: loader.configuration,
        default_folder: default_folder.unwrap_or_else(|| "/lib".into()),
        libraries,
    })
}

/// The program, or one of its libraries.
struct Object {
    path: PathBuf,
    dynamic: Dynamic,
    /// The object that needed it first.
    parent: Option<usize>,
}

/// A path that a loader tries.
#[derive(Clone)]
enum Location {
    /// It is the same under any root: it comes from `$ORIGIN`, our variables or our folder.
    Host(PathBuf),
    System(PathBuf),
}

/// Builds of one library.
type Builds = Vec<(Library, Dynamic)>;

struct Search<'a> {
    loader: Loader,
    systems: Vec<System<'a>>,
    objects: Vec<Object>,
}

impl Search<'_> {
    fn by_path(&self, path: &OsStr, needed_by: usize) -> Builds {
        let locations = self.expand(path.as_bytes(), &self.objects[needed_by]);
        let tries =
            self.systems.iter().flat_map(|system| locations.iter().map(|it| it.at(system, "")));
        Vec::from_iter(tries.flatten().find_map(|path| self.open(path, None)))
    }

    fn by_name(&self, name: &OsStr, needed_by: usize) -> Builds {
        let folders = self.folders_for(needed_by);
        let mut found = self.systems.iter().map(|system| self.in_system(system, &folders, name));
        found.find(|builds| !builds.is_empty()).unwrap_or_default()
    }

    /// The first build that runs on any CPU, and the variants that the loader would prefer to it.
    fn in_system(&self, system: &System, folders: &[Location], name: &OsStr) -> Builds {
        let in_folder = |folder: &Location| {
            let mut names = self.variant_folders(folder, system);
            names.push(PathBuf::new());
            let build = |below: PathBuf| {
                let name = below.join(name);
                Some((folder.at(system, &name)?, !below.as_os_str().is_empty(), Some(name)))
            };
            names.into_iter().filter_map(build).collect::<Vec<_>>()
        };
        let cached = cache::look_up(&system.cache, name).into_iter().filter_map(|entry| {
            let path = Location::System(entry.path.into()).at(system, "")?;
            Some((path, entry.is_variant, (!entry.is_variant).then(|| name.into())))
        });
        let defaults = system.default_folders.iter().cloned().map(Location::System);
        let defaults = defaults.flat_map(|folder| in_folder(&folder));

        let mut builds = Vec::new();
        for (path, is_variant, name) in
            folders.iter().flat_map(in_folder).chain(cached).chain(defaults)
        {
            let Some(build) = self.open(path, name) else { continue };
            builds.push(build);
            if !is_variant {
                break;
            }
        }
        builds
    }

    fn variant_folders(&self, folder: &Location, system: &System) -> Vec<PathBuf> {
        if self.loader.kind == Kind::Musl {
            return Vec::new();
        }
        let listing = folder.at(system, VARIANTS).and_then(|it| it.read_dir().ok());
        let entries = listing.into_iter().flatten().flatten();
        entries.map(|entry| Path::new(VARIANTS).join(entry.file_name())).collect()
    }

    fn open(&self, path: PathBuf, name: Option<PathBuf>) -> Option<(Library, Dynamic)> {
        let dynamic = Dynamic::of_file(&path).filter(|it| it.abi == self.loader.dynamic.abi)?;
        Some((Library { path, name }, dynamic))
    }

    /// The folders that come before the cache and the default ones.
    fn folders_for(&self, needed_by: usize) -> Vec<Location> {
        let object = &self.objects[needed_by];
        let lineage = std::iter::successors(Some(object), |it| Some(&self.objects[it.parent?]));
        let listed = |list: Option<&OsString>, object: &Object| {
            let folders = list.into_iter().flat_map(|it| it.as_bytes().split(|&byte| byte == b':'));
            folders.flat_map(|folder| self.expand(folder, object)).collect::<Vec<_>>()
        };
        let variable = env::var_os("LD_LIBRARY_PATH").filter(|it| !it.is_empty());
        let variable = variable.iter().flat_map(|it| it.as_bytes().split(|it| b":;".contains(it)));
        let variable = variable.flat_map(|folder| self.expand(folder, &self.objects[0]));
        let variable =
            variable.map(|(Location::Host(it) | Location::System(it))| Location::Host(it));

        match (self.loader.kind, &object.dynamic.runpath) {
            (Kind::Musl, _) => {
                let own = |it: &Object| {
                    listed(it.dynamic.runpath.as_ref().or(it.dynamic.rpath.as_ref()), it)
                };
                variable.chain(lineage.flat_map(own)).collect()
            }
            (Kind::Glibc, Some(runpath)) => variable.chain(listed(Some(runpath), object)).collect(),
            (Kind::Glibc, None) => {
                let heeded = lineage.filter(|it| it.dynamic.runpath.is_none());
                heeded
                    .flat_map(|it| listed(it.dynamic.rpath.as_ref(), it))
                    .chain(variable)
                    .collect()
            }
        }
    }

    /// What a path in `object` may mean, with its `$ORIGIN`, `$LIB` and `$PLATFORM` replaced.
    fn expand(&self, text: &[u8], object: &Object) -> Vec<Location> {
        let origin = object.path.parent().unwrap_or(&object.path).as_os_str().as_bytes();
        let mut paths = Vec::new();
        for lib in self.loader.lib_folders() {
            for platform in self.loader.dynamic.abi.platforms() {
                let tokens = [
                    ("ORIGIN", origin),
                    ("LIB", lib.as_bytes()),
                    ("PLATFORM", platform.as_bytes()),
                ];
                paths.push(substitute(text, &tokens));
            }
        }
        paths.dedup();
        let locate = |path: PathBuf| match text.starts_with(b"/") {
            true => Some(Location::System(path)),
            false => path::absolute(Path::new(".").join(path)).ok().map(Location::Host),
        };
        paths.into_iter().filter_map(locate).collect()
    }
}

impl Location {
    /// The host's path of what is `below` it.
    fn at(&self, system: &System, below: impl AsRef<Path>) -> Option<PathBuf> {
        let (Self::Host(start) | Self::System(start)) = self;
        let path: PathBuf = start.iter().chain(below.as_ref()).collect();
        match self {
            Self::System(_) if system.root != Path::new("/") => rooted::on_host(system.root, &path),
            _ => Some(path),
        }
    }
}

/// Replaces each `$NAME` and `${NAME}`.
fn substitute(text: &[u8], tokens: &[(&str, &[u8])]) -> PathBuf {
    let mut pieces = text.split(|&byte| byte == b'$');
    let mut path = pieces.next().unwrap_or_default().to_vec();
    for piece in pieces {
        let replaced = tokens.iter().find_map(|&(name, value)| {
            let braced = piece.strip_prefix(format!("{{{name}}}").as_bytes());
            Some([value, braced.or(piece.strip_prefix(name.as_bytes()))?])
        });
        path.extend(replaced.unwrap_or([b"$", piece]).concat());
    }
    OsString::from_vec(path).into()
}

#[cfg(fuzzing)]
pub(crate) fn fuzz(contents: &[u8]) {
    cache::look_up(contents, "libc.so.6".as_ref());
    for name in Dynamic::of(contents).into_iter().flat_map(|it| it.needed) {
        substitute(name.as_bytes(), &[("ORIGIN", b"/")]);
    }
}
