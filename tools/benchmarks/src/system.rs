//! The Debian 13 system that `tools/bench` unpacks, as a disk of the emulated host. It has the peers
//! that boot a guest: QEMU and virtme-ng.

use std::fs::File;
use std::process::Command;

use anyhow::Result;
use tprof_guest_images::initramfs::Archive;

use crate::emulated::{self, BUSYBOX, VMM};
use crate::row::Row;
use crate::work_dir::{WorkDir, cache, output};

/// The files below this folder are in the working directory of each [`command`].
pub const WORK: &str = "/bench/work";

/// virtme-ng needs a home folder and ptys.
const MOUNT: &str = "mkdir /system && mount -t ext4 /dev/vdb /system && cd /system &&
    mkdir /dev/pts /dev/shm && mount -t devpts devpts /dev/pts && ln -s /proc/self/fd /dev/fd &&
    for folder in dev proc sys; do mount --rbind /$folder $folder; done &&
    mount -t tmpfs tmpfs tmp && cp -r $1 tmp && cp -L $0 usr/bin && chroot . /sbin/ldconfig";

/// As [`emulated::run`], with the system as the disk.
pub fn run(dir: &WorkDir, name: &str, files: Archive) -> Result<Vec<Row>> {
    let image = dir.path(&format!("{name}.img"));
    let mut mke2fs = Command::new("/sbin/mke2fs");
    mke2fs.args(["-qt", "ext4", "-O", "^has_journal", "-d"]).arg(cache()?.join("hosts/system"));
    output(mke2fs.arg(&image).arg("4G"))?;
    emulated::run(dir, name, 1, files, vec![File::options().read(true).write(true).open(image)?])
}

/// Mounts the system, inside the emulated host.
pub fn mount() -> Result<()> {
    output(Command::new(BUSYBOX).args(["sh", "-c", MOUNT, VMM, WORK])).map(drop)
}

/// Runs a program of the mounted system, with the arguments that its shell makes of `words`.
pub fn command(words: &str) -> Command {
    let mut command = Command::new(BUSYBOX);
    command.args(["chroot", "/system", "/bin/sh", "-c", &format!("cd /tmp/work && exec {words}")]);
    command.env_clear().envs([("PATH", "/usr/sbin:/usr/bin"), ("HOME", "/root")]);
    command
}

/// `tprof-vmm` on the system's kernel, with one vCPU and 512 MiB. A command follows.
pub const OURS: &str = "tprof-vmm run --accel kvm --memory 512M --kernel /boot/vmlinuz-* --";
