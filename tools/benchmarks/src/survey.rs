//! Whole commands on the emulated host, each beside the same with a tenth of the work.
//! Both times include the guest's boot.

use std::fs::{self, File};

use anyhow::Result;

use crate::row::{Row, Target};
use crate::work_dir::{self, WorkDir, time};

const PYTHON: &str = "python3 -c 'for _ in range({} * 10**6): pass'";

/// What a row is called, the subcommand with its options, the script, and the larger `N`.
const JOBS: [(&str, &str, &str, u64); 9] = [
    (
        "Copying {} MiB in and out",
        "monitor --isolated --copy-in data --copy-in /usr/bin/dd --copy-out copy",
        "exec dd if=data of=copy bs=1M",
        200,
    ),
    (
        "Reading {} MiB from a share",
        "monitor --share .:/mnt",
        "dd if=/mnt/data of=/dev/null bs=1M",
        400,
    ),
    (
        "Writing {} MiB to a disk",
        "monitor --disk disk",
        "dd if=/dev/zero of=/dev/vda bs=1M count={} oflag=direct",
        400,
    ),
    ("Profiling {} million turns of Python", "monitor", PYTHON, 20),
    ("`top` on {} million turns of Python", "top", PYTHON, 20),
    ("`count` on {} million turns of Python", "count --by comm", PYTHON, 20),
    (
        "Profiling {} million turns of node",
        "monitor",
        "node --perf-basic-prof -e 'for (let i = 0, s = 0; i < {}e6; i++) s += Math.sqrt(i)'",
        200,
    ),
    (
        "A probe that is hit {} times",
        "monitor -e probe:read_zero",
        "dd if=/dev/zero of=/dev/null bs=1 count={}",
        10_000,
    ),
    ("Booting {} vCPUs", "monitor --cpus {}", "true", 32),
];

pub fn run(dir: &WorkDir) -> Result<Vec<Row>> {
    let kernel = work_dir::kernel("6.12-generic")?;
    let seconds = |options: &str, script: &str, size: u64| -> Result<f64> {
        let [options, script] = [options, script].map(|it| it.replace("{}", &size.to_string()));
        _ = fs::remove_file(dir.path("copy"));
        File::create(dir.path("data"))?.set_len(size << 20)?;
        File::create(dir.path("disk"))?.set_len(1 << 30)?;
        let mut command =
            dir.vmm(&format!("{options} --accel emulated --timeout 200 --memory 2G --kernel"));
        time(command.arg(&kernel).args(["--", "sh", "-c", &script]))
    };
    let row = |(what, options, script, size): (&str, _, _, u64)| {
        // An empty job first leaves a snapshot of the host that these options need.
        let timed =
            |size| seconds(options, ": >copy", size).and_then(|_| seconds(options, script, size));
        let pair = [timed(size)?, timed(size / 10)?];
        let what = what.replace("{}", &size.to_string());
        Ok(Row::new(&what, "a tenth of that", "s", Target::AtMost(10.0), vec![pair]).of_growth())
    };
    JOBS.into_iter().map(row).collect()
}
