//! The copy-out stream, which `init/copy_out.c` writes.
//!
//! A record is three little-endian `u32`s (a kind, a number, the body's length) and a body. The
//! stream has one entry for each path that was asked for, in order:
//!
//! ```text
//! entry = File Data* End | Folder entry* End | Link | Unreadable
//! ```

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use rustix::io::Errno;

use super::CopyOutError;
use crate::protocol::MAX_DATA;

#[derive(Debug)]
pub(super) enum Record<'a> {
    Folder {
        name: &'a OsStr,
        mode: u32,
    },
    File {
        name: &'a OsStr,
        mode: u32,
    },
    Data(&'a [u8]),
    /// Closes a file or folder, which an error may have cut short.
    End(Option<Errno>),
    Link {
        name: &'a OsStr,
        target: &'a OsStr,
    },
    Unreadable {
        name: &'a OsStr,
        error: Errno,
    },
}

impl<'a> Record<'a> {
    /// Takes the first record off `bytes`, if it has all arrived.
    pub(super) fn take(bytes: &mut &'a [u8]) -> Result<Option<Self>, CopyOutError> {
        let (&[kind, number, length, ..], _) = bytes.as_chunks::<4>() else { return Ok(None) };
        let [kind, number, length] = [kind, number, length].map(u32::from_le_bytes);
        if length as usize > MAX_DATA {
            return Err(CopyOutError::Malformed);
        }
        let Some((body, rest)) = bytes[12..].split_at_checked(length as usize) else {
            return Ok(None);
        };
        *bytes = rest;
        Self::decode(kind, number, body).map(Some).ok_or(CopyOutError::Malformed)
    }

    fn decode(kind: u32, number: u32, body: &'a [u8]) -> Option<Self> {
        let name = OsStr::from_bytes(body);
        // Linux's error numbers end at 4095, and `Errno` holds no others.
        let error =
            (1..4096).contains(&number).then(|| Errno::from_raw_os_error(number.cast_signed()));
        Some(match kind {
            1 => Self::Folder { name, mode: number },
            2 => Self::File { name, mode: number },
            3 => Self::Data(body),
            4 if number == 0 => Self::End(None),
            4 => Self::End(Some(error?)),
            5 => {
                let (name, target) = body.split_at_checked(number as usize)?;
                Self::Link { name: OsStr::from_bytes(name), target: OsStr::from_bytes(target) }
            }
            6 => Self::Unreadable { name, error: error? },
            _ => return None,
        })
    }
}
