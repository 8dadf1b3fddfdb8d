//! What a distribution's debug `vmlinux` costs. The peers are the programs that perf starts for the
//! same work, which take less time than perf with them.

use std::collections::BTreeSet;
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::row::{Row, Target, alternate};
use crate::work_dir::{self, WorkDir, cache, output, time};

const PAIRS: usize = 3;
const SCRIPT: &str =
    "ls -lR /usr/include >/dev/null; dd if=/dev/zero of=/tmp/zeros bs=4k count=20000";
/// Every profile of that script has samples in it.
const FUNCTION: &str = "do_syscall_64";

pub fn run(dir: &WorkDir) -> Result<Vec<Row>> {
    let (kernel, debug) = (work_dir::kernel("6.12-cloud")?, cache()?.join("hosts/debug/vmlinux"));
    let record = |symbols: &[_]| {
        // The peers know only link-time addresses.
        let mut command = dir.vmm("monitor --accel emulated --append nokaslr --kernel");
        command.arg(&kernel).args(symbols).args(["--", "sh", "-c", SCRIPT]);
        time(&mut command)
    };
    let with_symbols = ["--symbols".as_ref(), debug.as_os_str()];
    let recording = alternate(PAIRS, || record(&with_symbols), || record(&[]))?;

    record(&[])?;
    let report = "analyze -k --children --by address,object --format json";
    let report: Value = serde_json::from_str(&output(&mut dir.vmm(report))?)?;
    let rows = report["rows"].as_array().context("the report has no rows")?;
    let in_image = rows.iter().filter(|row| row["object"] == "vmlinux");
    let addresses: BTreeSet<_> = in_image.filter_map(|row| row["address"].as_str()).collect();
    let ours = |words| time(dir.vmm(words).args(with_symbols));
    let lines = alternate(
        PAIRS,
        || ours("analyze --children --by line"),
        || time(Command::new("addr2line").arg("-fie").arg(&debug).args(&addresses)),
    )?;
    let (annotate, only) = (format!("annotate {FUNCTION}"), format!("--disassemble={FUNCTION}"));
    let listing = alternate(
        PAIRS,
        || ours(&annotate),
        || time(Command::new("objdump").args(["-l", &only]).arg(&debug)),
    )?;

    let what = format!("Source lines of {} addresses, from a debug vmlinux", addresses.len());
    Ok(vec![
        Row::new(&what, "`addr2line`", "s", Target::AtMost(0.5), lines),
        Row::new(
            "`annotate`, with a debug vmlinux",
            "`objdump -l`",
            "s",
            Target::AtMost(0.5),
            listing,
        ),
        Row::new("`monitor`, with a debug vmlinux", "without", "s", Target::AtMost(1.5), recording)
            .of_growth(),
    ])
}
