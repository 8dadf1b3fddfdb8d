//! Whole commands on the emulated host, each beside the same with a tenth of the work.
//! Both times include the boot.

use std::fs::{self, File};
use std::time::Instant;

use anyhow::Result;

use crate::row::{Row, Target};
use crate::work_dir::{self, WorkDir, output};

/// What a row is called, the options, the script, and the larger `N`.
const JOBS: [(&str, &str, &str, u64); 5] = [
    (
        "Copying {} MiB in and out",
        "--isolated --copy-in data --copy-in /usr/bin/dd --copy-out copy",
        "exec dd if=data of=copy bs=1M",
        200,
    ),
    ("Reading {} MiB from a share", "--share .:/mnt", "dd if=/mnt/data of=/dev/null bs=1M", 400),
    (
        "Writing {} MiB to a disk",
        "--disk disk",
        "dd if=/dev/zero of=/dev/vda bs=1M count={} oflag=direct",
        400,
    ),
    (
        "Profiling {} million turns of Python",
        "",
        "python3 -c 'for _ in range({} * 10**6): pass'",
        20,
    ),
    ("Booting {} vCPUs", "--cpus {}", "true", 30),
];

pub fn run(dir: &WorkDir) -> Result<Vec<Row>> {
    let kernel = work_dir::kernel("6.12-generic")?;
    let seconds = |options: &str, script: &str, size: u64| -> Result<f64> {
        let [options, script] = [options, script].map(|it| it.replace("{}", &size.to_string()));
        _ = fs::remove_file(dir.path("copy"));
        File::create(dir.path("data"))?.set_len(size << 20)?;
        File::create(dir.path("disk"))?.set_len(1 << 30)?;
        let mut command = dir
            .vmm(&format!("monitor --accel emulated --timeout 200 --memory 2G {options} --kernel"));
        let started = Instant::now();
        output(command.arg(&kernel).args(["--", "sh", "-c", &script]))?;
        Ok(started.elapsed().as_secs_f64())
    };
    let row = |(what, options, script, size): (&str, _, _, u64)| {
        let pair = [seconds(options, script, size)?, seconds(options, script, size / 10)?];
        let what = what.replace("{}", &size.to_string());
        Ok(Row::new(&what, "a tenth of that", "s", Target::AtMost(10.0), vec![pair]).of_growth())
    };
    JOBS.into_iter().map(row).collect()
}
