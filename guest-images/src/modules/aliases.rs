//! The other names by which the kernel asks for modules, such as `fs-xfs` or `rtnl-link-veth`.
//!
//! `depmod` lists them in `modules.alias`. Without that file every module must be read, which takes
//! seconds if they are compressed. So we keep such a list of our own.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::{fs, io, thread};

use tprof_files::Replacement;
use wildmatch::WildMatch;

use super::canonical;
use super::info::{Info, read};

/// Lines of `alias PATTERN MODULE`.
pub(super) struct Aliases(String);

impl Aliases {
    pub(super) fn of(
        folder: &Path,
        files: &BTreeMap<String, PathBuf>,
        cache: Option<&Path>,
    ) -> Self {
        if let Ok(bytes) = read(&folder.join("modules.alias")) {
            return Self(String::from_utf8_lossy(&bytes).into());
        }
        let stamp = |path| fs::metadata(path).map(|it| (path, it.len(), it.modified().ok())).ok();
        let heading = format!("# {:016x}\n", hash(Vec::from_iter(files.values().map(stamp))));
        let path = cache.map(|it| it.join(format!("{:016x}.alias", hash(folder))));
        let kept = path.as_ref().and_then(|it| fs::read_to_string(it).ok());
        Self(kept.filter(|it| it.starts_with(&heading)).unwrap_or_else(|| {
            let text = heading + &scan(files);
            // Without a cache, the next run only takes as long as this one.
            _ = path.map(|path| store(&path, &text));
            text
        }))
    }

    /// The modules that answer to `name`.
    pub(super) fn matching(&self, name: &str) -> Vec<String> {
        let name = canonical(name);
        let lines = self.0.lines().filter_map(|it| it.strip_prefix("alias ")?.rsplit_once(' '));
        let lines = lines.filter(|(pattern, _)| pattern.get(..1) == name.get(..1));
        let lines = lines.filter(|(pattern, _)| WildMatch::new(&canonical(pattern)).matches(&name));
        let mut modules: Vec<_> = lines.map(|(_, module)| canonical(module)).collect();
        modules.dedup();
        modules
    }
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

fn scan(files: &BTreeMap<String, PathBuf>) -> String {
    let lines_of = |&(module, path): &(&String, &PathBuf)| {
        let Ok(info) = Info::of_file(path) else { return String::new() };
        info.values("alias").map(|alias| format!("alias {alias} {module}\n")).collect()
    };
    let files = Vec::from_iter(files);
    let threads = thread::available_parallelism().map_or(1, NonZero::get);
    thread::scope(|scope| {
        let parts = files.chunks(files.len().div_ceil(threads).max(1));
        let scans = parts.map(|it| scope.spawn(|| it.iter().map(lines_of).collect::<String>()));
        Vec::from_iter(scans).into_iter().filter_map(|it| it.join().ok()).collect()
    })
}

fn store(path: &Path, text: &str) -> io::Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    let mut file = Replacement::open(path)?;
    file.write_all(text.as_bytes())?;
    file.commit()
}
