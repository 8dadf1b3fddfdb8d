//! Whether the recorder's memory stays flat while it samples for ten minutes.

use std::process::Stdio;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};

use crate::row::{Row, Target};
use crate::work_dir::WorkDir;

const MINUTES: usize = 10;

pub fn long_run(dir: &WorkDir) -> Result<Vec<Row>> {
    let guest = dir.bare_metal("bursts", "bursts", &[])?;
    let mut command = dir.vmm("monitor --accel kvm -F 10000 -o long.out --kernel");
    let mut monitor = command.arg(guest).stdin(Stdio::null()).stdout(Stdio::null()).spawn()?;
    let after_a_minute = |minute| {
        thread::sleep(Duration::from_secs(60));
        let resident = resident_mib(monitor.id())?;
        let written = fs::metadata(dir.path("long.out"))?.len();
        eprintln!("bench: minute {minute}: {resident:.2} MiB resident, {written} bytes written");
        Ok(resident)
    };
    let resident: Result<Vec<f64>> = (1..=MINUTES).map(after_a_minute).collect();
    ensure!(monitor.try_wait()?.is_none(), "{command:?} ended early");
    kill_process(Pid::from_child(&monitor), Signal::INT)?;
    monitor.wait()?;

    let pairs = resident.map(|it| vec![[it[MINUTES - 1], it[0]]])?;
    let what = "The recorder's resident memory after ten minutes";
    Ok(vec![Row::new(what, "that after one minute", "MiB", Target::AtMost(1.05), pairs)])
}

fn resident_mib(pid: u32) -> Result<f64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let kib = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB"));
    Ok(kib.context("the monitor has ended")?.trim().parse::<f64>()? / 1024.0)
}
