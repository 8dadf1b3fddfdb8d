//! What we add to an exit: a sample, a register access and a step, each against its floor. The
//! guest is bare metal on the machine's own KVM, and does the timing itself.

use std::env;
use std::process::Command;

use anyhow::Result;

use crate::exact::STEP_VARIABLE;
use crate::floor;
use crate::row::{Row, Target, alternate, median};
use crate::work_dir::{WorkDir, output};

const PAIRS: usize = 41;

pub fn run(dir: &WorkDir) -> Result<Vec<Row>> {
    let sample = format!("monitor -q --call-graph none -F {}", floor::RATE);
    let comparisons = [
        (
            "Guest time lost per sample, no stacks",
            "a signal, an exit and a re-entry",
            "gaps",
            &*sample,
            1.15,
        ),
        (
            "An emulated PMU register access",
            "an MSR exit that does nothing",
            "accesses",
            "run --pmu amd,clock=time",
            1.2,
        ),
        (
            "`clock=exact`, per instruction that is stepped",
            "a single step that does nothing",
            "steps",
            "run --pmu amd,clock=exact",
            1.2,
        ),
    ];
    let compare = |(what, against, function, words, most): (_, _, &str, &str, _)| {
        let guest = dir.bare_metal("exits", function, &[&format!("-DMEASURE={function}")])?;
        let mut ours = dir.vmm(words);
        ours.args(["--accel", "kvm", "--kernel"]).arg(&guest).env(STEP_VARIABLE, "1");
        let mut theirs = Command::new(env::current_exe()?);
        theirs.arg(floor::COMMAND).arg(&guest);
        let pairs = alternate(PAIRS, || ticks(&mut ours), || ticks(&mut theirs))?;
        Ok(Row::new(what, against, "TSC ticks", Target::AtMost(most), pairs).of_floor())
    };
    comparisons.into_iter().map(compare).collect()
}

fn ticks(command: &mut Command) -> Result<f64> {
    let figures: Result<Vec<f64>, _> = output(command)?.lines().map(str::parse).collect();
    Ok(median(figures?))
}
