//! The parts of tprof-vmm that are built for Arm apart from the program itself: the engine for
//! aarch64, and the built-in init for each width. `tools/build-arm` makes them.
//!
//! A build of another release is refused. One of this release but of other source often works, so
//! it only gets a warning.

use std::path::PathBuf;
use std::{env, fs, io};

use tprof_emulated_host::cache_folder;

use crate::link::RELEASE;

const FOLDER: &str = "tprof-vmm-arm";

/// The fingerprint that `build.rs` takes. It stays in the engine, which never reads it.
#[used]
static SOURCE_MARK: &str = env!("TPROF_SOURCE_MARK");

/// Why there is no aarch64 build to run an Arm guest with.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ArmBuildError {
    /// There is none.
    #[error("the aarch64 build, {FOLDER}, is neither beside this program nor in the cache")]
    Missing,
    /// It lacks this part.
    #[error("cannot read {path}: {1}", path = .0.display())]
    Unreadable(PathBuf, io::Error),
    /// The one in this folder speaks another version of the link.
    #[error("the aarch64 build in {} is not of release {}", .0.display(), env!("CARGO_PKG_VERSION"))]
    OtherRelease(PathBuf),
}

impl ArmBuildError {
    /// The fix for each of these.
    pub const CURE: &str =
        "install tprof-vmm's Debian package, or run tools/setup --arm in its source";
}

pub(crate) struct ArmBuild {
    folder: PathBuf,
    pub(crate) engine: Vec<u8>,
}

impl ArmBuild {
    /// The one beside this program, or else the one in the cache.
    pub(crate) fn find() -> Result<Self, ArmBuildError> {
        let beside = env::current_exe().ok().map(|program| program.with_file_name(FOLDER));
        let cached = cache_folder().map(|cache| cache.join(FOLDER));
        let folder = beside.into_iter().chain(cached).find(|folder| folder.is_dir());
        let folder = folder.ok_or(ArmBuildError::Missing)?;
        let engine = read(folder.join("engine"))?;
        match memchr::memmem::find(&engine, RELEASE.as_bytes()) {
            Some(_) => Ok(Self { folder, engine }),
            None => Err(ArmBuildError::OtherRelease(folder)),
        }
    }

    /// Another of its parts.
    pub(crate) fn read(&self, name: &str) -> Result<Vec<u8>, ArmBuildError> {
        read(self.folder.join(name))
    }
}

/// A warning, if `engine` was not built from this program's source.
pub(crate) fn stale_warning(engine: &[u8]) -> Option<String> {
    let cure = ArmBuildError::CURE;
    let is_stale = memchr::memmem::find(engine, SOURCE_MARK.as_bytes()).is_none();
    is_stale.then(|| format!("the aarch64 build is of other source than this program; {cure}"))
}

fn read(path: PathBuf) -> Result<Vec<u8>, ArmBuildError> {
    fs::read(&path).map_err(|cause| ArmBuildError::Unreadable(path, cause))
}

/// The folder of the aarch64 build that Arm guests would be run with.
pub fn find_arm_build() -> Result<PathBuf, ArmBuildError> {
    ArmBuild::find().map(|build| build.folder)
}
