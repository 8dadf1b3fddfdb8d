//! Where tasks wait: `off-cpu`, and the lists of tasks that explain a hang.

use libtest_mimic::Trial;
use serde_json::Value;

use crate::stacks::Stacks;
use crate::support::{Arm, Needs, Scratch, assert_has, kernel, trial, wants_full_matrix};
use crate::top::Session;
use crate::trials;

const KERNEL: &str = "6.12-cloud";
const MAKE_DISK: &str = "PATH=$PATH:/usr/sbin:/sbin; mke2fs -q -t ext4 disk 64M";

pub fn tests() -> Vec<Trial> {
    let mut tests = trials![Needs::Nothing;
        waits_have_their_shares_and_callers_on_arm64,
        a_frozen_file_system_is_explained_and_a_module_is_probed,
        top_shows_callers_and_waiting,
        what_cannot_wait_is_refused,
    ];
    let kernels = if wants_full_matrix() { &[KERNEL, "6.1-cloud"][..] } else { &[KERNEL] };
    for &name in kernels {
        let test = move || waits_have_their_shares_and_callers(name);
        let name = format!("waits_have_their_shares_and_callers::{name}");
        tests.push(trial(module_path!(), &name, Needs::Nothing, test));
    }
    tests
}

/// The nanoseconds that `waits` has printed for `name`.
fn measured(printed: &str, name: &str) -> f64 {
    let value = printed.split_whitespace().find_map(|it| it.strip_prefix(name)?.strip_prefix('='));
    value.unwrap().parse().unwrap()
}

/// The nanoseconds of `event` on the stacks that have these `parts`.
fn time_in(dir: &Scratch, event: &str, parts: &[&str]) -> f64 {
    let period = dir.report(&format!("-e {event}")).0["events"][0]["period"].as_f64().unwrap();
    Stacks::of(dir, &format!("-e {event}")).through(parts) * period
}

fn top_wait(dir: &Scratch, comm: &str) -> Value {
    dir.report(&format!("--by state,wait --comm {comm}")).rows()[0].clone()
}

fn assert_shares(dir: &Scratch, printed: &str) {
    let [nap, ask, compute] = ["nap", "ask", "compute"].map(|it| measured(printed, it));
    let wall = nap + ask + compute;
    let both = |parts: &[&str]| time_in(dir, "cycles", parts) + time_in(dir, "off-cpu", parts);
    for (expected, parts) in [
        (nap, ["shares;", ";main;nap;", "do_nanosleep_[k];"]),
        (ask, ["shares;", ";main;ask;", "pipe_read_[k];"]),
    ] {
        let found = time_in(dir, "off-cpu", &parts);
        println!("{}: {:.1}% for {:.1}%", parts[1], 100.0 * found / wall, 100.0 * expected / wall);
        assert!((found - expected).abs() <= 0.03 * wall, "{found} for {expected}: {parts:?}");
    }
    // A running task also loses the time in which its vCPU has no core, or is being sampled.
    let (all, report) = (both(&["shares;"]), dir.report(""));
    let lost = report.number("waiting_ns") + report.number("sampling_ns");
    println!("running and waiting are {:.1}% of the wall-clock time", 100.0 * all / wall);
    assert!(all <= 1.05 * wall && all + lost.min(compute) >= 0.95 * wall, "{all} of {wall}");
    assert!(time_in(dir, "off-cpu", &["shares;", ";compute", "[sleeping]"]) == 0.0);

    let wait = top_wait(dir, "shares");
    assert_eq!([&wait["state"], &wait["wait"], &wait["symbol"]], ["sleeping", "sleep", "nap"]);
}

fn waits_have_their_shares_and_callers(name: &str) {
    let dir = Scratch::new();
    dir.program("waits", "");
    dir.sh(MAKE_DISK);
    let words = "monitor --cpus 2 -e cycles,off-cpu --disk disk,rw --copy-in waits \
                 --copy-in /bin/busybox";
    let script = "./waits shares 4; ./waits inode 1; ./waits futex 0.3
        busybox mkdir /disk; busybox mount /dev/vda /disk; ./waits fsync 2 /disk/file
        ./waits crowd 1 200";
    let run = dir.linux(name, words, script).expect(0);
    assert_shares(&dir, &run.stdout());

    let contended = dir.report("--by wait --comm contender");
    let lock = contended.rows().iter().find(|it| it["wait"] != "cpu").unwrap();
    assert_eq!(lock["wait"], "rwsem");
    assert_has(lock["symbol"].as_str().unwrap(), "_file_write_iter");
    let wait = top_wait(&dir, "locker");
    assert_eq!([&wait["wait"], &wait["symbol"]], ["futex", "lock"]);
    let in_fsync = |event| time_in(&dir, event, &["syncer;", ";sync_often;", "ext4_sync_file_[k]"]);
    let (waited, latency) = (in_fsync("off-cpu"), measured(&run.stdout(), "fsync"));
    println!("fsync has waited for {:.1}% of its latency", 100.0 * waited / latency);
    assert!(waited > in_fsync("cycles") && waited < 1.15 * latency, "{waited} of {latency}");

    // So many are stored merged. Each has slept for a second at least.
    let crowd = dir.report("-e off-cpu --comm crowd --by tid");
    let whole_second = |row: &&Value| row["periods"].as_u64() >= Some(50);
    assert!(crowd.rows().iter().filter(whole_second).count() >= 200, "{:#}", crowd.0);

    // Neither the threads that have nothing to do nor our own init.
    let sleepers = dir.report("-e off-cpu --by state,comm");
    for comm in ["kthreadd", "init"] {
        assert_eq!(sleepers.samples(|it| it["comm"] == comm && it["state"] == "sleeping"), 0.0);
    }
    assert_eq!(sleepers.number("lost"), 0.0);
    assert_every_view_has_the_waits(&dir);
}

fn assert_every_view_has_the_waits(dir: &Scratch) {
    let totals = dir.report("-e off-cpu --children --comm shares");
    let total =
        |name| totals.rows().iter().find(|it| it["symbol"] == name).unwrap()["total"].clone();
    assert!(total("main").as_u64() > total("nap").as_u64() && total("nap") != 0);
    let graph = dir.run("analyze --format svg --comm shares").expect(0).stdout();
    for text in ["waiting purple", "<title>compute (", "<title>[sleeping] (", " µs, "] {
        assert_has(&graph, text);
    }
    dir.run("analyze --callers do_nanosleep -e off-cpu").expect(0).prints(" nap\n");
    dir.run("analyze --format csv --by wait").expect(0).prints(",futex\n");
    for format in ["firefox", "callgrind"] {
        dir.run(&format!("analyze --format {format}")).expect(0).prints("[sleeping]");
    }
    dir.run("analyze -o waits.pb.gz").expect(0);
    dir.run("analyze -o perf.data").expect(0);
    assert_has(&dir.sh("HOME=$PWD perf script -i perf.data"), " nap+");
    let hot = dir.run("annotate --hot compute").expect(0).prints("   ...\n").stdout();
    assert!(hot.len() < dir.run("annotate compute").expect(0).stdout().len());
}

fn waits_have_their_shares_and_callers_on_arm64() {
    let dir = Scratch::new();
    dir.arm_program(Arm::Bits64, "waits", "");
    let words = "monitor -e cycles,off-cpu --copy-in waits";
    let run = dir.arm_linux(Arm::Bits64, words, "./waits shares 4").expect(0);
    assert_shares(&dir, &run.stdout());
}

/// The run ends when the list that follows the kernel's report of a hung task has been printed.
fn a_frozen_file_system_is_explained_and_a_module_is_probed() {
    let dir = Scratch::new();
    dir.sh(MAKE_DISK);
    let script = "b=busybox; $b mkdir /disk; $b mount /dev/vda /disk
        $b sync
        $b fsfreeze --freeze /disk
        echo 1 >/proc/sys/kernel/hung_task_timeout_secs; $b touch /disk/file";
    let words = "monitor --disk disk --copy-in /bin/busybox --timeout 300 \
                 -e probe:virtblk_done,probe:virtio_blk:virtio_queue_rq*,probe:freeze_su*,probe:x:y";
    let rest = ["--kernel", &kernel(KERNEL), "--", "sh", "-c", script];
    let mut session = Session::start(dir.vmm(words, &rest));
    session.wait_until_written("The kernel's log ends with:");
    session.type_in("\x03");
    session.expect(130);
    for text in [") is uninterruptible", "from percpu_rwsem_wait+", "from mnt_want_write+", "sh ("]
    {
        assert!(session.wrote(text), "{text}");
    }
    assert!(session.wrote("probe:x:y is in neither the kernel nor a module"));

    assert_eq!(dir.report("-e probe:freeze_su*").samples_in("freeze_super"), 1.0);
    for event in ["virtblk_done", "virtio_blk:virtio_queue_rq*"] {
        let report = dir.report(&format!("-e probe:{event}"));
        assert!(report.samples(|it| it["object"] == "virtio_blk") > 0.0, "{:#}", report.0);
        assert_eq!(report.0["events"][0]["partial"], false);
    }
}

fn top_shows_callers_and_waiting() {
    let dir = Scratch::new();
    dir.program("waits", "");
    let words = format!("top -a -i 0.2 --kernel {} -- ./waits shares 170", kernel(KERNEL));
    let mut top = Session::start(dir.vmm(&words, &[]));
    let has_row = |text: &str, row: usize, part| {
        let mut rows = text.lines().skip_while(|it| !it.contains(" symbol "));
        rows.nth(row).is_some_and(|it| it.contains(part))
    };
    top.wait_for(|it| has_row(it, 1, " compute "));
    top.type_in("\r");
    top.wait_for(|it| it.contains("callers") && it.contains("    __libc_start"));
    top.type_in("o");
    top.wait_for(|it| has_row(it, 1, " pipe_read ") && has_row(it, 2, " nap "));
    top.type_in("\x1b[B");
    top.type_in("\x1b[A");
    top.type_in("\r");
    top.wait_for(|it| it.contains("  vfs_read"));
    top.type_in("q");
    top.expect(0);
}

fn what_cannot_wait_is_refused() {
    let dir = Scratch::new();
    dir.bare_metal("busy", "");
    dir.run("--kernel busy -e off-cpu").expect(125).says("the guest is not Linux");
    dir.run("--kernel busy -e off-cpu:u").expect(125).says("leave the mode out");
    dir.run("--kernel busy -e probe:x*").expect(125).says("no function that matches");
    let typo = format!("--kernel {} -e probe:vfs_raed", kernel(KERNEL));
    dir.run(&typo).expect(125).says("\"vfs_read\", or probe:MODULE:vfs_raed");
}
