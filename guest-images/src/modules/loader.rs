//! Supplies modules to the guest's `modprobe`, as files. `init/modprobe.c` is the other half.
//!
//! - `NAME.list` says what to load for a module's name or alias. Each module has two strings that
//!   end in NUL: its name, led by `!` if it must load and else by `?`, and its parameters.
//! - `NAME.ko` is a module, unpacked.

use std::cell::OnceCell;
use std::path::PathBuf;

use super::aliases::Aliases;
use super::info::unpack;
use super::{Tree, canonical};

/// A kernel's modules, for a guest that loads them as it runs.
pub struct Loader {
    tree: Tree,
    arguments: String,
    cache: Option<PathBuf>,
    aliases: OnceCell<Aliases>,
}

impl Loader {
    /// `arguments` is the kernel's command line, which may set parameters as `MODULE.NAME=VALUE`.
    /// `cache` is a folder for lists of aliases.
    pub fn new(tree: Tree, arguments: String, cache: Option<PathBuf>) -> Self {
        Self { tree, arguments, cache, aliases: OnceCell::new() }
    }

    /// The contents of the file with this name.
    pub fn file(&self, name: &str) -> Option<Vec<u8>> {
        match name.rsplit_once('.')? {
            (name, "ko") => unpack(self.tree.files.get(name)?).ok(),
            (name, "list") => self.list(&canonical(name)),
            _ => None,
        }
    }

    fn list(&self, name: &str) -> Option<Vec<u8>> {
        let tree = &self.tree;
        let names = if tree.files.contains_key(name) || tree.built_in.contains(name) {
            vec![name.to_owned()]
        } else {
            let read = || Aliases::of(&tree.folder, &tree.files, self.cache.as_deref());
            self.aliases.get_or_init(read).matching(name)
        };
        // Of several modules for one algorithm, some are for other kinds of CPU.
        let modules = match Vec::from_iter(names.iter().map(String::as_str)).as_slice() {
            [] => return None,
            one @ [_] => tree.resolve(one, &[]),
            several => tree.resolve(&[], several),
        };
        let entries = modules.ok()?.into_iter().map(|module| {
            let mark = if module.is_required { '!' } else { '?' };
            format!("{mark}{}\0{}\0", module.name, self.parameters(&module.name))
        });
        Some(entries.collect::<String>().into())
    }

    fn parameters(&self, module: &str) -> String {
        let words = self.arguments.split_whitespace().take_while(|&word| word != "--");
        let ours =
            words.filter_map(|word| word.split_once('.')).filter(|it| canonical(it.0) == module);
        Vec::from_iter(ours.map(|it| it.1)).join(" ")
    }
}
