//! Why something cannot be packed.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use tprof_introspect::Arch;

/// Why a program or file cannot be packed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message says what it is")]
pub enum PackError {
    #[error("{}: command not found; give its path, or bring it with --copy-in", .0.display())]
    CommandNotFound(PathBuf),
    #[error("{}: not an executable file; name a program, or chmod +x it", .0.display())]
    NotExecutable(PathBuf),
    #[error("cannot read {}: {error}", path.display())]
    Read { path: PathBuf, error: io::Error },
    #[error("{} is a socket, FIFO or device; only files, folders and links can be copied", .0.display())]
    Special(PathBuf),
    #[error("the guest's files pass the limit of 2 GiB at {}; copy less in", .0.display())]
    TooLarge(PathBuf),
    #[error("{} needs the interpreter {interpreter:?}, which is missing; install it", program.display())]
    NoInterpreter { program: PathBuf, interpreter: PathBuf },
    #[error("{}: too many levels of #! interpreters; do they name each other?", .0.display())]
    InterpreterLoop(PathBuf),
    #[error("cannot find the libraries of {}: {reason}; install them or set LD_LIBRARY_PATH", program.display())]
    Libraries { program: PathBuf, reason: String },
    #[error("cannot copy to {} in the guest, which keeps that place for itself; name another with HOST:/GUEST or --workdir", .0.display())]
    Reserved(PathBuf),
    #[error("cannot share anything as {} in the guest, which keeps that place for itself; name another with HOST:/GUEST", .0.display())]
    ReservedForShare(PathBuf),
    #[error("the copy of {} would be hidden by the ,rw share at {}; copy it elsewhere", copy.display(), share.display())]
    Hidden { copy: PathBuf, share: PathBuf },
    #[error("--copy-in, --copy-out, --env and --workdir are for a command; give one after --")]
    NoCommand,
    #[error("{0:?} is not an environment variable; write NAME or NAME=VALUE")]
    Variable(OsString),
    #[error("{0:?} holds a NUL byte, which no argument, variable or path can")]
    Nul(OsString),
    #[error("{} is built for {}, and the guest is {guest}; build it with {}-gcc", program.display(), built_for.map_or("another CPU".into(), |it| it.to_string()), guest.triple())]
    WrongArch { program: PathBuf, built_for: Option<Arch>, guest: Arch },
}

/// A `--copy-in` or `--copy-out` value with a path left out.
#[derive(Debug, thiserror::Error)]
#[error("a path is empty; write {0}")]
pub struct ParseError(pub(crate) &'static str);

impl PackError {
    /// The exit status: 127 and 126 where a shell would give them, else 125.
    pub fn status(&self) -> u8 {
        match self {
            Self::CommandNotFound(_) => 127,
            Self::NotExecutable(_) | Self::WrongArch { .. } => 126,
            _ => 125,
        }
    }

    pub(crate) fn reading(path: &Path) -> impl Fn(io::Error) -> Self {
        move |error| Self::Read { path: path.into(), error }
    }
}
