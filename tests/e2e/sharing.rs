//! Commands that use the host's software and folders, and the kernel's modules.

use std::fs;

use libtest_mimic::Trial;

use crate::stacks::Stacks;
use crate::support::{Arm, Needs, Scratch, finish, kernel, trial};
use crate::{shared_names, trials};

pub fn tests() -> Vec<Trial> {
    let mut tests = trials![Needs::Nothing;
        python_runs_as_typed_and_sees_no_other_file,
        shares_keep_writes_only_with_rw,
        a_packed_command_asks_the_host_for_nothing,
        a_kernel_without_virtio_fs_is_told_what_to_build_in,
        an_arm_guest_sees_its_root_and_its_shares,
        bad_shares_are_refused,
        a_link_from_one_run_does_not_widen_the_next_ones_share,
    ];
    for name in ["6.1-cloud", "6.12-cloud"] {
        let test = format!("installed_programs_run_with_names_and_modules_load::{name}");
        tests.push(trial(module_path!(), &test, Needs::Nothing, move || {
            installed_programs_run_with_names_and_modules_load(name);
        }));
    }
    tests
}

fn installed_programs_run_with_names_and_modules_load(name: &str) {
    let dir = Scratch::new();
    dir.sh("truncate -s 320M disk");
    shared_names::build(&dir);
    let script = "set -e
        dd if=/dev/zero bs=1M count=4 | gzip | gunzip | wc -c
        getent hosts 127.0.0.1 localhost >/dev/null; id -un
        ip netns add far; ip link add near type veth peer name end netns far; ip -n far -br link
        ip address add 192.0.2.1/24 dev near; ip -n far address add 192.0.2.2/24 dev end
        ip link set near up; ip -n far link set end up
        ip netns exec far iperf3 -s -1 --forceflush | { read a; read b; iperf3 -c 192.0.2.2 -n 1M; cat; }
        mkfs.xfs -q /dev/vda; mount /dev/vda /mnt; grep -c 'vda /mnt xfs' /proc/mounts
        fio --name=job --directory=/mnt --size=1M --rw=randwrite --verify=crc32c | grep 'err= 0'
        modprobe dummy numdummies=3; ls /sys/class/net; modprobe -r dummy
        test ! -e /sys/module/dummy; ! modprobe no-such-module
        echo changed >>/usr/include/stdio.h; rm /usr/include/errno.h; test ! -e /usr/include/errno.h";
    let words = format!("monitor --disk disk --timeout 300 {}", shared_names::OPTIONS);
    let script = [script, shared_names::SCRIPT].concat();
    let mut command = dir.vmm(&words, &["--kernel", &kernel(name), "--", "sh", "-c", &script]);
    let stalls = name == "6.1-cloud";
    shared_names::add_server(&dir, &mut command, stalls);
    let run = finish(command.spawn().unwrap(), b"")
        .expect(0)
        .prints("4194304\nroot\n")
        .prints("end@if")
        .prints("iperf Done")
        .prints("dummy2")
        .says("modprobe: cannot find the module no-such-module");
    dir.sh("test -e /usr/include/errno.h; ! grep -x changed /usr/include/stdio.h");
    assert_eq!(run.stderr.contains("did not end in time"), stalls, "{}", run.stderr);
    shared_names::check(&dir);
    for tasks in [&["dd", "gzip", "wc"][..], &["make", "cc", "cc1", "as", "collect2", "ld"]] {
        shared_names::assert_named_and_whole(&dir, name, tasks);
    }
}

fn python_runs_as_typed_and_sees_no_other_file() {
    let dir = Scratch::new();
    dir.write("secret", "");
    dir.write("data/in.json", "[20, 22]");
    dir.write(
        "s.py",
        "import json, os, socket, sys
print(sum(json.load(open(sys.argv[1]))), socket.gethostbyname('localhost'), sorted(os.listdir()))
print([os.path.exists(it) for it in sys.argv[2:]], os.listdir('/root'))
os.rename('s.py', 'moved')",
    );
    let secret = dir.path("secret");
    let others =
        [secret.to_str().unwrap(), "/etc/shadow", "/etc/fstab", env!("CARGO_BIN_EXE_tprof-vmm")];
    let words =
        format!("run --timeout 300 --kernel {} -- python3 s.py data/in.json", kernel("6.12-cloud"));
    dir.run_with(&words, &others)
        .expect(0)
        .prints("42 127.0.0.1 ['data', 's.py']\n[False, False, False, False] []");
    assert!(dir.path("s.py").exists() && !dir.path("moved").exists());
}

fn shares_keep_writes_only_with_rw() {
    let dir = Scratch::new();
    dir.sh("mkdir -p out/inputs data; echo in | tee out/inputs/file data/file one >two; seq 99999 >out/big");
    let words = "monitor -o out/profile --cpus 2 --share out,rw --share out/inputs --share data:/data \
                 --share one:/etc/one --share two,rw";
    let script = "set -e
        cat /data/file /etc/one two
        for file in /data/file out/inputs/file /etc/one two; do echo more >>$file; done
        cat /data/file
        cd out; cp big copy & cp -a /usr/include/linux/netfilter headers; wait; cmp big copy
        mkdir a; mv copy a; mv a b; ln b/copy hard; ln -s b/copy soft; touch -d @1000 big
        exec 3<b/copy; rm -r b hard; cmp big - <&3
        cp /bin/true program; chmod 4755 program; ./program
        mknod device c 1 1 || echo no device
        rm profile || echo no removal";
    dir.linux("6.12-cloud", words, script)
        .expect(0)
        .prints("in\nin\nin\nin\nmore\nno device\nno removal\n");
    assert_eq!(["data/file", "out/inputs/file", "one"].map(|it| dir.read(it)), ["in\n"; 3]);
    assert_eq!(dir.read("two"), "in\nmore\n");
    dir.sh("diff -r out/headers /usr/include/linux/netfilter; ! test -u out/program");
    assert_eq!(
        dir.sh("cd out; stat -c %Y big; readlink soft; echo *"),
        "1000\nb/copy\nbig headers inputs profile program soft\n"
    );
    assert!(dir.report("out/profile").0["complete"] == true);
}

/// Every request is an exit, so this profile misses none.
fn a_packed_command_asks_the_host_for_nothing() {
    let dir = Scratch::new();
    let words = format!("monitor -e exits,=1 --timeout 300 --kernel {} --", kernel("6.12-cloud"));
    let asks = |command: &str| {
        dir.run(&format!("{words} {command}")).expect(0);
        dir.run("analyze --format folded").expect(0).stdout().contains("virtio_fs")
    };
    assert!(!asks("dd if=/dev/zero of=/dev/null count=10"));
    assert!(asks("dd if=/usr/include/stdio.h of=/dev/null"));
}

fn a_kernel_without_virtio_fs_is_told_what_to_build_in() {
    let dir = Scratch::new();
    // Away from its modules, this kernel has neither virtio-fs nor overlays.
    fs::copy(kernel("6.1-cloud"), dir.path("vmlinuz")).unwrap();
    let run = dir.run_with("run --timeout 300 --kernel vmlinuz -- sh -c", &["echo ran; dd"]);
    run.expect(127)
        .prints("ran")
        .says("dd: not found")
        .says("CONFIG_VIRTIO_FS and CONFIG_OVERLAY_FS");
    let isolated =
        dir.linux("6.12-cloud", "run --isolated", "test -e /etc/hosts || dd").expect(127);
    assert!(!isolated.stderr.contains("CONFIG_"));
}

fn an_arm_guest_sees_its_root_and_its_shares() {
    let dir = Scratch::new();
    dir.write("out/file", "shared\n");
    dir.arm_program(Arm::Bits64, "twin", "-w -DWORK=in_share -DSTEP=1 -DTURNS=20000000");
    dir.sh("mv twin out");
    let script = "set -e; perf --version; uname -m | cat - out/file >out/both
        ip link add near type veth; grep -c ^veth /proc/modules; out/twin";
    dir.arm_linux(Arm::Bits64, "monitor --share out,rw", script)
        .expect(0)
        .prints("perf version")
        .prints("\n1\n");
    assert_eq!(dir.read("out/both"), "aarch64\nshared\n");
    Stacks::of(&dir, "").assert_path(&["_start;", ";main;", "in_share"]);
}

fn a_link_from_one_run_does_not_widen_the_next_ones_share() {
    let dir = Scratch::new();
    dir.sh("mkdir -p out/inner");
    let words = "count --repeat 2 --share out,rw --share out/inner:/inner,rw";
    dir.linux("6.12-cloud", words, "mv out/inner out/old; ln -s .. out/inner")
        .expect(125)
        .says("out/inner leads elsewhere");
}

fn bad_shares_are_refused() {
    let dir = Scratch::new();
    dir.sh("mkdir out; mkfifo pipe; touch file");
    for (words, message) in [
        ("--share absent", "cannot share absent: No such file"),
        ("--share pipe", "neither a folder nor a regular file"),
        ("--share /proc/self:/x", "host's /proc or /sys"),
        ("--share out:/", "keeps that place for itself"),
        ("--share out:/dev/x", "keeps that place for itself"),
        ("--share :/x", "HOST[:/GUEST][,rw]"),
        ("--share out:/x,rw --copy-in file:/x/", "would be hidden"),
        ("--share out --isolated", "cannot be used with"),
    ] {
        dir.linux("6.12-cloud", &format!("run {words}"), "true").expect(125).says(message);
    }
}
