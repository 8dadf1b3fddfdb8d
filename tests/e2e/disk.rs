//! Disks, judged by e2fsprogs.

use std::fs::{self, File};
use std::io::Read;
use std::process::Child;

use libtest_mimic::Trial;

use crate::support::{Needs, Scratch, finish, kernel, kernel_folder};
use crate::trials;

const SBIN: &str = "PATH=$PATH:/usr/sbin:/sbin";

pub fn tests() -> Vec<Trial> {
    let mut tests = trials![Needs::Nothing;
        only_with_rw_do_writes_reach_the_file,
        a_commands_writes_reach_a_root_on_disk_and_its_packed_files_do_not,
        a_read_only_root_is_not_changed_and_swallows_no_write,
        a_write_that_the_host_refuses_ends_an_emulated_run,
        a_partitions_own_init_runs_on_the_console,
        unfit_disks_and_modules_are_refused,
    ];
    tests.extend(trials![Needs::Kvm; a_write_that_the_host_refuses_ends_the_run]);
    tests
}

/// A folder with `a,b.img`, an ext4 image of a small busybox system, and `data`.
fn with_image() -> Scratch {
    let dir = Scratch::new();
    dir.write("tree/sbin/init", "#!/bin/sh\necho \"init $$ $1\"\nbusybox poweroff -f\n");
    dir.write("tree/var/greeting", "from the disk\n");
    dir.sh(&format!(
        "{SBIN}; mkdir tree/bin tree/dev; cp \"$(command -v busybox)\" tree/bin
         ln -s busybox tree/bin/sh; ln -s greeting tree/var/link; chmod +x tree/sbin/init; seq 20000 >data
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

/// How the image differs from the tree that it was made of.
fn changes(dir: &Scratch) -> String {
    dir.sh(&format!(
        "{SBIN}; export LC_ALL=C; mkdir after; debugfs -R 'rdump / after' a,b.img; rm -r after/lost+found
         diff -rq --no-dereference tree after || true"
    ))
}

/// This kernel has ext4 and its checksum as modules. A crashed run comes first, and cannot tidy up.
fn a_commands_writes_reach_a_root_on_disk_and_its_packed_files_do_not() {
    let dir = with_image();
    dir.write("folder/changed", "host\n");
    dir.write("folder/same", "host\n");
    let words = "run --disk before.img --disk a,b.img,rw --append root=/dev/vdb --append rw";
    let crash = format!("{words} --copy-in data:/crashed/data");
    dir.linux("6.1-generic", &crash, "busybox poweroff -nf").expect(123);

    let words = format!(
        "{words} --workdir /job/1 --copy-in data --copy-in folder --copy-in data:/sbin/init \
         --copy-in data:/var/link --copy-in /bin/sh --copy-in data:/dev/shm/"
    );
    let script = "set -e; busybox cat /var/greeting
        for copy in /sbin/init /var/link /dev/shm/data; do busybox cmp data $copy; done
        busybox cmp /bin/sh /proc/$$/exe
        for file in /top /tmp/new /var/new here; do echo $file >$file; done
        busybox sed -i s/host/guest/ folder/changed; busybox mv /var/greeting /greeting
        if echo lost >/sbin/init; then false; fi";
    let run = dir.linux("6.1-generic", &words, script).expect(0).prints("from the disk");
    assert!(!run.stderr.contains("stays in memory"), "{}", run.stderr);
    for (file, text) in [
        ("/top", "/top\n"),
        ("/tmp/new", "/tmp/new\n"),
        ("/var/new", "/var/new\n"),
        ("/job/1/here", "here\n"),
        ("/job/1/folder/changed", "guest\n"),
    ] {
        assert_eq!(on_disk(&dir, file), text);
    }
    assert_eq!(
        changes(&dir),
        "Only in after: greeting\nOnly in after: job\nOnly in after: tmp\nOnly in after: top\n\
         Only in tree/var: greeting\nOnly in after/var: new\n"
    );
    let files = dir.sh("cd after; find job tmp ! -type d | sort | xargs");
    assert_eq!(files, "job/1/folder/changed job/1/here tmp/new\n");
}

fn a_read_only_root_is_not_changed_and_swallows_no_write() {
    let dir = with_image();
    let words = "run --disk a,b.img,rw --append root=/dev/vda --copy-in data --copy-out copy";
    let script = "set -e; busybox cp data /tmp/data; busybox cp /tmp/data copy
        for file in /top /var/new; do if echo lost >$file; then false; fi; done
        busybox mount -o remount,rw /; echo done";
    dir.linux("6.12-cloud", words, script).expect(125).prints("done").says("--append rw");
    assert!(dir.read("copy") == dir.read("data"));
    dir.sh("cmp a,b.img before.img");
}

/// A run whose guest writes to the end of its second disk for ever, whatever it is told. The tests
/// limit its file sizes in place of a full file system, which only root could mount.
fn disk_writer(dir: &Scratch, limit: &str, words: &str) -> Child {
    dir.bare_metal("disk_writer", "");
    dir.sh("truncate -s 1M first; truncate -s 1G second");
    let mut run = dir.command("prlimit");
    run.args([&format!("--fsize={limit}"), env!("CARGO_BIN_EXE_tprof-vmm")]);
    let words = format!("run --timeout 100 --kernel disk_writer --disk first,rw {words}");
    run.args(words.split(' ')).spawn().unwrap()
}

fn a_write_that_the_host_refuses_ends_the_run() {
    for (disk, message) in [
        ("second,rw", "cannot write to the disk second: File too large"),
        ("second", "scratch file, in $TMPDIR or else /var/tmp, of the disk second: File too large"),
    ] {
        let dir = Scratch::new();
        // Under the limit, the scratch file could not be made.
        let mut run = disk_writer(&dir, "unlimited", &format!("--accel kvm --disk {disk}"));
        run.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        dir.sh(&format!("prlimit --pid {} --fsize=500000000", run.id()));
        finish(run, b"").expect(125).says(message);
    }
}

fn a_write_that_the_host_refuses_ends_an_emulated_run() {
    let dir = Scratch::new();
    let run = disk_writer(&dir, "500000000", "--accel emulated --disk second,rw");
    finish(run, b"").expect(125).says("cannot write to the disk second");
}

/// Without PCI the disk is on virtio-mmio, whose announcement must not reach init.
fn a_partitions_own_init_runs_on_the_console() {
    let dir = with_image();
    let image = fs::read(dir.path("a,b.img")).unwrap();
    // One Linux partition of 65536 sectors, from sector 1.
    let mut mbr = [0; 512];
    mbr[450..462].copy_from_slice(&[0x83, 0, 0, 0, 1, 0, 0, 0, 0, 0, 1, 0]);
    mbr[510..].copy_from_slice(&[0x55, 0xaa]);
    dir.write("parted.img", [&mbr[..], &image].concat());
    let rest =
        ["--append", "quiet pci=off root=/dev/vda1 -- word", "--kernel", &kernel("6.12-cloud")];
    dir.run_with("monitor --timeout 300 --disk parted.img", &rest).expect(0).prints("init 1 word");
    assert!(dir.report("").samples_in("[decompressor]") > 0.0);
}

fn unfit_disks_and_modules_are_refused() {
    let dir = Scratch::new();
    dir.sh("touch empty; mkdir folder; truncate -s 513 odd; truncate -s 1M good busy");
    dir.write("vmdk", [&b"KDMV"[..], &[0; 508]].concat());
    dir.write("vhdx", [&b"vhdxfile"[..], &[0; 504]].concat());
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
        ("--disk vmdk", "is a VMDK image"),
        ("--disk vhdx", "is a VHDX image"),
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
