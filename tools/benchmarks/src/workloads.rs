//! Whole commands that use the host's software, against virtme-ng. Both tools run on the emulated
//! host's KVM, in one Debian 13 system, and boot the same kernel with the same memory.

use std::fs;
use std::path::Path;
use std::time::Instant;

use anyhow::{Result, ensure};
use tprof_guest_images::initramfs::Archive;

use crate::row::{Row, Target, alternate};
use crate::system::{self, OURS, WORK};
use crate::work_dir::{WorkDir, output};

const PAIRS: usize = 3;
/// What each workload prints last.
const DONE: &str = "the answer is 42";

const WORKLOADS: [(&str, &str); 2] =
    [("Start Python, and run a script", "python3 s.py"), ("Compile a C project", "make -C proj")];

pub fn run(dir: &WorkDir) -> Result<Vec<Row>> {
    let mut files = Archive::new();
    let work = Path::new(env!("CARGO_MANIFEST_DIR")).join("guests/work");
    for name in ["s.py", "proj/Makefile", "proj/main.c", "proj/sum.c", "proj/words.c"] {
        files.file(Path::new(WORK).join(name), 0o644, fs::read(work.join(name))?);
    }
    system::run(dir, "workloads", files)
}

pub fn inside(say: &mut dyn FnMut(String)) -> Result<Vec<Row>> {
    system::mount()?;
    let theirs = "vng --cpus 1 --memory 512M --run /boot/vmlinuz-* --";
    // The first runs bring both tools into the host's page cache.
    seconds(&format!("{OURS} echo {DONE}"))?;
    // virtme-ng may fall back to 9p, which is slower.
    seconds(&format!("{theirs} 'grep -q \" / virtiofs\" /proc/mounts && echo {DONE}'"))?;
    let row = |(what, command)| {
        let time = |tool| seconds(&format!("{tool} {command}"));
        let pairs = alternate(PAIRS, || time(OURS), || time(theirs))?;
        say(format!("{command}: seconds, ours and virtme-ng's: {pairs:.2?}"));
        Ok(Row::new(what, "virtme-ng", "s", Target::AtMost(0.8), pairs))
    };
    WORKLOADS.into_iter().map(row).collect()
}

/// How long a shell command takes in the system, from its start to its end.
fn seconds(script: &str) -> Result<f64> {
    let started = Instant::now();
    let printed = output(&mut system::command(&format!("timeout 300 {script}")))?;
    ensure!(printed.contains(DONE), "{script} printed only:\n{printed}");
    Ok(started.elapsed().as_secs_f64())
}
