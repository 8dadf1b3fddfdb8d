//! What `tprof-vmm attach` costs a guest, and how soon it begins.
//!
//! The emulated host has two CPUs here: one for the vCPU, and one for the profiler.

use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Result, ensure};
use rustix::process::{Pid, Signal, kill_process};

use super::guest::Guest;
use super::{PAIRS, files, floor_gaps, typical_gap};
use crate::emulated::{self, BUSYBOX, VMM};
use crate::floor;
use crate::row::{Row, Target, alternate, median};
use crate::work_dir::WorkDir;

const PROFILE: &str = "attached.out";

pub fn run(dir: &WorkDir) -> Result<Vec<Row>> {
    emulated::run(dir, "attach", 2, files(dir)?, Vec::new())
}

pub fn inside(say: &mut dyn FnMut(String)) -> Result<Vec<Row>> {
    let mut guest = Guest::boot("--pin 0", "")?;
    let row = |(options, what)| {
        _ = fs::remove_file(PROFILE);
        let (pid, rate, started) = (guest.pid(), floor::RATE, Instant::now());
        let words = format!(
            "taskset 2 {VMM} attach {pid} -q --method bpf -F {rate} -o {PROFILE} {options}"
        );
        let mut profiler = Command::new(BUSYBOX).args(words.split_whitespace()).spawn()?;
        // The file is made just before the first sample.
        while !fs::exists(PROFILE)? {
            ensure!(profiler.try_wait()?.is_none(), "{words} has ended");
            thread::sleep(Duration::from_millis(10));
        }
        say(format!("attached in {:.2} s", started.elapsed().as_secs_f64()));
        let pairs =
            alternate(PAIRS, || usual_gap(&guest.ask("gaps")?), || usual_gap(&floor_gaps()?))?;
        kill_process(Pid::from_child(&profiler), Signal::INT)?;
        ensure!(profiler.wait()?.success(), "{words} has failed");
        let what = format!("Guest time lost per BPF sample of `attach`, with {what}");
        Ok(Row::new(
            &what,
            "a signal, an exit and a re-entry",
            "TSC ticks",
            Target::AtMost(0.7),
            pairs,
        )
        .of_floor())
    };
    [("--call-graph none", "its task"), ("", "task and a 20-frame stack")]
        .into_iter()
        .map(row)
        .collect()
}

/// The median of the gaps that are exits. The guest's own ticks take as much time as these samples,
/// but are fewer.
fn usual_gap(figures: &str) -> Result<f64> {
    let least = typical_gap(figures)? / 8.0;
    Ok(median(figures.split_whitespace().flat_map(str::parse).filter(|&gap: &f64| gap >= least)))
}
