//! Where a benchmark builds its guests and finds its programs.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

pub struct WorkDir {
    folder: tempfile::TempDir,
    /// The `tprof-vmm` beside this program.
    pub vmm: PathBuf,
}

/// Runs `command`, which must succeed, and gives its standard output.
pub fn output(command: &mut Command) -> Result<String> {
    let done = command.stdin(Stdio::null()).output().with_context(|| format!("{command:?}"))?;
    let errors = String::from_utf8_lossy(&done.stderr);
    ensure!(done.status.success(), "{command:?}: {}\n{errors}", done.status);
    Ok(String::from_utf8_lossy(&done.stdout).into_owned())
}

/// The seconds that [`output`] takes.
pub fn time(command: &mut Command) -> Result<f64> {
    let started = Instant::now();
    output(command).map(|_| started.elapsed().as_secs_f64())
}

/// Where `tools/setup` and `tools/bench` keep what they fetch.
pub fn cache() -> Result<PathBuf> {
    tprof_emulated_host::cache_folder().context("there is no home folder")
}

/// One of the kernels that `tools/setup` unpacks.
pub fn kernel(name: &str) -> Result<PathBuf> {
    Ok(cache()?.join("kernels").join(name).join("vmlinuz"))
}

impl WorkDir {
    pub fn new() -> Result<Self> {
        Ok(Self {
            folder: tempfile::tempdir()?,
            vmm: env::current_exe()?.with_file_name("tprof-vmm"),
        })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// `tprof-vmm` with these words, in our folder.
    pub fn vmm(&self, words: &str) -> Command {
        let mut command = Command::new(&self.vmm);
        command.current_dir(&self.folder).args(words.split_whitespace());
        command
    }

    /// Compiles `guests/SOURCE.c` to `name`.
    pub fn compile(&self, source: &str, name: &str, flags: &[&str]) -> Result<PathBuf> {
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("guests/{source}.c"));
        let mut command = Command::new("cc");
        command.current_dir(Path::new(ROOT).join("guest-images/bare")).args(flags);
        output(command.arg(source).arg("-o").arg(self.path(name))).map(|_| self.path(name))
    }

    /// The same, as a bare-metal guest.
    pub fn bare_metal(&self, source: &str, name: &str, flags: &[&str]) -> Result<PathBuf> {
        let runtime = ["@flags", "-I.", "-Tlink.ld", "entry.S", "runtime.c"];
        self.compile(source, name, &[&runtime, flags].concat())
    }
}
