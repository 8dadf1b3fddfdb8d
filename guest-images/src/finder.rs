//! Finds a program on the host's `PATH`.
//!
//! Version managers such as pyenv, rbenv and asdf put a folder called `shims` first. A shim only
//! starts its manager, which lies in the user's home and so is not in the guest. Where the system's
//! software is shared, its program of that name is taken instead, and the user is told.

use std::path::{Path, PathBuf};

#[derive(Debug, Default)]
pub(crate) struct ProgramFinder {
    /// The host's paths that the guest sees, if installed software is among them.
    pub(crate) shared: Option<Vec<PathBuf>>,
    pub(crate) notices: Vec<String>,
}

impl ProgramFinder {
    pub(crate) fn find(&mut self, name: &Path) -> Option<PathBuf> {
        let mut found = which::which_all(name).ok()?;
        let first = found.next()?;
        let Some(shared) = &self.shared else { return Some(first) };
        let is_shared = |path: &Path| {
            path.canonicalize().is_ok_and(|real| shared.iter().any(|it| real.starts_with(it)))
        };
        let shims = first.parent().filter(|it| it.ends_with("shims") && !is_shared(&first));
        let Some((manager, other)) =
            shims.and_then(Path::parent).zip(found.find(|it| is_shared(it)))
        else {
            return Some(first);
        };
        let notice = format!(
            "{} needs {1}, which the guest does not see, so {2} runs instead; --share {1} shows it",
            first.display(),
            manager.display(),
            other.display()
        );
        if !self.notices.contains(&notice) {
            self.notices.push(notice);
        }
        Some(other)
    }
}
