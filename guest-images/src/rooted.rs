//! Paths of another system, whose root is a folder of ours.

use std::path::{Component, Path, PathBuf};

/// Linux follows this many links in one path (`MAXSYMLINKS`).
pub(crate) const MAX_LINKS: usize = 40;

/// A file under a folder that stands for some system's root.
pub(crate) struct Rooted {
    /// The path that it was asked for by, in that system.
    pub(crate) asked: PathBuf,
    /// Its path there with no link in it.
    pub(crate) real: PathBuf,
    pub(crate) host: PathBuf,
}

impl Rooted {
    /// Follows links as that system would, so that none leads out of `root`.
    pub(crate) fn find(root: &Path, asked: &Path) -> Option<Self> {
        let real = resolve(root, asked)?;
        let host = under(root, &real);
        host.is_file().then(|| Self { asked: asked.into(), real, host })
    }
}

/// The host's path of what `path` leads to in the system under `root`.
pub(crate) fn on_host(root: &Path, path: &Path) -> Option<PathBuf> {
    Some(under(root, &resolve(root, path)?))
}

fn resolve(root: &Path, path: &Path) -> Option<PathBuf> {
    follow_links(path, &|place| under(root, place).read_link().ok())
}

fn under(root: &Path, path: &Path) -> PathBuf {
    root.join(path.strip_prefix("/").unwrap_or(path))
}

/// Gives the target of the link at a path that has no other link in it.
type ReadLink<'a> = &'a dyn Fn(&Path) -> Option<PathBuf>;

/// `path` with no link in it, unless they form a loop.
pub(crate) fn follow_links(path: &Path, read_link: ReadLink) -> Option<PathBuf> {
    let mut place = PathBuf::from("/");
    walk(&mut place, path, read_link, &mut { MAX_LINKS })?;
    Some(place)
}

fn walk(
    place: &mut PathBuf,
    path: &Path,
    read_link: ReadLink,
    links_left: &mut usize,
) -> Option<()> {
    for component in path.components() {
        match component {
            Component::RootDir => place.push(component),
            Component::ParentDir => drop(place.pop()),
            Component::CurDir | Component::Prefix(_) => {}
            Component::Normal(name) => match read_link(&place.join(name)) {
                Some(target) => {
                    *links_left = links_left.checked_sub(1)?;
                    walk(place, &target, read_link, links_left)?;
                }
                None => place.push(name),
            },
        }
    }
    Some(())
}
