//! Whole commands that use the host's software, against virtme-ng. Both tools run on the emulated
//! host's KVM, in one Debian 13 system, and boot the same kernel with the same memory.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use tprof_guest_images::initramfs::Archive;

use crate::emulated::{self, BUSYBOX, VMM};
use crate::row::{Row, Target, alternate};
use crate::work_dir::{WorkDir, output};

const PAIRS: usize = 3;
/// What each workload prints last.
const DONE: &str = "the answer is 42";

const WORKLOADS: [(&str, &str); 2] =
    [("Start Python, and run a script", "python3 s.py"), ("Compile a C project", "make -C proj")];

/// Enters the system on the disk. virtme-ng needs a home folder and ptys.
const PREPARE: &str = "mkdir /system && mount -t ext4 /dev/vda /system && cd /system &&
    mkdir /dev/pts /dev/shm && mount -t devpts devpts /dev/pts && ln -s /proc/self/fd /dev/fd &&
    for folder in dev proc sys; do mount --rbind /$folder $folder; done &&
    mount -t tmpfs tmpfs tmp && cp -r /bench/work tmp && cp -L $0 usr/bin && chroot . /sbin/ldconfig";

pub fn run(dir: &WorkDir) -> Result<Vec<Row>> {
    let cache = tprof_emulated_host::cache_folder().context("there is no home folder")?;
    let image = dir.path("system.img");
    let mut mke2fs = Command::new("/sbin/mke2fs");
    mke2fs.args(["-qt", "ext4", "-O", "^has_journal", "-d"]).arg(cache.join("hosts/system"));
    output(mke2fs.arg(&image).arg("4G"))?;

    let mut files = Archive::new();
    let work = Path::new(env!("CARGO_MANIFEST_DIR")).join("guests/work");
    for name in ["s.py", "proj/Makefile", "proj/main.c", "proj/sum.c", "proj/words.c"] {
        files.file(Path::new("/bench/work").join(name), 0o644, fs::read(work.join(name))?);
    }
    let disk = File::options().read(true).write(true).open(image)?;
    emulated::run(dir, "workloads", files, vec![disk])
}

pub fn inside(say: &mut dyn FnMut(String)) -> Result<Vec<Row>> {
    output(Command::new(BUSYBOX).args(["sh", "-c", PREPARE, VMM]))?;
    let ours = "tprof-vmm run --accel kvm --cpus 1 --memory 512M --kernel /boot/vmlinuz-* --";
    let theirs = "vng --cpus 1 --memory 512M --run /boot/vmlinuz-* --";
    // The first runs bring both tools into the host's page cache.
    for tool in [ours, theirs] {
        seconds(&format!("{tool} echo {DONE}"))?;
    }
    let row = |(what, command)| {
        let time = |tool| seconds(&format!("{tool} {command}"));
        let pairs = alternate(PAIRS, || time(ours), || time(theirs))?;
        say(format!("{command}: seconds, ours and virtme-ng's: {pairs:.2?}"));
        Ok(Row::new(what, "virtme-ng", "s", Target::AtMost(0.8), pairs))
    };
    WORKLOADS.into_iter().map(row).collect()
}

/// How long a shell command takes in the system, from its start to its end.
fn seconds(script: &str) -> Result<f64> {
    let mut command = Command::new(BUSYBOX);
    command.args(["chroot", "/system", "/bin/sh", "-c", &format!("cd /tmp/work && {script}")]);
    command.env_clear().envs([("PATH", "/usr/sbin:/usr/bin"), ("HOME", "/root")]);
    let started = Instant::now();
    let printed = output(&mut command)?;
    ensure!(printed.contains(DONE), "{script} printed only:\n{printed}");
    Ok(started.elapsed().as_secs_f64())
}
