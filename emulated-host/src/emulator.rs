//! The QEMU process, which must never outlive ours.
//!
//! Dropping an [`Emulator`] covers an orderly end, and a parent-death signal covers the rest. That
//! signal follows the spawning thread, not the process, and the caller's thread may end at any
//! time. So QEMU is spawned by the thread that reads its output, which lasts as long as QEMU does.

use std::io::{self, PipeReader};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::{CpuClock, output_summary, sys};

/// How long after the stream's end QEMU may take to exit.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

/// A running emulated host. Dropping it ends it.
#[derive(Debug)]
pub struct Emulator {
    qemu: Child,
    /// Sent when QEMU's output ends.
    summary: Receiver<String>,
    /// The thread that gives it its payload, and ends with QEMU at the latest.
    pub(crate) handover: Option<JoinHandle<io::Result<()>>>,
}

impl Emulator {
    pub(crate) fn spawn(command: Command) -> io::Result<Self> {
        let (send_child, child) = mpsc::channel();
        let (send_summary, summary) = mpsc::channel();
        // A send fails only if the `Emulator` has been dropped.
        let supervise = move || match spawn_from_this_thread(command) {
            Ok((qemu, output)) => {
                let _ = send_child.send(Ok(qemu));
                let _ = send_summary.send(output_summary::read(output));
            }
            Err(error) => drop(send_child.send(Err(error))),
        };
        thread::Builder::new().name("emulated-host".into()).spawn(supervise)?;
        let qemu = child.recv().map_err(io::Error::other)??;
        Ok(Self { qemu, summary, handover: None })
    }

    /// QEMU's process id.
    pub fn id(&self) -> u32 {
        self.qemu.id()
    }

    /// The real time behind the host's CPUs, once it has booted. The arm64 host has no need of it:
    /// its clock counts instructions.
    pub fn cpu_clock(&self) -> Option<CpuClock> {
        CpuClock::open(self.id())
    }

    /// Says in one line why the stream ended. Kills QEMU if it does not exit by itself.
    pub fn diagnose(&mut self) -> String {
        let summary = self.summary.recv_timeout(EXIT_TIMEOUT).unwrap_or_else(|_| {
            let _ = self.qemu.kill();
            self.summary.recv_timeout(EXIT_TIMEOUT).unwrap_or_default()
        });
        let status = self.qemu.wait().map_or_else(|error| error.to_string(), |end| end.to_string());
        match (summary.as_str(), self.join_handover()) {
            ("", Some(error)) => {
                format!("QEMU ended ({status}) before it had its payload: {error}")
            }
            ("", None) => format!("QEMU ended ({status}) without a message"),
            (text, _) => format!("QEMU ended ({status}) after: {text}"),
        }
    }

    fn join_handover(&mut self) -> Option<io::Error> {
        self.handover.take()?.join().ok()?.err()
    }
}

impl Drop for Emulator {
    fn drop(&mut self) {
        // The machine has no state worth an orderly shutdown. An error means it is gone already.
        let _ = self.qemu.kill();
        let _ = self.qemu.wait();
        // That thread may have a snapshot to discard.
        self.join_handover();
    }
}

/// Consumes `command`, as it holds the child's ends of the pipe and the port: while they are open
/// here, neither would ever report its end.
fn spawn_from_this_thread(mut command: Command) -> io::Result<(Child, PipeReader)> {
    let (output, sink) = io::pipe()?;
    sys::die_with_spawning_thread(&mut command);
    // In a group of its own, QEMU does not get the terminal's Ctrl-C, and can still send results.
    command.process_group(0).stdin(Stdio::null()).stdout(sink.try_clone()?).stderr(sink);
    Ok((command.spawn()?, output))
}
