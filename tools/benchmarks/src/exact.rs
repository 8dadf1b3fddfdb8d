//! Exact counts against callgrind on the same object code, and against single-stepping.

use std::fs;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::row::{Pair, Row, Target, alternate};
use crate::work_dir::{WorkDir, kernel, output};

/// Set, it makes `tprof-vmm` single-step every instruction.
pub const STEP_VARIABLE: &str = "TPROF_VMM_STEP";
const PAIRS: usize = 3;
const UNIT: &str = "M instructions/s";
/// The interpreter was tuned on all but the last two.
const WORKLOADS: [&str; 7] =
    ["loop", "sieve", "quicksort", "hash_table", "fibonacci", "compressor", "search_tree"];

pub fn run(dir: &WorkDir) -> Result<Vec<Row>> {
    let empty = Workload::build(dir, "empty")?;
    let overheads = [empty.count()?, empty.callgrind()?];
    let (mut counting, mut profiling) = (Vec::new(), Vec::new());
    for name in WORKLOADS {
        let workload = Workload::build(dir, name)?;
        let (mut counted, mut profiled) = (Vec::new(), Vec::new());
        // Callgrind's one run gives both a count and a call profile, so it goes between our two.
        for _ in 0..PAIRS {
            let (count, count_time) = timed(|| Ok(workload.count()? - overheads[0]))?;
            let (theirs, their_time) = timed(|| Ok(workload.callgrind()? - overheads[1]))?;
            let (profile, profile_time) = timed(|| Ok(workload.profile()? - overheads[0]))?;
            ensure!([count, profile] == [theirs; 2], "{name}: {count} and {profile}, not {theirs}");
            let rate = |seconds| theirs as f64 / seconds / 1e6;
            counted.push([count_time, their_time].map(rate));
            profiled.push([profile_time, their_time].map(rate));
        }
        counting.push(counted);
        profiling.push(profiled);
    }
    let row = |what: String, least, pairs| {
        Row::new(&what, "callgrind", UNIT, Target::AtLeast(least), pairs)
    };
    let mean = row("`count --exact`: geometric mean".into(), 2.0, geometric_means(&counting));
    let each = |what: &'static str, least, all: Vec<Vec<Pair>>| {
        let named = WORKLOADS.into_iter().zip(all);
        named.map(move |(name, pairs)| {
            row(format!("{what}: {}", name.replace('_', " ")), least, pairs)
        })
    };
    let rows = each("`count --exact`", 1.0, counting).chain([mean]);
    Ok(rows.chain(each("A call profile", 0.5, profiling)).collect())
}

/// Warm kernel code on the emulated host.
pub fn linux(dir: &WorkDir) -> Result<Vec<Row>> {
    dir.compile("kernel_rate", "kernel_rate", &["-O2", "-static"])?;
    let rate = |steps: &str| {
        let mut command = dir.vmm("run --accel emulated --pmu amd,clock=exact --kernel");
        command.arg(kernel("6.12-cloud")?).args(["--", "./kernel_rate"]).env(STEP_VARIABLE, steps);
        Ok(output(&mut command)?.trim().parse()?)
    };
    let (what, pairs) =
        ("Counting Linux's system calls", alternate(PAIRS, || rate(""), || rate("1"))?);
    Ok(vec![Row::new(what, "single-stepping", UNIT, Target::AtLeast(200.0), pairs).of_floor()])
}

/// A count, and the seconds that it took from the command's start to its end.
fn timed(count: impl FnOnce() -> Result<u64>) -> Result<(u64, f64)> {
    let started = Instant::now();
    Ok((count()?, started.elapsed().as_secs_f64()))
}

/// For each turn, over all workloads.
fn geometric_means(workloads: &[Vec<Pair>]) -> Vec<Pair> {
    let mean = |turn: usize, side: usize| {
        let logarithms = workloads.iter().map(|pairs| pairs[turn][side].ln());
        (logarithms.sum::<f64>() / workloads.len() as f64).exp()
    };
    (0..PAIRS).map(|turn| [mean(turn, 0), mean(turn, 1)]).collect()
}

/// One object file, linked as a bare-metal guest and as a program.
struct Workload<'a>(&'a WorkDir);

impl<'a> Workload<'a> {
    fn build(dir: &'a WorkDir, name: &str) -> Result<Self> {
        // Callgrind would count each round of a repeated string instruction.
        let flags = ["@flags", "-c", "-mstringop-strategy=unrolled_loop"];
        let object = dir.compile(&format!("exact/{name}"), "workload.o", &flags)?;
        let object = object.to_string_lossy();
        dir.bare_metal("exact/main", "guest", &[&object])?;
        dir.compile("exact/main", "program", &["-O2", "-static", "-no-pie", &object])?;
        Ok(Self(dir))
    }

    fn count(&self) -> Result<u64> {
        self.instructions("count --exact -e instructions --accel kvm --kernel guest")
    }

    fn profile(&self) -> Result<u64> {
        output(&mut self.0.vmm("monitor -q --exact -e calls --accel kvm --kernel guest"))?;
        self.instructions("analyze")
    }

    fn instructions(&self, words: &str) -> Result<u64> {
        let mut command = self.0.vmm(&format!("{words} --format json"));
        let report: Value = serde_json::from_str(&output(&mut command)?)?;
        let mut events = report["events"].as_array().into_iter().flatten();
        let event = events.find(|event| event["name"] == "instructions");
        event.and_then(|event| event["count"].as_u64()).context("the report has no count")
    }

    fn callgrind(&self) -> Result<u64> {
        let file = self.0.path("callgrind.out");
        let mut command = Command::new("valgrind");
        command.args(["--tool=callgrind", "--toggle-collect=workload"]);
        command.arg(format!("--callgrind-out-file={}", file.display()));
        output(command.arg(self.0.path("program")))?;
        let text = fs::read_to_string(file)?;
        let total = text.lines().find_map(|line| line.strip_prefix("totals: "));
        Ok(total.context("callgrind has written no total")?.parse()?)
    }
}
