//! What the commands that write a report share.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tprof_analyzer::{Notice, Profile, TimeRange, printable};
use tprof_files::{FileSet, Replacement, Usage, stdout};

use crate::terminal::ignore_broken_pipe;

pub fn read_profile(path: &Path, range: TimeRange) -> Result<Profile> {
    let read = || anyhow::Ok(Profile::read_within(File::open(path)?, range)?);
    read().with_context(|| format!("cannot read {}", printable_path(path)))
}

/// What a command does not find in a profile may have been in its lost part, so an error names
/// the `damage` too.
pub fn with_damage<T>(damage: Option<Notice>, result: Result<T>) -> Result<T> {
    match damage {
        Some(damage) => result.context(damage),
        None => result,
    }
}

/// Refuses to write over an input.
pub fn check_output(output: Option<&Path>, profiles: &[&Path], symbols: &[PathBuf]) -> Result<()> {
    let mut files = FileSet::default();
    files.add(Usage::Input, "the profile", profiles).add(Usage::Input, "--symbols", symbols);
    Ok(files.add(Usage::Report, "-o", output).check()?)
}

/// Writes a report to the file `output`, or else to standard output.
pub fn write_report(
    output: Option<&Path>,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<()> {
    let Some(path) = output else {
        return ignore_broken_pipe(write(&mut stdout())).context("cannot write the report");
    };
    let written = Replacement::open(path).and_then(|mut file| {
        write(&mut file)?;
        file.commit()
    });
    ignore_broken_pipe(written).with_context(|| format!("cannot write {}", printable_path(path)))
}

pub fn printable_path(path: &Path) -> String {
    printable(&path.to_string_lossy()).into_owned()
}
