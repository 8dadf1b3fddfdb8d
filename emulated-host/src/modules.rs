//! Picks modules from a kernel's tree, unpacks them and puts them in loading order.
//!
//! A tree taken straight from a package has no `modules.dep`, which `depmod` writes on
//! installation. So dependencies are read from each module's own `.modinfo` section.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};

use object::read::elf::ElfFile64;
use object::{Endianness, Object, ObjectSection};
use walkdir::WalkDir;

/// Bounds a damaged stream. KVM with its debug information is a fraction of this.
const MOST_MODULE_BYTES: u64 = 256 << 20;

/// A module, ready for `init_module`.
pub(crate) struct Module {
    pub name: String,
    pub elf: Vec<u8>,
}

impl std::fmt::Debug for Module {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.name)
    }
}

/// Those of `wanted` that are not built in, each after all that it depends on.
pub(crate) fn resolve(tree: &Path, wanted: &[&str]) -> io::Result<Vec<Module>> {
    let built_in = fs::read_to_string(tree.join("modules.builtin"))
        .map_err(|cause| io::Error::other(format!("modules.builtin: {cause}")))?;
    let files = WalkDir::new(tree.join("kernel")).into_iter().flatten();
    let mut resolver = Resolver {
        files: files.filter_map(|file| Some((name_of(file.path())?, file.into_path()))).collect(),
        settled: built_in.lines().filter_map(|line| name_of(Path::new(line))).collect(),
        order: Vec::new(),
    };
    wanted.iter().try_for_each(|name| resolver.add(name))?;
    Ok(resolver.order)
}

struct Resolver {
    files: HashMap<String, PathBuf>,
    /// Built in, or already seen.
    settled: HashSet<String>,
    order: Vec<Module>,
}

impl Resolver {
    fn add(&mut self, name: &str) -> io::Result<()> {
        let name = canonical(name);
        if !self.settled.insert(name.clone()) {
            return Ok(());
        }
        let Some(path) = self.files.get(&name) else {
            return Err(io::Error::other(format!("it has no {name} module")));
        };
        let damaged = |cause| io::Error::other(format!("{}: {cause}", path.display()));
        let elf = unpack(path).map_err(damaged)?;
        for dependency in dependencies(&elf).map_err(damaged)? {
            self.add(&dependency)?;
        }
        self.order.push(Module { name, elf });
        Ok(())
    }
}

/// In a module's name, `-` and `_` are the same (modprobe(8)).
fn canonical(name: &str) -> String {
    name.replace('-', "_")
}

fn name_of(file: &Path) -> Option<String> {
    let (name, ending) = file.file_name()?.to_str()?.split_once('.')?;
    matches!(ending, "ko" | "ko.xz" | "ko.zst" | "ko.gz").then(|| canonical(name))
}

fn unpack(path: &Path) -> io::Result<Vec<u8>> {
    let file = BufReader::new(File::open(path)?);
    let reader: Box<dyn Read> = match path.extension().and_then(|ending| ending.to_str()) {
        Some("xz") => Box::new(lzma_rust2::XzReader::new(file, false)),
        Some("gz") => Box::new(flate2::bufread::GzDecoder::new(file)),
        Some("zst") => {
            Box::new(ruzstd::decoding::StreamingDecoder::new(file).map_err(io::Error::other)?)
        }
        _ => Box::new(file),
    };
    let mut elf = Vec::new();
    reader.take(MOST_MODULE_BYTES).read_to_end(&mut elf)?;
    Ok(elf)
}

/// `.modinfo` is a run of NUL-terminated `key=value` strings.
fn dependencies(elf: &[u8]) -> io::Result<Vec<String>> {
    let elf = ElfFile64::<Endianness>::parse(elf).map_err(io::Error::other)?;
    let info = elf.section_by_name(".modinfo").ok_or_else(|| io::Error::other("not a module"))?;
    let info = String::from_utf8_lossy(info.data().map_err(io::Error::other)?);
    let lists = info.split('\0').filter_map(|entry| entry.strip_prefix("depends="));
    Ok(lists.flat_map(|list| list.split_terminator(',')).map(String::from).collect())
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
        let modules = resolve(tree.path(), &["the_top", "built-in", "left"]).unwrap();
        let names: Vec<_> = modules.iter().map(|module| &module.name).collect();
        assert_eq!(names, ["base", "left", "right", "the_top"]);
    }

    #[test]
    fn a_missing_or_damaged_module_is_named() {
        let tree = tree(&[("top", "absent", "true"), ("cut", "", "truncate -s 20")]);
        let error = |name| resolve(tree.path(), &[name]).unwrap_err().to_string();
        assert_eq!(error("top"), "it has no absent module");
        assert!(error("cut").contains("cut.ko: "));
    }
}
