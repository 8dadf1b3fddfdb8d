//! `perf record`, started disabled and then switched through its standard input.

use std::io::{Read, Write};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};

pub const PERF: &str = "/usr/bin/perf";

/// The arguments that all peers share, from `record` on.
pub fn record(event: &str) -> String {
    format!("record {event} -D -1 --control fd:0,1 -N --no-bpf-event -o perf.data")
}

pub fn clock(rate: u32) -> String {
    record(&format!("-e cpu-clock -F {rate}"))
}

/// The count in the last line of perf: `[ perf record: Captured and wrote ... (N samples) ]`.
pub fn samples(errors: &str) -> Result<f64> {
    let count = errors.rsplit_once(" samples)").and_then(|(before, _)| before.rsplit_once('('));
    count.and_then(|(_, it)| it.parse().ok()).with_context(|| format!("no samples: {errors}"))
}

/// `perf kvm --guest record`, attached to a VMM.
pub struct PerfKvm(Child);

impl PerfKvm {
    pub fn attach(pid: u32, rate: u32) -> Result<Self> {
        let words = format!("kvm --guest {} -p {pid}", clock(rate));
        let mut command = Command::new(PERF);
        command.args(words.split_whitespace());
        Ok(Self(
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?,
        ))
    }

    /// Returns once perf has done it.
    pub fn send(&mut self, order: &str) -> Result<()> {
        let (orders, answers) =
            self.0.stdin.as_mut().zip(self.0.stdout.as_mut()).context("no pipes")?;
        orders.write_all(format!("{order}\n").as_bytes())?;
        answers.read_exact(&mut [0; b"ack\n\0".len()]).context("perf kvm has ended")
    }

    /// Gives the number of its samples.
    pub fn end(mut self) -> Result<f64> {
        self.send("stop")?;
        samples(&String::from_utf8_lossy(&self.0.wait_with_output()?.stderr))
    }
}
