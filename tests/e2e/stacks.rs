//! Call stacks, tasks, modules and user code, all read from outside.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::thread;
use std::time::Duration;

use libtest_mimic::Trial;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::support::{Needs, Scratch, assert_has, finish, kernel, kernel_folder, trial};
use crate::trials;

pub fn tests() -> Vec<Trial> {
    let mut tests = trials![Needs::Nothing;
        a_bare_metal_guest_has_stacks_by_cfi_or_frame_pointers,
        dwarf_gives_source_lines,
        sigquit_and_a_timeout_show_where_a_guest_hangs,
    ];
    for name in ["6.1-cloud", "6.12-cloud"] {
        let label = format!("programs_modules_and_bpf_get_their_names::{name}");
        let test = move || programs_modules_and_bpf_get_their_names(name);
        tests.push(trial(module_path!(), &label, Needs::Nothing, test));
    }
    tests
}

/// The folded stacks of the last profile.
pub struct Stacks(Vec<(String, f64)>);

impl Stacks {
    pub fn of(dir: &Scratch, words: &str) -> Self {
        let text = dir.run(&format!("analyze --format folded {words}")).expect(0).stdout();
        let lines = text.lines().map(|line| line.rsplit_once(' ').unwrap());
        Self(lines.map(|(stack, count)| (stack.to_owned(), count.parse().unwrap())).collect())
    }

    /// Those that lack `part`.
    pub fn without(&self, part: &str) -> Self {
        Self(self.0.iter().filter(|it| !it.0.contains(part)).cloned().collect())
    }

    /// The samples whose stack has these `parts` in this order.
    pub fn through(&self, parts: &[&str]) -> f64 {
        let has = |stack: &str| {
            parts.iter().try_fold(stack, |rest, part| Some(rest.split_once(part)?.1)).is_some()
        };
        self.0.iter().filter(|it| has(&it.0)).map(|it| it.1).sum()
    }

    /// Checks that nearly all samples with the last of `parts` have the others above it.
    #[track_caller]
    pub fn assert_path(&self, parts: &[&str]) {
        let (all, whole) = (self.through(&parts[parts.len() - 1..]), self.through(parts));
        assert!(all > 0.0 && whole >= 0.97 * all, "{whole} of {all} for {parts:?}\n{:#?}", self.0);
    }
}

fn a_bare_metal_guest_has_stacks_by_cfi_or_frame_pointers() {
    for flags in ["-fomit-frame-pointer", "-fno-asynchronous-unwind-tables -fno-unwind-tables -O0"]
    {
        let dir = Scratch::new();
        dir.bare_metal("timed", &format!("-DPERIOD_US=10000 -DSECONDS=1 {flags}"));
        dir.run("monitor --kernel timed").expect(0);
        Stacks::of(&dir, "").assert_path(&["_start", ";main_[k]", ";second_part_[k]"]);
        dir.run("analyze --callers second_part").expect(0).prints("main");
        dir.run("analyze --callees main").expect(0).prints("first_part").prints("second_part");

        dir.run("monitor --kernel timed --call-graph none").expect(0);
        assert_eq!(Stacks::of(&dir, "").through(&[";"]), 0.0);
    }
}

fn dwarf_gives_source_lines() {
    let dir = Scratch::new();
    dir.bare_metal("timed", "-DPERIOD_US=10000 -DSECONDS=1 -g");
    dir.sh("strip -g timed -o plain");
    dir.run("monitor --kernel plain --symbols timed").expect(0);
    Stacks::of(&dir, "").assert_path(&["second_part_[k];spin_until_[k]"]);
    let report = dir.report("--by address,line");
    let row = &report.rows()[0];
    let theirs = dir.sh(&format!("addr2line -e timed {}", row["address"].as_str().unwrap()));
    assert_has(&theirs, &format!("{}:{}", row["file"].as_str().unwrap(), row["line"]));

    dir.bare_metal("timed", "-DPERIOD_US=20000 -DSECONDS=1 -g");
    dir.run("monitor --kernel plain --symbols timed").expect(125).says("build");
}

fn sigquit_and_a_timeout_show_where_a_guest_hangs() {
    let dir = Scratch::new();
    dir.bare_metal("endings", "-DEND=spin_for_good");
    dir.run("run --kernel endings --timeout 0.5").expect(124).says("\n  from main+0x");

    let words = format!("run --cpus 2 --timeout 300 --kernel {} -- sh -c", kernel("6.12-cloud"));
    let mut child = dir.vmm(&words, &["echo spinning; while :; do :; done"]).spawn().unwrap();
    BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    let (pid, mut seen) = (Pid::from_child(&child), String::new());
    let mut stderr = BufReader::new(child.stderr.take().unwrap());
    // At first the other vCPU may still be passing the line on.
    while !(seen.contains(", as sh (") && seen.contains("from do_idle+0x")) {
        kill_process(pid, Signal::QUIT).unwrap();
        let asked = seen.matches("vCPU ").count();
        while seen.matches("vCPU ").count() < asked + 2 {
            assert_ne!(stderr.read_line(&mut seen).unwrap(), 0, "{seen}");
        }
    }
    kill_process(pid, Signal::TERM).unwrap();
    std::io::copy(&mut stderr, &mut std::io::sink()).unwrap();
    finish(child, b"").expect(128 + 15);
}

/// Checks the last profile, which is of `dd` reading `/dev/zero`.
pub fn assert_dd_runs_from_libc_to_the_leaf(dir: &Scratch, name: &str) {
    let stacks = Stacks::of(dir, "--comm dd");
    stacks.assert_path(&["dd;", ";read;entry_SYSCALL_64", ";vfs_read_[k]", ";read_zero_[k]"]);
    let report = dir.report("");
    let (all, cut) = (report.number("kernel_stacks"), report.number("kernel_stacks_cut"));
    println!("{name}: {cut} of {all} kernel stacks are cut");
    assert!(
        cut <= 0.01 * all,
        "{:#?}",
        Stacks::of(dir, "").0.iter().filter(|it| it.0.contains("[cut]")).collect::<Vec<_>>()
    );
}

fn programs_modules_and_bpf_get_their_names(name: &str) {
    let dir = Scratch::new();
    dir.program("shares", "-pie -fPIE -fomit-frame-pointer");
    dir.sh("mv shares roaming");
    dir.program("shares", "-static -fno-omit-frame-pointer");
    dir.program("bpf", "");
    let modules = kernel_folder(name).join("modules/kernel");
    dir.sh(&format!(
        "cp '{0}'/lib/raid6/raid6_pq.ko* '{0}'/crypto/xor.ko* .; xz -dq *.xz || true",
        modules.display()
    ));
    let copies = ["roaming", "shares", "bpf", "raid6_pq.ko", "xor.ko", "/bin/busybox"];
    let words = copies.map(|it| format!("--copy-in {it}")).join(" ");
    // The programs take turns on one vCPU, so they get half each however busy the machine is.
    // Each module measures its own routines as it loads, and the second gets the first's addresses.
    // That takes xor only some milliseconds, which one sample may span, and none if there is AVX.
    let script = "set -e; busybox taskset 1 ./roaming & a=$!; busybox taskset 1 ./shares & b=$!
        read enough; kill $a $b; ./bpf
        busybox insmod raid6_pq.ko; busybox rmmod raid6_pq
        for turn in $(busybox seq 20); do busybox insmod xor.ko; busybox rmmod xor; done";
    let command = ["--timeout", "300", "--kernel", &kernel(name), "--", "sh", "-c", script];
    let mut child =
        dir.vmm(&format!("monitor --cpus 2 --append noxsave {words}"), &command).spawn().unwrap();
    // With so many samples, 3 points are over four sigma.
    let is_at_work = |row: &Value| row["symbol"] == "heavy" || row["symbol"] == "light";
    while child.try_wait().unwrap().is_none()
        && !(dir.path("tprof.out").exists() && dir.report("").samples(is_at_work) > 6000.0)
    {
        thread::sleep(Duration::from_millis(500));
    }
    let pids = finish(child, b"\n").expect(0).stdout();

    let report = dir.report("--by pid,comm,symbol,object");
    let total = report.periods(is_at_work);
    for (program, share) in [("roaming", 50.0), ("shares", 50.0)] {
        let pid: u64 = pids
            .lines()
            .find_map(|it| it.strip_prefix(&format!("./{program} ")))
            .unwrap()
            .parse()
            .unwrap();
        for (function, part) in [("heavy", 0.75), ("light", 0.25)] {
            let periods = report.periods(|row| {
                let is_its_file = row["object"].as_str().is_some_and(|it| it.ends_with(program));
                row["pid"] == pid
                    && row["comm"] == program
                    && row["symbol"] == function
                    && is_its_file
            });
            let measured = 100.0 * periods / total;
            println!("{name}: {program} {function} {measured:.1}% of {total}");
            assert!((measured - share * part).abs() <= 3.0);
        }
        Stacks::of(&dir, &format!("-p {pid}")).assert_path(&[
            "_start;",
            ";main;one_round",
            ";heavy",
        ]);
    }

    let stacks = Stacks::of(&dir, "");
    stacks.assert_path(&["bpf;", "__sys_bpf", "_count_down_[k]"]);
    stacks.assert_path(&["do_init_module", "_gen_syndrome_[k]"]);
    for row in
        report.rows().iter().filter(|row| row["object"] == "xor" || row["object"] == "raid6_pq")
    {
        let symbol = row["symbol"].as_str().unwrap();
        let other = if row["object"] == "xor" { "raid6" } else { "xor_" };
        assert!(symbol != "[unknown]" && !symbol.starts_with(other), "{row}");
    }
    assert!(report.samples(|row| row["object"] == "xor") > 0.0);
}

/// The two hottest of `stacks`.
fn hottest(stacks: impl Iterator<Item = (Vec<String>, f64)>) -> Vec<(Vec<String>, f64)> {
    let mut counts = BTreeMap::new();
    // perf's timer cannot see its own interrupt, and the two walk out of a thunk differently.
    let is_comparable = |name: &String| !name.contains("sysvec") && !name.contains("thunk");
    for (stack, count) in stacks.filter(|it| !it.0.is_empty() && it.0.iter().all(is_comparable)) {
        *counts.entry(stack).or_insert(0.0) += count;
    }
    let mut counts: Vec<_> = counts.into_iter().collect();
    counts.sort_by(|a, b| b.1.total_cmp(&a.1));
    counts.truncate(2);
    counts
}

/// Checks the last profile against what `perf record -g` saw of the same `dd`.
pub fn assert_the_hottest_stacks_are_perfs(dir: &Scratch) {
    let text = dir.guests_perf("script --comms dd -F ip,sym");
    let theirs = text.split("\n\n").map(|sample| {
        let frames = sample.lines().filter_map(|line| line.trim().split_once(' '));
        let kernel = frames.filter(|(address, _)| address.starts_with("ffff"));
        (kernel.rev().map(|(_, name)| name.to_owned()).collect(), 1.0)
    });
    let ours = Stacks::of(dir, "--comm dd").0.into_iter().map(|(stack, count)| {
        (
            stack.split(';').filter_map(|it| it.strip_suffix("_[k]")).map(str::to_owned).collect(),
            count,
        )
    });
    let (ours, theirs) = (hottest(ours), hottest(theirs));
    assert!(ours.len() == 2 && ours[0].0.len() > 3, "{ours:?}");
    // Two stacks that are within four sigma of each other have no order.
    let are_level = |it: &[(_, f64)]| it[0].1 - it[1].1 < 4.0 * (it[0].1 + it[1].1).sqrt();
    let agree = |a: usize, b: usize| ours[0].0 == theirs[a].0 && ours[1].0 == theirs[b].0;
    assert!(
        agree(0, 1) || (agree(1, 0) && (are_level(&ours) || are_level(&theirs))),
        "{ours:#?}\n{theirs:#?}"
    );
}
