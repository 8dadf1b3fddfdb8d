//! What a command sees of the host with no option.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::{env, fs};

use crate::export::{Access, Export};
use crate::nodes::FileId;

/// Each is a link into `/usr`, or on an older system a folder of its own.
const PROGRAM_FOLDERS: [&str; 7] = ["usr", "bin", "sbin", "lib", "lib32", "lib64", "libx32"];

/// The entries of `/etc` that programs need to start. A final `*` stands for any ending.
const SETTINGS: &str = "alternatives ld.so.cache ld.so.conf* ld-musl-* \
    python* perl java* jvm* ruby* lua* R fonts groff manpath.config vim \
    ssl pki ca-certificates crypto-policies \
    localtime timezone locale.alias terminfo inputrc bash.bashrc shells magic* mime.types \
    os-release debian_version protocols services rpc ethertypes netconfig gai.conf \
    iproute2 mke2fs.conf xattr.conf";

/// A system's installed software.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Software {
    /// `/usr`, its like, and parts of `/etc`.
    pub exports: Vec<Export>,
    /// The links at the top of the system that lead into those, and their targets.
    pub links: Vec<(PathBuf, PathBuf)>,
}

/// The software of the system whose root is the folder `root`.
pub fn software(root: &Path) -> Software {
    let guest = |name| Path::new("/").join(name);
    // Some systems keep their users below /usr/home or /usr/local. A daemon's home may be /usr/sbin.
    let home = home().filter(|it| it.components().count() > 3);
    let hidden = home.and_then(|it| rustix::fs::stat(it).ok()).map(|it| FileId::of(&it));
    let export = |name| {
        let export = Export::new(&root.join(name), guest(name), Access::ReadPublic).ok()?;
        Some(Export { hidden, ..export })
    };
    let mut software = Software::default();
    for name in PROGRAM_FOLDERS {
        match root.join(name).read_link() {
            Ok(target) if guest(name).with_file_name(&target).starts_with("/usr") => {
                software.links.push((guest(name), target));
            }
            _ => software.exports.extend(export(name)),
        }
    }
    let entries = fs::read_dir(root.join("etc")).into_iter().flatten().flatten();
    let settings = entries.map(|it| it.file_name()).filter(|name| is_setting(name));
    software.exports.extend(export("etc").map(|it| it.only(settings.map(Into::into).collect())));
    software
}

fn is_setting(name: &OsStr) -> bool {
    SETTINGS.split_whitespace().any(|pattern| match pattern.strip_suffix('*') {
        Some(start) => name.as_bytes().starts_with(start.as_bytes()),
        None => name == pattern,
    })
}

/// The files and folders in the folder `here` that a command's arguments name, each as a whole
/// argument or after its first `=`. The guest finds them in `workdir`. Those that would lie at or
/// below one of the guest's paths in `taken` are left out.
///
/// They make one export, so that the guest can rename and remove them. But that would hide the rest
/// of a `workdir` that is the root or lies in another mount: there, each gets its own.
pub fn named_by(
    arguments: &[OsString],
    (here, workdir): (&Path, &Path),
    others: &[Export],
    taken: &[PathBuf],
) -> Vec<Export> {
    let words = arguments.iter().flat_map(|argument| {
        let value = argument.as_bytes().splitn(2, |&byte| byte == b'=').nth(1);
        [argument.as_os_str()].into_iter().chain(value.map(OsStr::from_bytes))
    });
    let mut paths: Vec<_> = words.filter_map(|it| paths_in(here, it.as_ref())).flatten().collect();
    let shares = others.iter().filter(|it| it.access != Access::ReadPublic).map(|it| &it.guest);
    for place in shares.chain(taken) {
        paths.retain(|path| !workdir.join(path).starts_with(place));
    }
    paths.sort();
    paths.dedup_by(|path, earlier| path.starts_with(earlier));

    let export = |path: &Path| Export::new(&here.join(path), workdir.join(path), Access::Read).ok();
    let mut mounts = others.iter().map(|it| it.guest.as_path()).chain([Path::new("/dev")]);
    if workdir == "/" || mounts.any(|it| workdir.starts_with(it)) {
        paths.iter().filter_map(|path| export(path)).collect()
    } else if paths.is_empty() {
        Vec::new()
    } else {
        Vec::from_iter(export("".as_ref()).map(|it| it.only(paths)))
    }
}

fn home() -> Option<PathBuf> {
    fs::canonicalize(env::home_dir()?).ok()
}

/// What `word` names in the folder `here`, as it is typed and with its links followed. It names
/// nothing if it leads out of the folder, to the folder itself, to the user's home, or to a folder
/// at the root: `dev`, `etc` and `tmp` are common words.
fn paths_in(here: &Path, word: &Path) -> Option<[PathBuf; 2]> {
    let typed: PathBuf = word.components().filter(|&it| it != Component::CurDir).collect();
    if !typed.components().all(|it| matches!(it, Component::Normal(_))) {
        return None;
    }
    let real = fs::canonicalize(here.join(&typed)).ok()?;
    let is_top_folder = real.parent() == Some("/".as_ref()) && real.is_dir();
    if real == here || is_top_folder || home().is_some_and(|home| home.starts_with(&real)) {
        return None;
    }
    Some([typed, real.strip_prefix(here).ok()?.into()])
}
