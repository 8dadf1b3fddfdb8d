//! What Linux needs to execute a file: an ELF's loader, or a script's interpreter.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use object::elf::{FileHeader32, FileHeader64};
use object::read::elf::{FileHeader, ProgramHeader};
use object::{Endianness, FileKind};

/// The other program that the kernel starts to execute a file.
#[derive(Debug, PartialEq)]
pub(crate) enum Needs {
    /// A static program, or no program at all.
    Nothing,
    /// The `PT_INTERP` of an ELF.
    Loader(PathBuf),
    /// The `#!` line of a script, and the program that `env` will look for if it is the
    /// interpreter.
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
    while interpreter.ends_with("env")
        && let Some(word) = words.next()
    {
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
