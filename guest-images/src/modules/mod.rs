//! Picks modules from a kernel's tree, unpacks them and puts them in loading order.
//!
//! A tree taken straight from a package has no `modules.dep`, which `depmod` writes on
//! installation. So dependencies are read from each module's own `.modinfo` section.

mod aliases;
mod info;
mod loader;

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use self::info::{Info, unpack};
pub use self::loader::Loader;

const BUILT_IN: &str = "modules.builtin";

/// A module, ready for `init_module`.
#[non_exhaustive]
pub struct Module {
    /// Its name, with `_` for `-`.
    pub name: String,
    /// Its file, unpacked.
    pub elf: Vec<u8>,
    /// Whether a failure to load it is fatal.
    pub is_required: bool,
}

impl std::fmt::Debug for Module {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.name)
    }
}

/// A kernel's modules, as installed or as built.
#[derive(Debug)]
pub struct Tree {
    folder: PathBuf,
    files: BTreeMap<String, PathBuf>,
    built_in: HashSet<String>,
}

impl Tree {
    /// The tree whose `modules.builtin` is in `folder`.
    pub fn open(folder: &Path) -> io::Result<Self> {
        let unreadable = |cause: io::Error| match cause.kind() {
            io::ErrorKind::NotFound if folder.is_dir() => io::Error::other(format!(
                "{} lacks {BUILT_IN}, the list of what is built into the kernel; Debian's newer \
                 kernels have it in their linux-base package",
                folder.display()
            )),
            _ => io::Error::other(format!("{}: {cause}", folder.join(BUILT_IN).display())),
        };
        let built_in = fs::read_to_string(folder.join(BUILT_IN)).map_err(unreadable)?;
        let built_in = built_in.lines().filter_map(|line| name_of(Path::new(line))).collect();
        let files = files_in(folder).into_iter().filter_map(|it| Some((name_of(&it)?, it)));
        Ok(Self { folder: folder.into(), files: files.collect(), built_in })
    }

    /// The tree at or below `folder`, which must be for the kernel of this release.
    pub fn find(folder: &Path, release: Option<&str>) -> io::Result<Self> {
        let refuse = |why| io::Error::other(format!("{} {why}", folder.display()));
        fs::read_dir(folder).map_err(|cause| refuse(format!("cannot be read: {cause}")))?;
        let parents = ["", "modules", "lib/modules", "usr/lib/modules"].map(|it| folder.join(it));
        let name = release.unwrap_or("this kernel");
        let places: Vec<_> = parents.into_iter().flat_map(|it| [it.join(name), it]).collect();
        let whole = places.iter().find(|place| place.join(BUILT_IN).is_file());
        // Modules without that list are refused by `open`, which says what they lack.
        let place = whole.or_else(|| places.iter().find(|place| place.join("kernel").is_dir()));
        let tree = Self::open(place.ok_or_else(|| refuse(format!("has none for {name}")))?)?;
        match tree.release().zip(release) {
            Some((theirs, ours)) if theirs != ours => {
                Err(refuse(format!("is for Linux {}, not {ours}", theirs.escape_debug())))
            }
            _ => Ok(tree),
        }
    }

    /// The tree that came with the kernel at `image`: beside it, around it, or installed.
    pub fn beside(image: &Path, release: &str) -> Option<Self> {
        let image = fs::canonicalize(image).ok()?;
        // The fourth is the top of a build tree, seen from arch/x86/boot/bzImage.
        let mut folders = image.ancestors().skip(1).take(4).chain([Path::new("/")]);
        folders.find_map(|folder| Self::find(folder, Some(release)).ok())
    }

    /// The first word of a module's `vermagic`.
    fn release(&self) -> Option<String> {
        Info::of_file(self.files.values().next()?).ok()?.words("vermagic").next().map(Into::into)
    }

    /// The files of the modules named that are not built in, and the list of those that are, which
    /// each installation writes anew. No file is read.
    pub fn files_of(&self, names: &[&str]) -> io::Result<Vec<PathBuf>> {
        let wanted = names.iter().map(|it| canonical(it)).filter(|it| !self.built_in.contains(it));
        let files =
            wanted.map(|name| self.files.get(&name).cloned().ok_or_else(|| self.lacks(&name)));
        files.chain([Ok(self.folder.join(BUILT_IN))]).collect()
    }

    fn lacks(&self, name: &str) -> io::Error {
        io::Error::other(format!("{} has no {name} module", self.folder.display()))
    }

    /// The modules named that are not built in, each after all that it depends on. An optional
    /// one that is missing or damaged is left out.
    pub fn resolve(&self, required: &[&str], optional: &[&str]) -> io::Result<Vec<Module>> {
        let mut resolver = Resolver { tree: self, seen: HashSet::new(), order: Vec::new() };
        required.iter().try_for_each(|name| resolver.add(name, true))?;
        optional.iter().try_for_each(|name| resolver.add(name, false))?;
        Ok(resolver.order)
    }

    /// The modules that a soft dependency means. It is a name, or the alias of an algorithm. To
    /// spare unpacking the whole tree, only modules named like the algorithm are asked.
    fn providers<'a>(&'a self, alias: &'a str) -> impl Iterator<Item = &'a str> {
        let algorithm = alias.trim_start_matches("crypto-");
        let provides = move |name: &str, path| {
            let is_alike = name.split('_').next().is_some_and(|it| algorithm.starts_with(it));
            let info = || Info::of_file(path).ok();
            name == canonical(alias)
                || is_alike && info().is_some_and(|it| it.words("alias").any(|it| it == alias))
        };
        self.files.iter().filter(move |it| provides(it.0, it.1)).map(|it| it.0.as_str())
    }
}

struct Resolver<'a> {
    tree: &'a Tree,
    seen: HashSet<String>,
    order: Vec<Module>,
}

impl Resolver<'_> {
    fn add(&mut self, name: &str, is_required: bool) -> io::Result<()> {
        let (tree, name) = (self.tree, canonical(name));
        if tree.built_in.contains(&name) || self.seen.contains(&name) {
            return Ok(());
        }
        let Some(path) = tree.files.get(&name) else {
            return if is_required { Err(tree.lacks(&name)) } else { Ok(()) };
        };
        self.seen.insert(name.clone());
        let damaged = |cause| io::Error::other(format!("{}: {cause}", path.display()));
        let (info, elf) = match unpack(path).and_then(|elf| Ok((Info::of(elf.as_slice())?, elf))) {
            Err(_) if !is_required => return Ok(()),
            module => module.map_err(damaged)?,
        };
        info.words("depends").try_for_each(|name| self.add(name, is_required))?;
        let soft = info.words("softdep").filter(|word| !word.ends_with(':'));
        soft.flat_map(|alias| tree.providers(alias)).try_for_each(|name| self.add(name, false))?;
        self.order.push(Module { name, elf, is_required });
        Ok(())
    }
}

/// A build folder is too large to search at each run, and lists its modules: by their object files,
/// since Linux 6.2.
fn files_in(folder: &Path) -> Vec<PathBuf> {
    if folder.join("Makefile").is_file()
        && let Ok(list) = fs::read_to_string(folder.join("modules.order"))
    {
        return list.lines().map(|line| folder.join(line).with_extension("ko")).collect();
    }
    WalkDir::new(folder)
        .sort_by_file_name()
        .into_iter()
        .flatten()
        .map(|it| it.into_path())
        .collect()
}

/// In a module's name, `-` and `_` are the same (modprobe(8)).
fn canonical(name: &str) -> String {
    name.replace('-', "_")
}

fn name_of(file: &Path) -> Option<String> {
    let (name, ending) = file.file_name()?.to_str()?.split_once('.')?;
    matches!(ending, "ko" | "ko.xz" | "ko.zst" | "ko.gz").then(|| canonical(name))
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use tempfile::TempDir;

    use super::*;

    /// A tree of modules, each given as its name, its dependencies and a command that packs it.
    fn tree(modules: &[(&str, &str, &str)]) -> TempDir {
        let tree = tempfile::tempdir().unwrap();
        let folder = tree.path().join("kernel/drivers");
        fs::create_dir_all(&folder).unwrap();
        fs::write(tree.path().join("modules.builtin"), "kernel/lib/built-in.ko\n").unwrap();
        for (name, depends, pack) in modules {
            let source = format!(".section .modinfo\n.asciz \"a=b\", \"depends={depends}\"\n");
            fs::write(folder.join("module.s"), source).unwrap();
            let script = format!("cc -c module.s -o {name}.ko && {pack} {name}.ko");
            let status = Command::new("sh").args(["-c", &script]).current_dir(&folder).status();
            assert!(status.unwrap().success(), "{script}");
        }
        tree
    }

    #[test]
    fn dependencies_come_first_and_once_however_they_are_packed() {
        let tree = tree(&[
            ("the-top", "left,right", "xz"),
            ("left", "base", "zstd -q --rm"),
            ("right", "base,built_in", "gzip"),
            ("base", "", "true"),
            ("unwanted", "", "true"),
        ]);
        let modules = Tree::open(tree.path())
            .unwrap()
            .resolve(&["the_top", "built-in"], &["left", "absent"])
            .unwrap();
        let names: Vec<_> = modules.iter().map(|module| &module.name).collect();
        assert_eq!(names, ["base", "left", "right", "the_top"]);
    }

    #[test]
    fn a_soft_dependency_is_found_by_its_alias() {
        let tree = tree(&[
            ("fs", r"\0softdep=pre: crypto-sum32 absent", "true"),
            ("sum32_generic", r"\0alias=crypto-sum32", "xz"),
            ("sum32_other", "", "true"),
        ]);
        let modules = Tree::open(tree.path()).unwrap().resolve(&["fs"], &[]).unwrap();
        let found: Vec<_> = modules.iter().map(|it| (it.name.as_str(), it.is_required)).collect();
        assert_eq!(found, [("sum32_generic", false), ("fs", true)]);
    }

    #[test]
    fn the_guest_gets_modules_by_name_or_alias_with_their_parameters() {
        let tree =
            tree(&[("top", r"base\0alias=fs-top\0alias=major-7-*", "xz"), ("base", "", "true")]);
        let cache = tempfile::tempdir().unwrap();
        let list = |name| {
            let (arguments, cache) = ("quiet top.size=2 top.on".into(), Some(cache.path().into()));
            let list = Loader::new(Tree::open(tree.path()).unwrap(), arguments, cache).file(name);
            list.map(|it| String::from_utf8(it).unwrap())
        };
        for name in ["top.list", "fs-top.list", "major-7-0.list"] {
            assert_eq!(list(name).unwrap(), "!base\0\0!top\0size=2 on\0");
        }
        assert_eq!([list("built-in.list"), list("fs-none.list")], [Some(String::new()), None]);
        // The list in the cache does not outlive a change.
        fs::remove_file(tree.path().join("kernel/drivers/top.ko.xz")).unwrap();
        let aliases = aliases::Aliases::of(
            tree.path(),
            &Tree::open(tree.path()).unwrap().files,
            Some(cache.path()),
        );
        assert!(aliases.matching("fs-top").is_empty());
    }

    #[test]
    fn a_link_in_the_tree_fetches_no_other_file() {
        let tree = tree(&[("top", "", "true")]);
        let loader = Loader::new(Tree::open(tree.path()).unwrap(), String::new(), None);
        assert!(loader.file("top.ko").is_some());
        let path = tree.path().join("kernel/drivers/top.ko");
        fs::remove_file(&path).unwrap();
        std::os::unix::fs::symlink("module.s", path).unwrap();
        assert_eq!(loader.file("top.ko"), None);
    }

    #[test]
    fn a_build_folder_is_read_by_its_list() {
        let tree = tree(&[("listed", "", "true"), ("stale", "", "true")]);
        fs::write(tree.path().join("Makefile"), "").unwrap();
        fs::write(tree.path().join("modules.order"), "kernel/drivers/listed.o\n").unwrap();
        assert!(Tree::open(tree.path()).unwrap().files.keys().eq(["listed"]));
    }

    #[test]
    fn a_missing_or_damaged_module_is_named() {
        let tree = tree(&[("top", "absent", "true"), ("cut", "", "truncate -s 20")]);
        let error =
            |name| Tree::open(tree.path()).unwrap().resolve(&[name], &[]).unwrap_err().to_string();
        assert!(error("top").ends_with(" has no absent module"));
        assert!(error("cut").contains("cut.ko: "));
        assert!(Tree::open(tree.path()).unwrap().resolve(&[], &["cut"]).unwrap().is_empty());
    }

    #[test]
    fn a_tree_without_its_list_of_built_in_modules_is_told_so() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir_all(root.path().join("usr/lib/modules/7.2/kernel")).unwrap();
        let error = Tree::find(root.path(), Some("7.2")).unwrap_err().to_string();
        assert!(error.contains("usr/lib/modules/7.2 lacks modules.builtin"), "{error}");
    }
}
