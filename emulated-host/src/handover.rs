//! Gives a host that has booted, or has been restored, all that belongs to this launch.
//!
//! The two sides talk over a port of their own. A snapshot is taken while the inside waits for
//! `RESUME`, so it holds nothing of any launch, and a restored host goes on from there:
//!
//! ```text
//! inside   READY  -->               READY  -->
//! outside              <--  RESUME              <--  Handover
//! ```
//!
//! The second `READY` lets the outside read its clock when the inside is sure to be running.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::rand::{GetRandomFlags, getrandom};
use rustix::time::{ClockId, clock_settime};
use serde::{Deserialize, Serialize};

use crate::snapshot::{Snapshot, UnsavedSnapshot};
use crate::{payload, sys};

const READY: u8 = 1;
const RESUME: u8 = 2;

#[derive(Serialize, Deserialize)]
struct Handover {
    /// Of the payload's parts.
    lengths: Vec<usize>,
    /// Every copy of a snapshot would otherwise have the same time and the same random numbers.
    since_epoch: Duration,
    seed: [u8; 32],
}

/// How the host comes up.
pub(crate) enum Start {
    /// It boots, and is then saved if it can be.
    Boot(Option<UnsavedSnapshot>),
    Restore(Snapshot),
}

/// The outer side. It fails if QEMU ends first.
pub(crate) fn give(
    mut port: UnixStream,
    start: Start,
    disk: &File,
    parts: Vec<Vec<u8>>,
) -> io::Result<()> {
    let (lengths, mut restored) = (parts.iter().map(Vec::len).collect(), None);
    match start {
        Start::Boot(unsaved) => {
            port.read_exact(&mut [0])?;
            unsaved.map_or(Ok(()), UnsavedSnapshot::save)?;
        }
        Start::Restore(snapshot) => restored = Some(snapshot),
    }
    payload::write(disk, parts)?;
    let resumed = port.write_all(&[RESUME]).and_then(|()| port.read_exact(&mut [0]));
    if let (Err(_), Some(snapshot)) = (&resumed, restored) {
        snapshot.discard();
    }
    resumed?;
    let mut seed = [0; 32];
    getrandom(&mut seed, GetRandomFlags::empty())?;
    let since_epoch = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    let line = serde_json::to_string(&Handover { lengths, since_epoch, seed })? + "\n";
    port.write_all(line.as_bytes())?;
    // QEMU may drop what it has not read when the port is closed.
    port.read(&mut [0]).map(drop)
}

/// The inner side. Gives the payload.
pub(crate) fn take(mut port: File, disk: &File) -> io::Result<Vec<Vec<u8>>> {
    port.write_all(&[READY])?;
    port.read_exact(&mut [0])?;
    port.write_all(&[READY])?;
    let mut line = String::new();
    BufReader::new(&port).read_line(&mut line)?;
    port.write_all(&[READY])?;
    let Handover { lengths, since_epoch, seed } = serde_json::from_str(&line)?;
    clock_settime(ClockId::Realtime, since_epoch.try_into().map_err(io::Error::other)?)?;
    fs::write("/dev/urandom", seed)?;
    sys::reseed(&File::open("/dev/urandom")?);
    payload::read(disk, &lengths)
}
