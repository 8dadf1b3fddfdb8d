//! Chooses among the QEMU programs of this machine.

use std::env;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::board::Board;
use crate::{FindError, QEMU_VARIABLE, Version, cache_folder, sys};

/// QEMU's own seccomp filter: it may neither start a program nor change its user.
const SANDBOX: &[&str] = &["-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny"];

/// A QEMU that runs.
#[derive(Debug, Hash)]
pub(crate) struct Program {
    pub path: PathBuf,
    pub version: Version,
    /// The options that confine it, if it can be confined.
    pub sandbox: &'static [&'static str],
}

impl Program {
    /// The one that the environment names for `board`, or else the newest, if there is any.
    pub fn find(board: Board) -> Result<Option<Self>, FindError> {
        let name = board.program();
        let named = env::var_os(QEMU_VARIABLE).filter(|path| !path.is_empty()).map(PathBuf::from);
        if let Some(path) = named.filter(|path| !is_for_another_board(path, name)) {
            return Self::probe(&path).map(Some).ok_or(FindError::BadQemu(path));
        }
        // The cached one is a script, which runs QEMU with its own libraries and firmware.
        let cached = cache_folder().map(|cache| cache.join("qemu").join(name).join(name));
        let places = cached.into_iter().chain([name.into()]);
        // Of two that are equally new, this takes the last.
        Ok(places.filter_map(|path| Self::probe(&path)).max_by_key(|program| program.version))
    }

    /// One start tells both the version and whether there is a sandbox: without seccomp, in its
    /// build or in the kernel, QEMU refuses that option before it comes to the next.
    fn probe(program: &Path) -> Option<Self> {
        let path = which::which(program).ok()?;
        [SANDBOX, &[]].into_iter().find_map(|sandbox| {
            let mut command = Command::new(&path);
            command.args(sandbox).arg("-version").stdin(Stdio::null()).process_group(0);
            sys::die_with_spawning_thread(&mut command);
            let version = Version::parse(&String::from_utf8_lossy(&command.output().ok()?.stdout))?;
            Some(Self { path: path.clone(), version, sandbox })
        })
    }
}

fn is_for_another_board(path: &Path, ours: &str) -> bool {
    let boards = [Board::X86, Board::Arm64(Default::default())];
    boards.into_iter().map(Board::program).any(|name| name != ours && path.ends_with(name))
}
