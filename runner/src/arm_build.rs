//! The parts of tprof-vmm that are built for Arm apart from the program itself: the engine for
//! aarch64, and the built-in init for each width. `tools/build-arm` makes them.

use std::path::PathBuf;
use std::{env, fs};

use tprof_emulated_host::cache_folder;

use crate::Error;
use crate::link::RELEASE;

const FOLDER: &str = "tprof-vmm-arm";
const CURE: &str = "run tools/setup --arm in tprof-vmm's source";

/// A folder with those parts.
pub(crate) struct ArmBuild(PathBuf);

impl ArmBuild {
    /// The one beside this program, or else the one in the cache.
    pub(crate) fn find() -> Result<Self, Error> {
        let beside = env::current_exe().ok().map(|program| program.with_file_name(FOLDER));
        let cached = cache_folder().map(|cache| cache.join(FOLDER));
        let folder = beside.into_iter().chain(cached).find(|folder| folder.is_dir());
        let missing = || format!("an Arm guest needs the aarch64 build, which is missing; {CURE}");
        folder.map(Self).ok_or_else(|| Error::Refused(missing()))
    }

    /// Reads one part. Only the engine says which release they are all of.
    pub(crate) fn read(&self, name: &str) -> Result<Vec<u8>, Error> {
        let path = self.0.join(name);
        let refuse = |it| Error::Refused(format!("cannot read {}: {it}; {CURE}", path.display()));
        fs::read(&path).map_err(refuse)
    }

    pub(crate) fn engine(&self) -> Result<Vec<u8>, Error> {
        let engine = self.read("engine")?;
        match memchr::memmem::find(&engine, RELEASE.as_bytes()) {
            Some(_) => Ok(engine),
            None => Err(Error::Refused(format!(
                "the aarch64 build in {} is not of release {}; {CURE}",
                self.0.display(),
                env!("CARGO_PKG_VERSION")
            ))),
        }
    }
}

/// Where the aarch64 build is, if there is one of this release.
pub fn find_arm_build() -> Result<PathBuf, Error> {
    let build = ArmBuild::find()?;
    build.engine().map(|_| build.0)
}
