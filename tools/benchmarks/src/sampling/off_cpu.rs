//! What `off-cpu` costs a guest, and how its rounds grow with the guest's threads.
//!
//! The emulated host has two CPUs here: one for the vCPU, and one to spare.

use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result};

use super::guest::Guest;
use super::perf::{self, PERF};
use super::{Slowdowns, files};
use crate::emulated;
use crate::row::{Pair, Row, Target};
use crate::work_dir::WorkDir;

const TURNS: usize = 41;
const THREADS: [u32; 2] = [500, 5000];
/// For the first round, which walks every stack, and then for those that are timed.
const TIMES: [Duration; 2] = [Duration::from_secs(5), Duration::from_secs(3)];

pub fn run(dir: &WorkDir) -> Result<Vec<Row>> {
    emulated::run(dir, "off-cpu", 2, files(dir)?, Vec::new())
}

pub fn inside(say: &mut dyn FnMut(String)) -> Result<Vec<Row>> {
    let peer = format!("{PERF} {} -a -g", perf::record("-e sched:sched_switch"));
    let mut guest =
        Guest::boot(&format!("-e off-cpu --pin 1 --memory 1G --copy-in {PERF}"), &peer)?;
    guest.ask("disable")?;
    guest.time("pipes")?;
    let tell_perf = |guest: &mut Guest, order: &str| guest.ask(order).map(drop);
    let slowdowns = Slowdowns::measure(&mut guest, ("pipes", TURNS), tell_perf)?.pairs;
    let alone = slowdowns.iter().map(|&[ours, _]| [ours, 1.0]).collect();

    say("rounds".to_owned());
    let [few, many] = THREADS;
    let [small, large] = [round_cost(&mut guest, few)?, round_cost(&mut guest, many - few)?];
    let what = "Slowdown of a pipe ping-pong with `off-cpu`";
    let theirs = "`perf record -e sched:sched_switch -g` in the guest";
    let growth = |what, unit, index: usize| {
        let (what, against) =
            (format!("{what}, with {many} sleeping threads"), format!("{few} threads"));
        let most = Target::AtMost((many / few).into());
        Row::new(&what, &against, unit, most, vec![[large[index], small[index]]]).of_growth()
    };
    Ok(vec![
        Row::new(what, theirs, "×", Target::AtMost(1.0), slowdowns),
        Row::new(what, "no profiler", "×", Target::AtMost(1.02), alone).of_floor(),
        growth("A round of `off-cpu`", "ms", 0),
        growth("Memory that `off-cpu` adds", "MiB", 1),
    ])
}

/// The milliseconds of a round once there are `more` threads, and the MiB that sampling has added.
fn round_cost(guest: &mut Guest, more: u32) -> Result<Pair> {
    guest.ask(&format!("crowd {more}"))?;
    let process = format!("/proc/{}", guest.pid());
    let tasks = fs::read_dir(format!("{process}/task"))?.flatten().map(|it| it.path());
    let mut tasks = tasks.filter(|it| fs::read(it.join("comm")).is_ok_and(|it| it == b"off-cpu\n"));
    let task = tasks.next().context("there is no off-cpu thread")?.display().to_string();
    let number = |path: String, label: &str| -> Result<f64> {
        let text = fs::read_to_string(&path)?;
        let value = text.split_once(label).and_then(|it| it.1.split_whitespace().next());
        Ok(value.with_context(|| format!("{path} has no {label}"))?.parse()?)
    };
    // The thread sleeps once after each round.
    let rounds = || number(format!("{task}/status"), "\nvoluntary_ctxt_switches:");
    let time_ns = || number(format!("{task}/schedstat"), "");
    let resident_kib = || number(format!("{process}/status"), "RssAnon:");
    let idle_kib = resident_kib()?;
    guest.sampled(|_| {
        thread::sleep(TIMES[0]);
        let before = [time_ns()?, rounds()?];
        thread::sleep(TIMES[1]);
        let round_ns = (time_ns()? - before[0]) / (rounds()? - before[1]);
        Ok([round_ns / 1e6, (resident_kib()? - idle_kib) / 1024.0])
    })
}
