//! A Linux guest that runs `guests/turns.c` under `tprof-vmm`, which samples only when asked to.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};

use super::{KERNEL, TURNS};
use crate::emulated::VMM;
use crate::work_dir::output;

/// Nothing answers a signal, so each switch of a profiler is given this long to take effect.
pub const SETTLE_TIME: Duration = Duration::from_millis(20);
const ERRORS: &str = "guest.errors";

pub struct Guest {
    vmm: Child,
    questions: ChildStdin,
    answers: BufReader<ChildStdout>,
    sampled_for: Duration,
}

/// The results of a guest that has ended.
pub struct Ended {
    /// Our samples for each second of the turns that were sampled.
    pub rate: f64,
    /// The command's standard error.
    pub errors: String,
}

impl Guest {
    /// `options` are for `tprof-vmm monitor`, and `arguments` for the command.
    pub fn boot(options: &str, arguments: &str) -> Result<Self> {
        let words =
            format!("monitor -q --accel kvm --kernel {KERNEL} {options} -- {TURNS} {arguments}");
        let mut command = Command::new(VMM);
        command.args(words.split_whitespace()).stderr(File::create(ERRORS)?);
        let mut vmm = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let (questions, answers) = vmm.stdin.take().zip(vmm.stdout.take()).context("no pipes")?;
        let answers = BufReader::new(answers);
        let mut guest = Self { vmm, questions, answers, sampled_for: Duration::ZERO };
        // Sampling starts with the command. This first turn also warms its caches.
        guest.sampled_for = Duration::from_secs_f64(guest.time("work")? / 1e9);
        guest.toggle_sampling()?;
        Ok(guest)
    }

    pub fn pid(&self) -> u32 {
        self.vmm.id()
    }

    /// The nanoseconds that one of its fixed pieces of `work` takes.
    pub fn time(&mut self, work: &str) -> Result<f64> {
        Ok(self.ask(work)?.trim().parse()?)
    }

    pub fn ask(&mut self, question: &str) -> Result<String> {
        self.questions.write_all(format!("{question}\n").as_bytes())?;
        let mut answer = String::new();
        self.answers.read_line(&mut answer)?;
        let errors = || fs::read_to_string(ERRORS).unwrap_or_default();
        ensure!(!answer.is_empty(), "no answer to {question:?}: {}", errors());
        Ok(answer)
    }

    /// One turn, which we sample.
    pub fn sampled<T>(&mut self, turn: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.toggle_sampling()?;
        let started = Instant::now();
        let answer = turn(self)?;
        self.sampled_for += started.elapsed();
        self.toggle_sampling()?;
        Ok(answer)
    }

    fn toggle_sampling(&self) -> Result<()> {
        kill_process(Pid::from_child(&self.vmm), Signal::USR2)?;
        thread::sleep(SETTLE_TIME);
        Ok(())
    }

    pub fn end(mut self) -> Result<Ended> {
        drop(self.questions);
        let (status, errors) = (self.vmm.wait()?, fs::read_to_string(ERRORS)?);
        ensure!(status.success(), "tprof-vmm: {status}: {errors}");
        let report = output(Command::new(VMM).args(["analyze", "--format", "json"]))?;
        let report: serde_json::Value = serde_json::from_str(&report)?;
        let samples = report["samples"].as_f64().context("the report has no samples")?;
        Ok(Ended { rate: samples / self.sampled_for.as_secs_f64(), errors })
    }
}
