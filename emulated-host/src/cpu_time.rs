//! For how long the emulated CPUs have really run.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

/// A CPU with a thread of its own is `CPU 0/TCG`. Those that count instructions share another.
const THREAD_NAME: [&str; 2] = ["CPU ", "/TCG\n"];

/// The run times of QEMU's CPU threads: Linux, `Documentation/scheduler/sched-stats.rst`.
#[derive(Debug)]
pub struct CpuClock(Vec<File>);

impl CpuClock {
    /// `None` if this machine does not keep them.
    pub(crate) fn open(qemu: u32) -> Option<Self> {
        let threads =
            fs::read_dir(format!("/proc/{qemu}/task")).ok()?.flatten().map(|it| it.path());
        let is_cpu =
            |name: String| name.starts_with(THREAD_NAME[0]) && name.ends_with(THREAD_NAME[1]);
        let cpus = threads.filter(|it| fs::read_to_string(it.join("comm")).is_ok_and(is_cpu));
        let files: Option<Vec<_>> = cpus.map(|it| File::open(it.join("schedstat")).ok()).collect();
        files.filter(|files| !files.is_empty()).map(Self)
    }

    /// The sum over all CPUs, in nanoseconds. `None` once QEMU has ended.
    pub fn read(&self) -> Option<u64> {
        let on_core = |file: &File| {
            let mut line = [0; 64];
            let length = file.read_at(&mut line, 0).ok()?;
            str::from_utf8(&line[..length]).ok()?.split(' ').next()?.parse::<u64>().ok()
        };
        self.0.iter().map(on_core).sum()
    }
}
