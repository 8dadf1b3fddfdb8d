//! What a host program needs before it can start: an interpreter, or a loader and libraries.
//!
//! The search for libraries has many rules (RPATH, RUNPATH, `$ORIGIN`, the cache, hwcaps), and
//! only the program's own loader knows them all. It is asked with `--list`, which maps the
//! libraries and runs no code of theirs or of the program.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use object::elf::{self, FileHeader32, FileHeader64};
use object::read::elf::{Dyn, FileHeader, ProgramHeader};
use object::{Endianness, FileKind, StringTable};

use crate::error::PackError;

/// What the kernel turns to when it executes a file.
#[derive(Debug, PartialEq)]
pub(crate) enum Needs {
    /// A static program, or no program at all.
    Nothing,
    /// The `PT_INTERP` of an ELF.
    Loader(PathBuf),
    /// The `#!` line of a script, and the program that `env` will look for if it is the interpreter.
    Script { interpreter: PathBuf, through_env: Option<PathBuf> },
}

impl Needs {
    pub(crate) fn of(contents: &[u8]) -> Self {
        let needs = match FileKind::parse(contents) {
            Ok(FileKind::Elf32) => loader::<FileHeader32<Endianness>>(contents),
            Ok(FileKind::Elf64) => loader::<FileHeader64<Endianness>>(contents),
            _ => script(contents),
        };
        needs.unwrap_or(Self::Nothing)
    }
}

/// What an ELF's dynamic section asks of its loader.
#[derive(Default)]
pub(crate) struct Links {
    pub(crate) needed: Vec<OsString>,
    pub(crate) run_path: Vec<PathBuf>,
}

impl Links {
    pub(crate) fn of(contents: &[u8]) -> Self {
        let wide = Self::read::<FileHeader64<Endianness>>(contents);
        wide.or_else(|| Self::read::<FileHeader32<Endianness>>(contents)).unwrap_or_default()
    }

    /// Like the loader, it goes by the segments: a program need have no sections.
    fn read<Elf: FileHeader>(contents: &[u8]) -> Option<Self> {
        let header = Elf::parse(contents).ok()?;
        let endian = header.endian().ok()?;
        let segments = header.program_headers(endian, contents).ok()?;
        let table = segments.iter().find_map(|it| it.dynamic(endian, contents).ok()?)?;
        let entries = || table.iter().take_while(|it| it.tag(endian) != elf::DT_NULL);
        let value = |tag| entries().find(|it| it.tag(endian) == tag).map(|it| it.val(endian));
        let (address, size) = (value(elf::DT_STRTAB)?, value(elf::DT_STRSZ)?);
        let mut loaded = segments.iter().filter(|it| it.p_type(endian) == elf::PT_LOAD);
        let strings =
            loaded.find_map(|it| it.data_range(endian, contents, address, size).ok()?)?;
        let strings: StringTable = StringTable::new(strings);

        let mut links = Self::default();
        for entry in entries() {
            let text = || entry.string(endian, strings).ok().map(OsStr::from_bytes);
            match entry.tag(endian) {
                elf::DT_NEEDED => links.needed.push(text()?.into()),
                elf::DT_RPATH | elf::DT_RUNPATH => links.run_path.extend(env::split_paths(text()?)),
                _ => {}
            }
        }
        Some(links)
    }
}

fn path(bytes: &[u8]) -> PathBuf {
    OsStr::from_bytes(bytes).into()
}

fn loader<Elf: FileHeader>(contents: &[u8]) -> Option<Needs> {
    let header = Elf::parse(contents).ok()?;
    let endian = header.endian().ok()?;
    let segments = header.program_headers(endian, contents).ok()?;
    let name = segments.iter().find_map(|segment| segment.interpreter(endian, contents).ok()?)?;
    Some(Needs::Loader(path(name)))
}

fn script(contents: &[u8]) -> Option<Needs> {
    /// The kernel reads this much of a script (`BINPRM_BUF_SIZE`), less the `#!`.
    const LONGEST_LINE: usize = 254;
    let text = contents.strip_prefix(b"#!")?;
    let line = text[..text.len().min(LONGEST_LINE)].split(|&byte| byte == b'\n').next()?;
    let mut words = line.split(|byte| b" \t".contains(byte)).filter(|word| !word.is_empty());
    let interpreter = path(words.next()?);

    let mut through_env = None;
    while let Some(word) = words.next().filter(|_| interpreter.ends_with("env")) {
        let word = word.strip_prefix(b"-S").unwrap_or(word);
        if matches!(word, b"-u" | b"--unset" | b"-C" | b"--chdir") {
            words.next();
        } else if !(word.is_empty() || word.starts_with(b"-") || word.contains(&b'=')) {
            through_env = Some(path(word));
            break;
        }
    }
    Some(Needs::Script { interpreter, through_env })
}

/// Every library that `program` loads at its start, under the path by which `loader` opens it.
pub(crate) fn libraries(loader: &Path, program: &Path) -> Result<Vec<PathBuf>, PackError> {
    let failed = |reason| PackError::Libraries { program: program.into(), reason };
    // Whatever the ELF names here is about to run on the host, so it must at least be a loader.
    if !loader.file_name().is_some_and(|name| name.as_bytes().starts_with(b"ld")) {
        return Err(failed(format!("its interpreter {loader:?} is not a known loader")));
    }
    // At a real start `$ORIGIN` is the program's folder with every link resolved.
    let real = program.canonicalize().map_err(PackError::reading(program))?;
    let output = Command::new(loader)
        .arg("--list")
        .arg(real)
        .env_clear()
        .envs(env::var_os("LD_LIBRARY_PATH").map(|value| ("LD_LIBRARY_PATH", value)))
        .output()
        .map_err(|error| failed(format!("{loader:?}: {error}")))?;
    if !output.status.success() {
        let complaint = String::from_utf8_lossy(&output.stderr);
        let line = complaint.lines().next().unwrap_or("the loader failed");
        let cause = line.split_once("shared libraries: ").map_or(line, |(_, cause)| cause);
        return Err(failed(cause.into()));
    }
    Ok(output.stdout.split(|&byte| byte == b'\n').filter_map(listed_library).collect())
}

/// Reads `NAME => PATH (ADDRESS)` or `PATH (ADDRESS)`. The vDSO, which is no file, has no path.
fn listed_library(line: &[u8]) -> Option<PathBuf> {
    let line = line[..line.iter().rposition(|&byte| byte == b'(')?].trim_ascii();
    match line.windows(4).position(|window| window == b" => ") {
        Some(arrow) => Some(path(&line[arrow + 4..])),
        None => line.contains(&b'/').then(|| path(line)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_script_names_its_interpreter_and_what_env_will_run() {
        for (text, interpreter, through_env) in [
            ("#!/bin/sh\necho", "/bin/sh", None),
            ("#! /usr/bin/awk -f", "/usr/bin/awk", None),
            ("#!/usr/bin/env python3\n", "/usr/bin/env", Some("python3")),
            ("#!/usr/bin/env -S -u X A=b perl -w\n", "/usr/bin/env", Some("perl")),
            ("#!/usr/bin/env\nperl", "/usr/bin/env", None),
        ] {
            let expected = Needs::Script {
                interpreter: interpreter.into(),
                through_env: through_env.map(PathBuf::from),
            };
            assert_eq!(Needs::of(text.as_bytes()), expected, "{text:?}");
        }
    }

    #[test]
    fn what_is_no_program_needs_nothing() {
        for contents in
            [&b""[..], b"#!", b"#!\n/bin/sh", b"\x7fELF\x02\x01\x01", &crate::DEMO[..70]]
        {
            assert_eq!(Needs::of(contents), Needs::Nothing);
        }
    }
}
