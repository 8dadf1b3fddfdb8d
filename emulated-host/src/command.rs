//! Runs a command as root on the emulated host, for tests and benchmarks.
//!
//! The launch's `files` hold the command and all that it needs. The init inside must call [`serve`].

use std::convert::Infallible;
use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStringExt;
use std::process::Command;
use std::{fs, thread};

use crate::{Host, Launch, inside};

/// The file that a command may leave for its caller.
pub const RESULTS: &str = "/results";

// The kinds of message. Each has its length, and then its bytes.
const OUTPUT: u8 = 0;
/// The exit status, and then [`RESULTS`].
const END: u8 = 1;

/// Passes all that the command `words` prints to `output`, and gives its status and its results.
pub fn run(
    host: &Host,
    mut launch: Launch,
    words: &[&str],
    output: &mut dyn Write,
) -> io::Result<(u8, Vec<u8>)> {
    launch.payload = words.iter().map(|word| word.as_bytes().to_vec()).collect();
    let (mut emulator, mut stream) = host.start(launch).map_err(io::Error::other)?;
    loop {
        let (mut head, mut bytes) = ([0; 9], Vec::new());
        stream.read_exact(&mut head).map_err(|_| io::Error::other(emulator.diagnose()))?;
        let [kind, length @ ..] = head;
        (&stream).take(u64::from_le_bytes(length)).read_to_end(&mut bytes)?;
        match (kind, &bytes[..]) {
            (END, [status, results @ ..]) => return Ok((*status, results.to_vec())),
            _ => output.write_all(&bytes)?,
        }
    }
}

/// The other end of [`run`]. It waits for whatever holds the command's output open.
pub fn serve() -> io::Result<Infallible> {
    let (mut port, payload) = inside::enter()?;
    let mut send = |kind, bytes: &[u8]| {
        port.write_all(&[&[kind][..], &(bytes.len() as u64).to_le_bytes(), bytes].concat())
    };
    fs::create_dir_all("/tmp")?;
    let (mut output, writer) = io::pipe()?;
    let mut words = payload.into_iter().map(OsString::from_vec);
    let mut child = Command::new(words.next().unwrap_or_default())
        .args(words)
        .stdout(writer.try_clone()?)
        .stderr(writer)
        .spawn()?;
    let mut buffer = vec![0; 64 << 10];
    while let length @ 1.. = output.read(&mut buffer)? {
        send(OUTPUT, &buffer[..length])?;
    }
    let status = child.wait()?.code().and_then(|code| code.try_into().ok()).unwrap_or(u8::MAX);
    send(END, &[vec![status], fs::read(RESULTS).unwrap_or_default()].concat())?;
    // The outside ends the machine once it has read all.
    loop {
        thread::park();
    }
}
