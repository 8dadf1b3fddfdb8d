//! Why a run failed on our side. What a guest does wrong is an [`Outcome`](crate::Outcome).

use std::io;
use std::path::{Path, PathBuf};

use tprof_guest_images::payload::PackError;
use tprof_introspect::image::ImageError;
use tprof_introspect::symbols::file::LoadError;

use crate::{ArmBuildError, status};

/// A failure that is ours or the user's. It displays as one line.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file could not be read or written.
    #[error("cannot {verb} {}: {cause}{}", path.display(), cure(cause))]
    File {
        /// What we tried, and what the file is for.
        verb: &'static str,
        /// The file.
        path: PathBuf,
        /// The system's error.
        cause: io::Error,
    },
    /// The file is not a kernel that can be booted.
    #[error("{path}: {1}", path = .0.display())]
    Image(PathBuf, ImageError),
    /// A file of `--symbols` cannot be used.
    #[error(transparent)]
    Symbols(#[from] LoadError),
    /// The command or its files cannot be brought into the guest.
    #[error(transparent)]
    Payload(#[from] PackError),
    /// The machine cannot be built.
    #[error(transparent)]
    Machine(#[from] tprof_machine::Error),
    /// The events, or the functions to watch, are not available.
    #[error(transparent)]
    Sampling(#[from] tprof_sampler::Error),
    /// A running VM cannot be sampled.
    #[error(transparent)]
    Attach(#[from] tprof_sampler::AttachError),
    /// An Arm guest needs the aarch64 build.
    #[error("{0}; {cure}", cure = ArmBuildError::CURE)]
    ArmBuild(#[from] ArmBuildError),
    /// The options don't go together, or this host cannot serve them.
    #[error("{0}")]
    Refused(String),
    /// The engine could not start, or stopped answering.
    #[error("{0}")]
    Engine(String),
}

fn cure(cause: &io::Error) -> &'static str {
    match cause.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
            "; make room, or write elsewhere"
        }
        io::ErrorKind::FileTooLarge if cause.raw_os_error().is_some() => {
            "; raise ulimit -f, or write elsewhere"
        }
        _ => "",
    }
}

impl Error {
    /// The exit status for it.
    pub fn status(&self) -> u8 {
        match self {
            Self::Payload(error) => error.status(),
            _ => status::FAILURE,
        }
    }

    /// For `map_err`.
    pub(crate) fn file(verb: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        let path = path.to_owned();
        move |cause| Self::File { verb, path, cause }
    }
}
