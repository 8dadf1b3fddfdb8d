//! Disks, judged by e2fsprogs.

use std::fs::{self, File};

use libtest_mimic::Trial;

use crate::support::{Needs, Scratch, kernel, kernel_folder};
use crate::trials;

const SBIN: &str = "PATH=$PATH:/usr/sbin:/sbin";

pub fn tests() -> Vec<Trial> {
    trials![Needs::Nothing;
        only_with_rw_do_writes_reach_the_file,
        a_command_runs_in_a_root_on_disk,
        a_partitions_own_init_runs_on_the_console,
        unfit_disks_and_modules_are_refused,
    ]
}

/// A folder with `a,b.img`, an ext4 image of a small busybox system, and `data`.
fn with_image() -> Scratch {
    let dir = Scratch::new();
    dir.write("tree/sbin/init", "#!/bin/sh\necho \"init $$ $1\"\nbusybox poweroff -f\n");
    dir.write("tree/var/greeting", "from the disk\n");
    dir.sh(&format!(
        "{SBIN}; mkdir tree/bin tree/dev; cp \"$(command -v busybox)\" tree/bin
         ln -s busybox tree/bin/sh; chmod +x tree/sbin/init; seq 20000 >data
         mke2fs -q -t ext4 -d tree a,b.img 32M; cp a,b.img before.img"
    ));
    dir
}

/// Checks that the file system was left clean, and gives one of its files.
fn on_disk(dir: &Scratch, path: &str) -> String {
    let header = dir.sh(&format!("{SBIN}; e2fsck -fn a,b.img; dumpe2fs -h a,b.img"));
    assert!(!header.contains("needs_recovery"), "{header}");
    dir.sh(&format!("{SBIN}; debugfs -R 'cat {path}' a,b.img"))
}

/// Profiles small synchronous writes, and reads them back past the guest's cache.
fn only_with_rw_do_writes_reach_the_file() {
    let dir = with_image();
    dir.sh("cp before.img kept.img");
    let words = "monitor --cpus 2 --disk a,b.img,rw --disk kept.img --copy-in data \
                 --copy-in tree/bin/busybox:/bin/ --copy-in /bin/dd";
    let script = "set -e; for disk in vda vdb; do
            busybox mkdir /$disk; busybox mount /dev/$disk /$disk
            dd if=data of=/$disk/data bs=1k oflag=dsync
            echo 3 >/proc/sys/vm/drop_caches; busybox cmp data /$disk/data
        done
        busybox cat /sys/block/vda/serial; echo unsynced >/vda/last; echo unsynced >/vdb/last";
    dir.linux("6.12-cloud", words, script).expect(0).prints("tprof-disk0");
    let folded = dir.run("analyze --format folded").expect(0).stdout();
    // These are functions of the virtio_blk module, and the stack goes on through them.
    let in_driver =
        |line: &&str| line.contains(";virtio_queue_rq_[k]") || line.contains(";virtblk_");
    assert!(folded.lines().filter(in_driver).any(|line| line.contains("entry_SYSCALL_64")));

    assert!(on_disk(&dir, "/data") == dir.read("data"));
    assert_eq!(on_disk(&dir, "/last"), "unsynced\n");
    dir.sh("cmp kept.img before.img");
}

/// This kernel has ext4 and its checksum as modules.
fn a_command_runs_in_a_root_on_disk() {
    let dir = with_image();
    let words = "run --disk before.img --disk a,b.img,rw --append root=/dev/vdb --append rw \
                 --copy-in data --copy-in data:/sbin/init";
    let script = "busybox cat /var/greeting && busybox cmp data /sbin/init && echo new >/var/new";
    dir.linux("6.1-generic", words, script).expect(0).prints("from the disk");
    assert_eq!(on_disk(&dir, "/var/new"), "new\n");
    dir.sh(&format!(
        "{SBIN}; mkdir after; debugfs -R 'rdump / after' a,b.img
         rm -r after/lost+found after/var/new; diff -r --no-dereference tree after"
    ));
}

fn a_partitions_own_init_runs_on_the_console() {
    let dir = with_image();
    let image = fs::read(dir.path("a,b.img")).unwrap();
    // One Linux partition of 65536 sectors, from sector 1.
    let mut mbr = [0; 512];
    mbr[450..462].copy_from_slice(&[0x83, 0, 0, 0, 1, 0, 0, 0, 0, 0, 1, 0]);
    mbr[510..].copy_from_slice(&[0x55, 0xaa]);
    dir.write("parted.img", [&mbr[..], &image].concat());
    let rest = ["--append", "quiet root=/dev/vda1 -- word", "--kernel", &kernel("6.12-cloud")];
    dir.run_with("monitor --timeout 300 --disk parted.img", &rest).expect(0).prints("init 1 word");
    assert!(dir.report("").samples_in("[decompressor]") > 0.0);
}

fn unfit_disks_and_modules_are_refused() {
    let dir = Scratch::new();
    dir.sh("touch empty; mkdir folder; truncate -s 513 odd; truncate -s 1M good busy");
    dir.write("qcow", [&b"QFI\xfb"[..], &[0; 508]].concat());
    fs::copy(kernel("6.1-cloud"), dir.path("lonely")).unwrap();
    std::os::unix::fs::symlink(kernel_folder("6.12-cloud"), dir.path("other")).unwrap();
    let busy = File::open(dir.path("busy")).unwrap();
    busy.lock_shared().unwrap();

    dir.run("run --disk good").expect(125).says("--disk needs a Linux kernel");
    for (words, cause) in [
        ("--disk absent", "No such file"),
        ("--disk empty", "is empty"),
        ("--disk folder", "is a directory"),
        ("--disk qcow", "qcow2"),
        ("--disk odd", "512 bytes"),
        ("--disk busy,rw", "in use"),
        (&"--disk good ".repeat(5), "at most 4"),
        ("--disk good --append root=/dev/vdb", "on no --disk"),
        ("--disk good --append root=/dev/vda", "rootfstype="),
        ("--disk good", "virtio_blk"),
        ("--disk good --modules other", "is for Linux 6.12"),
        ("--disk good --modules folder", "has none for 6.1"),
    ] {
        let run = dir.run(&format!("run --kernel lonely {words} -- true")).expect(125).says(cause);
        assert_eq!(run.stderr.lines().count(), 1, "{}", run.stderr);
    }
}
