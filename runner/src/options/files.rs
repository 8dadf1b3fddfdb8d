//! The files that a run reads and writes.

use std::path::{Path, PathBuf};

use tprof_files::{FileSet, Usage, real_path};
use tprof_guest_images::payload::CopyIn;
use tprof_share::Share;

use crate::recorder::old_name;
use crate::{LogTarget, Options};

impl Options {
    /// Each path that these options name, and where it leads now, if a guest can change that.
    pub fn changeable_paths(&self) -> Vec<(PathBuf, PathBuf)> {
        if !self.shares.iter().any(Share::is_writable) {
            return Vec::new();
        }
        let files = self.files();
        let paths = files.paths().chain(self.shares.iter().map(Share::host));
        paths.map(|path| (path.to_owned(), real_path(path))).collect()
    }

    /// Every file that these options name.
    pub fn files(&self) -> FileSet {
        let payload = &self.payload;
        let profile = self.recording.as_ref().and_then(|it| it.path.as_deref());
        let disks = |keeps_writes| {
            self.disks.iter().filter(move |it| it.keeps_writes == keeps_writes).map(|it| &it.path)
        };
        let mut files = FileSet::default();
        files
            .add(Usage::Input, "--kernel", &self.kernel)
            .add(Usage::Input, "--initrd", &self.initrd)
            .add(Usage::Input, "--boot-module", self.boot_modules.iter().map(|it| &it.path))
            .add(Usage::Input, "--disk", disks(false))
            .add(Usage::Input, "--modules", &self.modules)
            .add(Usage::Input, "--symbols", &self.symbols)
            .add(Usage::CopyIn, "--copy-in", payload.copy_in.iter().map(CopyIn::host))
            .add(Usage::CopyIn, "the command", payload.command.first().and_then(program))
            .add(Usage::Output, "-o", profile)
            .add(Usage::Output, "the last profile's new name", profile.and_then(old_name))
            .add(Usage::Report, "--console", file(self.console.as_ref()))
            .add(Usage::Report, "--pmu-trace", file(self.pmu_trace.as_ref()))
            .add(Usage::Output, "--disk", disks(true))
            .add(Usage::CopyOut, "--copy-out", payload.copy_out.iter().map(|it| it.destination()))
            .add(Usage::Report, "-o", &self.report);
        files
    }
}

fn file(log: Option<&LogTarget>) -> Option<&Path> {
    match log? {
        LogTarget::File(path) => Some(path),
        LogTarget::Stderr => None,
    }
}

/// The host's file that a command's first word resolves to.
fn program(name: impl AsRef<Path>) -> Option<PathBuf> {
    let name = name.as_ref();
    if name.components().count() > 1 {
        return Some(name.into());
    }
    which::which(name).ok()
}
