//! What sampling by BPF costs a guest, and how soon `tprof-vmm attach` begins.
//!
//! The emulated host has two CPUs here: one for the vCPU, and one for the profiler.

use std::process::{Child, Command};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Result, ensure};
use rustix::process::{Pid, Signal, kill_process};

use super::guest::Guest;
use super::{PAIRS, against_perf, boot_with_perf, files, floor_gaps, typical_gap};
use crate::emulated::{self, BUSYBOX, VMM};
use crate::floor;
use crate::row::{Row, Target, alternate, median};
use crate::work_dir::WorkDir;

const PROFILE: &str = "attached.out";

pub fn run(dir: &WorkDir) -> Result<Vec<Row>> {
    emulated::run(dir, "attach", 2, files(dir)?, Vec::new())
}

pub fn inside(say: &mut dyn FnMut(String)) -> Result<Vec<Row>> {
    let own = boot_with_perf("--method bpf --pin 1")?;
    let mut rows = vec![against_perf(own, "with stacks, by `--method bpf`", 0.5)?];
    say("attaching".to_owned());
    let mut guest = Guest::boot("--pin 1 --memory 256M", "")?;
    for (options, what) in [("--call-graph none", "its task"), ("", "task and a 20-frame stack")] {
        let profiler = attach(&guest, options)?;
        let pairs =
            alternate(PAIRS, || usual_gap(&guest.ask("gaps")?), || usual_gap(&floor_gaps()?))?;
        detach(profiler)?;
        let what = format!("Guest time lost per BPF sample of `attach`, with {what}");
        let floor = "a signal, an exit and a re-entry";
        rows.push(Row::new(&what, floor, "TSC ticks", Target::AtMost(0.7), pairs).of_floor());
    }

    let large = Guest::boot("--pin 1 --memory 2560M", "")?;
    let seconds = |guest| {
        let started = Instant::now();
        let (profiler, taken) = (attach(guest, "")?, started.elapsed());
        detach(profiler).map(|()| taken.as_secs_f64())
    };
    let pairs = alternate(3, || seconds(&large), || seconds(&guest))?;
    let what = "`attach` to its first sample, on a guest of 2560 MiB";
    rows.push(Row::new(what, "a tenth of that", "s", Target::AtMost(10.0), pairs).of_growth());
    Ok(rows)
}

/// Returns once it samples.
fn attach(guest: &Guest, options: &str) -> Result<Child> {
    _ = fs::remove_file(PROFILE);
    let (pid, rate) = (guest.pid(), floor::RATE);
    let words =
        format!("taskset 4 {VMM} attach {pid} -q --method bpf -F {rate} -o {PROFILE} {options}");
    let mut profiler = Command::new(BUSYBOX).args(words.split_whitespace()).spawn()?;
    // The file is made just before the first sample.
    while !fs::exists(PROFILE)? {
        ensure!(profiler.try_wait()?.is_none(), "{words} has ended");
        thread::sleep(Duration::from_millis(10));
    }
    Ok(profiler)
}

fn detach(mut profiler: Child) -> Result<()> {
    kill_process(Pid::from_child(&profiler), Signal::INT)?;
    ensure!(profiler.wait()?.success(), "`attach` has failed");
    Ok(())
}

/// The median of the gaps that are exits. The guest's own ticks take as much time as these samples,
/// but are fewer.
fn usual_gap(figures: &str) -> Result<f64> {
    let least = typical_gap(figures)? / 8.0;
    Ok(median(figures.split_whitespace().flat_map(str::parse).filter(|&gap: &f64| gap >= least)))
}
