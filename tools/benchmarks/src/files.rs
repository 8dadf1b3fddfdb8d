//! The path of samples after capture: how fast they reach the file, how large that is,
//! and what it costs to read. The samples are synthetic, so that there can be millions.

mod long_run;
mod pipeline;
mod reports;
mod workload;

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, hint, iter, thread};

use anyhow::{Result, ensure};
use tprof_sampler::{DEFAULT_RATE, Feed};

pub use self::long_run::long_run;
use self::workload::Workload;
use crate::row::{Pair, Row, Target};
use crate::work_dir::{WorkDir, output};

const PAIRS: usize = 5;
const COMM: [u8; 16] = *b"worker\0\0\0\0\0\0\0\0\0\0";
/// The most samples a second that NetBSD's tprof can deliver for each CPU.
const NETBSD_RATE: f64 = 80_000.0;
/// The first rate to be tried, and what part of each the next one is.
const RATES: (f64, f64) = (4_000_000.0, 0.8);
/// For how long a rate must be kept up.
const TRIAL: Duration = Duration::from_secs(1);
/// Of the profiles that are analyzed.
const CPUS: u8 = 4;
/// `analyze` prints a flat table by symbol, so perf gets no call graph and no other keys.
const PERF_REPORT: &str = "report --stdio --no-children -g none --sort symbol -i";

pub fn run(dir: &WorkDir) -> Result<Vec<Row>> {
    let workload = Workload::new();
    let mut rows = vec![throughput(&workload, &dir.path("fast.out"))?];
    rows.extend(analysis(&workload, dir)?);
    record(&workload, &dir.path("100k.out"), 100_000)?;
    rows.extend(reports::run(dir)?);
    Ok(rows)
}

fn throughput(workload: &Workload, path: &Path) -> Result<Row> {
    let highest_rate = |_| {
        let rates = iter::successors(Some(RATES.0), |rate| Some(rate * RATES.1));
        let mut trials =
            rates.take_while(|&it| it >= NETBSD_RATE).map(|it| try_rate(workload, path, it));
        let rate = trials.find_map(Result::transpose).unwrap_or(Ok(0.0))?;
        Ok([rate, NETBSD_RATE].map(|it| it / 1e3))
    };
    let pairs = (0..PAIRS).map(highest_rate).collect::<Result<_>>()?;
    let what = "Ring, drain and file, 20 frames, none lost";
    Ok(Row::new(what, "NetBSD tprof's limit for a CPU", "k/s", Target::AtLeast(10.0), pairs))
}

/// Sends one ring `rate` samples a second, and like a vCPU never waits for room. Unless one is
/// lost, gives the rate at which they reached the file.
fn try_rate(workload: &Workload, path: &Path, rate: f64) -> Result<Option<f64>> {
    let period = Duration::from_secs_f64(1.0 / rate);
    let started = Instant::now();
    let (sent, written) = pipeline::record(path, 1, |feeds| {
        let (start, mut due, mut sent) = (Instant::now(), Duration::ZERO, 0_u32);
        for stack in workload.samples() {
            let mut now = start.elapsed();
            // A vCPU takes no samples while it is descheduled.
            due = due.max(now.saturating_sub(Duration::from_micros(100))) + period;
            while now < due {
                hint::spin_loop();
                now = start.elapsed();
            }
            if now >= TRIAL {
                break;
            }
            feeds[0]
                .send(now.as_nanos().try_into().ok()?, stack.pid, COMM, &stack.addresses)
                .then_some(())?;
            sent += 1;
        }
        Some(sent)
    })?;
    let seconds = started.elapsed().as_secs_f64();
    Ok(sent.filter(|&sent| sent as usize == written).map(|sent| f64::from(sent) / seconds))
}

/// Records `count` samples, with the times that they would have at the default rate.
fn record(workload: &Workload, path: &Path, count: usize) -> Result<()> {
    let step_ns = 1_000_000_000 / usize::from(CPUS) as u64 / u64::from(DEFAULT_RATE);
    let produce = |feeds: &mut [Feed]| {
        let turns = (0..).map(|n| n * step_ns).zip((0..feeds.len()).cycle());
        for ((time_ns, cpu), stack) in turns.zip(workload.samples()).take(count) {
            while !feeds[cpu].send(time_ns, stack.pid, COMM, &stack.addresses) {
                thread::sleep(Duration::from_millis(1));
            }
        }
    };
    let ((), written) = pipeline::record(path, CPUS, produce)?;
    ensure!(written == count, "{written} of {count} samples reached the file");
    Ok(())
}

#[derive(Clone, Copy)]
struct Cost {
    milliseconds: f64,
    peak_mib: f64,
}

/// Runs a report. GNU time gives its peak memory: a child of ours would inherit our own.
fn cost(dir: &WorkDir, program: &Path, words: &str, file: &Path) -> Result<Cost> {
    let peak = dir.path("peak");
    let mut command = Command::new("time");
    command.args(["-f", "%M", "-o"]).arg(&peak).arg(program).args(words.split(' ')).arg(file);
    let started = Instant::now();
    let report = output(&mut command)?;
    let milliseconds = started.elapsed().as_secs_f64() * 1e3;
    ensure!(report.contains("function_"), "{command:?} named no function");
    Ok(Cost { milliseconds, peak_mib: fs::read_to_string(peak)?.trim().parse::<f64>()? / 1024.0 })
}

fn analysis(workload: &Workload, dir: &WorkDir) -> Result<[Row; 5]> {
    let [small, large, export] = ["1m.out", "10m.out", "perf.data"].map(|it| dir.path(it));
    record(workload, &small, 1_000_000)?;
    record(workload, &large, 10_000_000)?;
    output(&mut dir.vmm("analyze 1m.out -o perf.data"))?;

    // The run that both others are compared with lies between them, and they swap places.
    let analyze = |file| cost(dir, &dir.vmm, "analyze", file);
    let perf = || cost(dir, Path::new("perf"), PERF_REPORT, &export);
    let round = |turn: usize| match turn % 2 {
        0 => Ok([perf()?, analyze(&small)?, analyze(&large)?]),
        _ => Ok([analyze(&large)?, analyze(&small)?, perf()?]).map(|[a, b, c]| [c, b, a]),
    };
    let rounds: Vec<[Cost; 3]> = (0..PAIRS).map(round).collect::<Result<_>>()?;
    let versus_perf = rounds.iter().map(|&[perf, small, _]| [small, perf]).collect::<Vec<_>>();
    let tenfold = rounds.iter().map(|&[_, small, large]| [large, small]).collect::<Vec<_>>();
    let time = |it: &[[Cost; 2]]| it.iter().map(|it| it.map(|it| it.milliseconds)).collect();
    let memory = |it: &[[Cost; 2]]| it.iter().map(|it| it.map(|it| it.peak_mib)).collect();
    let mib = |path| fs::metadata(path).map(|it| it.len() as f64 / f64::from(1 << 20));
    let sizes: Pair = [mib(&small)?, mib(&export)?];

    let row = |what, against, unit, most, pairs| {
        Row::new(what, against, unit, Target::AtMost(most), pairs)
    };
    Ok([
        row("`analyze` on 1 M samples, time", "`perf report`", "ms", 0.08, time(&versus_perf)),
        row("The same, peak memory", "`perf report`", "MiB", 0.25, memory(&versus_perf)),
        row("File size", "that perf.data", "MiB", 0.1, vec![sizes]),
        row(
            "`analyze` on 10 M samples, time",
            "1 M of the same stacks",
            "ms",
            12.0,
            time(&tenfold),
        )
        .of_growth(),
        row("The same, peak memory", "1 M of the same stacks", "MiB", 1.25, memory(&tenfold))
            .of_growth(),
    ])
}
