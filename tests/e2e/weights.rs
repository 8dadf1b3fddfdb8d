//! Shares and amounts stay true at any rate, and on a busy host.

use std::io::{BufRead, BufReader};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use libtest_mimic::Trial;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use serde_json::Value;

use crate::support::{Needs, Report, Scratch, finish};
use crate::trials;

pub fn tests() -> Vec<Trial> {
    let anywhere = trials![Needs::Nothing;
        time_that_qemu_had_no_core_is_in_no_share,
        the_vmms_share_of_a_linux_profile_is_its_share_of_the_time,
    ];
    let on_kvm = trials![Needs::Kvm; time_that_a_vcpu_had_no_core_is_in_no_share];
    [anywhere, on_kvm].into_iter().flatten().collect()
}

/// Runs `work` while two threads spin on `core`.
fn under_load<T: Send>(core: usize, work: impl FnOnce() -> T + Send) -> T {
    let is_done = AtomicBool::new(false);
    let spin = || {
        let mut cores = CpuSet::new();
        cores.set(core);
        sched_setaffinity(None, &cores).unwrap();
        while !is_done.load(Relaxed) {
            std::hint::spin_loop();
        }
    };
    thread::scope(|scope| {
        scope.spawn(spin);
        scope.spawn(spin);
        // The spinning must end also if `work` panics.
        let result = scope.spawn(work).join();
        is_done.store(true, Relaxed);
        result.unwrap()
    })
}

/// The guest's second function has a third of a core at best. Each must get its share of the work.
/// They take turns, since the speed of a shared core drifts, and work stands for time only at one speed.
fn shares_follow_the_work(accel: &str, rates: [u32; 3]) {
    let allowed = sched_getaffinity(None).unwrap();
    let core = (0..CpuSet::MAX_CPU).rfind(|&core| allowed.is_set(core)).unwrap();
    let dir = Scratch::new();
    dir.bare_metal("phases", "");
    for rate in rates {
        let words = format!("monitor --kernel phases --accel {accel} --pin {core} -F {rate}");
        let mut child = dir.vmm(&words, &["--timeout", "100"]).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let mut rounds = || lines.next().unwrap().unwrap().trim().parse::<f64>().unwrap();
        let mut work = [0.0; 2];
        for _ in 0..5 {
            work[0] += rounds();
            work[1] += under_load(core, &mut rounds);
        }
        finish(child, b"").expect(0);

        let report = dir.report("");
        let of_first = |[first, second]: [f64; 2]| first / (first + second);
        let share = of_first(["first", "second"].map(|it| report.periods_in(it)));
        let expected = of_first(work);
        let shown = format!("{accel} at {rate} Hz: {share:.3} for {expected:.3}");
        println!("{shown}");
        assert!((share - expected).abs() <= 0.03, "{shown}\n{:#}", report.0);
        assert!(report.number("sampling_ns") > 0.0 && report.number("waiting_ns") > 4e9);
        assert_amounts_add_up(&dir, &report);
    }
}

fn assert_amounts_add_up(dir: &Scratch, report: &Report) {
    if report.source() != "timer" {
        return assert_eq!(report.source(), "hardware");
    }
    let diff = dir.run("diff --format json tprof.out tprof.out").expect(0).stdout();
    let amount = serde_json::from_str::<Value>(&diff).unwrap()["events"][0]["total"]["new"].clone();
    let time = report.number("running_ns") + report.number("vmm_ns");
    assert!((amount.as_f64().unwrap() / time - 1.0).abs() <= 0.05, "{amount} of {time}");
}

fn time_that_a_vcpu_had_no_core_is_in_no_share() {
    shares_follow_the_work("kvm", [97, 997, 1_000_000]);
}

fn time_that_qemu_had_no_core_is_in_no_share() {
    shares_follow_the_work("emulated", [97, 997, 20_000]);
}

/// A sample of the VMM needs no walk, so it is far cheaper than one of a system call.
fn the_vmms_share_of_a_linux_profile_is_its_share_of_the_time() {
    let dir = Scratch::new();
    dir.sh("truncate -s 64M disk");
    let script = "dd if=/dev/vda of=/dev/null bs=32k iflag=direct
        dd if=/dev/zero of=/dev/null bs=1 count=300000";
    dir.linux("6.12-cloud", "monitor -F 6000 --disk disk --copy-in /bin/dd", script).expect(0);
    let report = dir.report("");
    if report.source() == "timer" {
        let share = report.periods_in("[vmm]") / report.periods(|_| true);
        let vmm = report.number("vmm_ns");
        let of_time = vmm / (vmm + report.number("running_ns"));
        println!("[vmm] has {share:.3} of the profile and {of_time:.3} of the time");
        assert!(share > 0.05 && (share - of_time).abs() <= 0.03, "{share} for {of_time}");
    }
    assert_amounts_add_up(&dir, &report);
}
