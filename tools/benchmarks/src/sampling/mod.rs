//! What sampling costs a Linux guest, against the floor and against perf, on the emulated host.
//!
//! A boot there is slow, so each serves many short turns, and both profilers are switched on and
//! off around them. A profiler that lowers its rate is cheap for the wrong reason, so each side's
//! slowdown is scaled to the rate that was asked for.

pub mod attach;
mod guest;
pub mod off_cpu;
mod perf;

use std::process::Command;
use std::time::Instant;
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};
use tprof_guest_images::initramfs::Archive;

use self::guest::{Guest, SETTLE_TIME};
use self::perf::{PERF, PerfKvm};
use crate::row::{Pair, Row, Target, alternate};
use crate::work_dir::{self, WorkDir, output};
use crate::{emulated, floor};

const KERNEL: &str = "/bench/vmlinuz";
const TURNS: &str = "/bench/turns";
const FLOOR_GUEST: &str = "/bench/gaps";
const PAIRS: usize = 21;
/// A slowdown of a few percent is near the noise of one turn.
const SLOWDOWN_TURNS: usize = 61;
const RATE: u32 = 1000;
/// In TSC ticks, and at least a whole period at 1 kHz. In a longer gap the emulator had no core.
const LONGEST_GAP: f64 = 4e6;

pub fn run(dir: &WorkDir) -> Result<Vec<Row>> {
    emulated::run(dir, "sampling", 1, files(dir)?, Vec::new())
}

fn files(dir: &WorkDir) -> Result<Archive> {
    // A signal costs a quarter of a millisecond there, or more: faster ones would stall the floor.
    ensure!(floor::RATE <= 1000, "floor::RATE is too high for the emulated host; make it 1000");
    // perf finds user code's callers only by frame pointers.
    let flags = ["-O1", "-fno-inline", "-fno-omit-frame-pointer"];
    let mut files = Archive::new();
    files.program(PERF)?;
    files.file(KERNEL, 0o644, fs::read(work_dir::kernel("6.12-cloud")?)?);
    files.file(TURNS, 0o755, fs::read(dir.compile("turns", "turns", &flags)?)?);
    let gaps = dir.bare_metal("gaps", "every-gap", &[])?;
    files.file(FLOOR_GUEST, 0o644, fs::read(gaps)?);
    Ok(files)
}

pub fn inside(say: &mut dyn FnMut(String)) -> Result<Vec<Row>> {
    let started = Instant::now();
    let mut say = |text: &str| say(format!("{} s: {text}", started.elapsed().as_secs()));
    let mut rows = Vec::from(with_stacks(&mut say)?);
    for rate in [1000, 4000] {
        say(&format!("flat, at {rate} Hz"));
        rows.push(flat(rate)?);
    }
    Ok(rows)
}

/// A guest in which `perf record -a -g` is ready.
fn boot_with_perf(options: &str) -> Result<Guest> {
    let peer = format!("{PERF} {} -a -g", perf::clock(RATE));
    let mut guest = Guest::boot(&format!("-F {RATE} --copy-in {PERF} {options}"), &peer)?;
    // perf answers once it has started up.
    guest.ask("disable").map(|_| guest)
}

/// The time that `guest` loses to us, against what it loses to its own perf.
fn against_perf(mut guest: Guest, how: &str, most: f64) -> Result<Row> {
    let slowdowns = Slowdowns::measure(&mut guest, ("work", SLOWDOWN_TURNS), |guest, order| {
        guest.ask(order).map(drop)
    })?;
    let ended = guest.end()?;
    Ok(slowdowns.row(
        &format!("Time that the guest loses at 1 kHz, {how}"),
        "`perf record -a -g` in the guest",
        most,
        [RATE.into(), ended.rate],
        perf::samples(&ended.errors)?,
    ))
}

fn with_stacks(say: &mut dyn FnMut(&str)) -> Result<[Row; 2]> {
    let mut guest = boot_with_perf("")?;
    say("time lost per sample");
    let gaps = alternate(
        PAIRS,
        || typical_gap(&guest.sampled(|it| it.ask("gaps"))?),
        || typical_gap(&floor_gaps()?),
    )?;
    say("slowdown with stacks");
    Ok([
        Row::new(
            "Guest time lost per sample, with task and a 20-frame stack, on Linux",
            "a signal, an exit and a re-entry",
            "TSC ticks",
            Target::AtMost(1.25),
            gaps,
        )
        .of_floor(),
        against_perf(guest, "with stacks", 0.8)?,
    ])
}

/// The gaps that the floor's guest sees.
fn floor_gaps() -> Result<String> {
    output(Command::new(env::current_exe()?).args([floor::COMMAND, FLOOR_GUEST]))
}

/// The median by time lost. The emulator's own interruptions are as many as the samples, but short.
fn typical_gap(figures: &str) -> Result<f64> {
    let mut gaps = figures.split_whitespace().map(str::parse).collect::<Result<Vec<f64>, _>>()?;
    gaps.retain(|&gap| gap < LONGEST_GAP);
    gaps.sort_by(f64::total_cmp);
    let mut left = gaps.iter().sum::<f64>() / 2.0;
    let is_middle = |gap: &f64| {
        left -= gap;
        left <= 0.0
    };
    gaps.into_iter().find(is_middle).context("the guest saw no gap")
}

fn flat(rate: u32) -> Result<Row> {
    let mut guest = Guest::boot(&format!("-F {rate} --call-graph flat"), "")?;
    let mut peer = PerfKvm::attach(guest.pid(), rate)?;
    peer.send("disable")?;
    let slowdowns =
        Slowdowns::measure(&mut guest, ("work", SLOWDOWN_TURNS), |_, order| peer.send(order))?;
    let their_samples = peer.end()?;
    let what = format!("Time that the guest loses at {} kHz, flat", rate / 1000);
    let rates = [rate.into(), guest.end()?.rate];
    Ok(slowdowns.row(&what, "`perf kvm --guest record`", 1.0, rates, their_samples))
}

/// The time that the guest's work takes under each profiler, over the time under neither.
#[derive(Default)]
struct Slowdowns {
    pairs: Vec<Pair>,
    /// How long the work took under the peer, in all.
    their_seconds: f64,
}

impl Slowdowns {
    /// The turn without a profiler lies between the other two, which swap places.
    fn measure(
        guest: &mut Guest,
        (work, turns): (&str, usize),
        mut send_to_peer: impl FnMut(&mut Guest, &str) -> Result<()>,
    ) -> Result<Self> {
        let mut all = Self::default();
        let mut under_peer = |guest: &mut Guest| -> Result<f64> {
            send_to_peer(guest, "enable")?;
            let time = guest.time(work)?;
            send_to_peer(guest, "disable")?;
            thread::sleep(SETTLE_TIME);
            Ok(time)
        };
        for turn in 0..turns {
            let (ours, plain, theirs);
            if turn % 2 == 0 {
                ours = guest.sampled(|it| it.time(work))?;
                plain = guest.time(work)?;
                theirs = under_peer(guest)?;
            } else {
                theirs = under_peer(guest)?;
                plain = guest.time(work)?;
                ours = guest.sampled(|it| it.time(work))?;
            }
            all.pairs.push([ours / plain, theirs / plain]);
            all.their_seconds += theirs / 1e9;
        }
        Ok(all)
    }

    fn row(
        self,
        what: &str,
        against: &str,
        most: f64,
        [asked, our_rate]: [f64; 2],
        their_samples: f64,
    ) -> Row {
        let their_rate = their_samples / self.their_seconds;
        // At `asked` samples for each second of the guest's own time.
        let scaled = |slowdown: f64, rate: f64| 100.0 * (slowdown - 1.0) / slowdown * asked / rate;
        let pairs =
            self.pairs.iter().map(|it| [scaled(it[0], our_rate), scaled(it[1], their_rate)]);
        let what = format!("{what} (took {our_rate:.0} samples/s)");
        let against = format!("{against} (took {their_rate:.0})");
        Row::new(&what, &against, "%", Target::AtMost(most), pairs.collect())
    }
}
