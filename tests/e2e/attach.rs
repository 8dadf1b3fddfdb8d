//! Guests that another process runs.
//!
//! BPF programs are loaded only into emulated hosts. The tests that take minutes are in the full matrix.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Child;

use libtest_mimic::Trial;

use crate::attach_host::{run_script, run_script_on_arm64};
use crate::stacks::{
    Stacks, assert_dd_runs_from_libc_to_the_leaf, assert_the_hottest_stacks_are_perfs,
};
use crate::support::{Needs, Scratch, assert_has, finish, kernel, perf_record, wants_full_matrix};
use crate::trials;

const METHODS: [&str; 2] = ["bpf", "ptrace"];
const KERNEL: &str = "6.12-cloud";
const DD: &str = "/usr/bin/dd if=/dev/zero of=/dev/null bs=1M";

pub fn tests() -> Vec<Trial> {
    let mut tests = trials![Needs::Nothing; qemu_is_sampled_by_both_methods, what_cannot_be_attached_to_is_refused, a_command_is_sampled_by_bpf];
    tests.extend(trials![Needs::Kvm; a_kernel_other_than_linux_is_named_by_its_file]);
    if wants_full_matrix() {
        tests.extend(trials![Needs::Nothing;
            the_hottest_stacks_are_perfs,
            a_hidden_stack_pointer_is_found,
            a_hundred_attachments_do_no_harm,
            our_own_guest_is_sampled,
            our_own_guest_is_sampled_on_arm64,
        ]);
    }
    if std::env::var_os("TPROF_TEST_HOST_IS_EMULATED").is_some() {
        tests.extend(trials![Needs::Kvm; our_own_guest_is_sampled_on_this_host]);
    }
    tests
}

/// Makes `name` the profile that reports read, and gives what its profiler has printed.
fn choose(dir: &Scratch, name: &str) -> String {
    dir.sh(&format!("cp {name} tprof.out"));
    let printed = dir.read(&format!("{name}.txt"));
    assert_has(&printed, "status 0");
    printed
}

fn assert_the_kernel_is_named(dir: &Scratch, label: &str) {
    let report = dir.report("-k");
    let (all, unnamed) = (report.samples(|_| true), report.samples_in("[unknown]"));
    println!("{label}: {unnamed} of {all} kernel samples have no name");
    assert!(all > 100.0 && unnamed <= 0.005 * all, "{:#}", report.0);
}

fn assert_unharmed(dir: &Scratch, turns: usize) {
    let footprint: Vec<f64> = dir.read("footprint").lines().map(|it| it.parse().unwrap()).collect();
    println!("KiB before and after {turns} attachments: {footprint:?}");
    // Nine tenths of the RAM are untouched, and the search for the kernel passes over all of it.
    assert!(footprint[0] > 100_000.0 && footprint[1] - footprint[0] < 4096.0);
    assert_eq!(dir.read("held"), "");
    let statuses = dir.read("statuses");
    let killed = turns.div_ceil(5);
    assert_eq!(
        ["status 0", "status 137"].map(|it| statuses.matches(it).count()),
        [turns - killed, killed]
    );
}

fn qemu_is_sampled_by_both_methods() {
    let script = format!(
        "start_qemu
        tprof-vmm attach >list
        guest 'taskset 1 shares >/dev/null &'
        begin root shares-bpf web; begin nobody shares-ptrace web
        for it in shares-bpf shares-ptrace; do await_samples $it heavy 2500; end $it INT; done

        guest 'killall shares; taskset 2 {DD} &'
        begin root bpf $vm; begin nobody ptrace $vm
        for it in bpf ptrace; do await_samples $it read_zero 50; end $it INT; done
        begin nobody forbidden web --method bpf; end forbidden
        tprof-vmm count --attach web --duration 0.5 -e cycles,cycles:u -o counts.json
        tprof-vmm top --attach web --duration 1.5 >top
        guest 'sleep 1000 &'; tprof-vmm attach web --duration 1 -e off-cpu -o waiting
        attach_often 2

        guest 'killall dd; while :; do dd if=/dev/vda of=/dev/null iflag=direct; done 2>/dev/null &'
        begin root host web --host-stacks; begin nobody events web
        sleep 2
        monitor stop; await host.txt paused 1; await events.txt paused 1
        monitor cont; await host.txt again 1
        monitor device_add host-x86_64-cpu,socket-id=0,core-id=2,thread-id=0; await host.txt gained 1
        guest 'echo alive'
        monitor system_reset; end host; end events"
    );
    let dir = run_script(KERNEL, &[], &script);
    assert_has(&dir.read("list"), " 2  qemu-system-x86_64  web\n");
    for method in METHODS {
        choose(&dir, &format!("shares-{method}"));
        let report = dir.report("");
        let [heavy, light] = ["heavy", "light"].map(|it| report.periods_in(it));
        println!("{method}: heavy has {:.3} for 0.75", heavy / (heavy + light));
        assert!((heavy / (heavy + light) - 0.75).abs() <= 0.03 && report.0["method"] == method);
        Stacks::of(&dir, "").assert_path(&["shares;_start;", ";main;one_round;heavy"]);
        // One of the two vCPUs has nothing to do.
        assert!(report.number("idle_ns") > 0.7 * report.number("duration_ns"), "{:#}", report.0);

        let printed = choose(&dir, method);
        assert_eq!(printed.contains("pauses a vCPU for each sample"), method == "ptrace");
        assert_the_kernel_is_named(&dir, method);
        assert_dd_runs_from_libc_to_the_leaf(&dir, method);
        assert_eq!(dir.report("--comm dd --by cpu").rows()[0]["cpu"], 1);
        dir.run("annotate read_zero").expect(0).prints("call");
    }
    assert_has(&dir.read("forbidden.txt"), "run this with sudo)\nstatus 125");
    let counts: serde_json::Value = serde_json::from_str(&dir.read("counts.json")).unwrap();
    let [all, user] = [0, 1].map(|index| counts["events"][index]["count"].as_f64().unwrap());
    assert!(all > 0.0 && user < all / 2.0, "{counts:#}");
    assert_has(&dir.read("top"), "read_zero");
    assert_unharmed(&dir, 2);
    dir.sh("cp waiting tprof.out");
    Stacks::of(&dir, "").assert_path(&["sleep;", ";do_syscall_64_[k];", ";do_nanosleep_[k];"]);

    for name in ["events", "host"] {
        let printed = choose(&dir, name);
        ["is paused", "has shut down or restarted"].iter().for_each(|it| assert_has(&printed, it));
    }
    let through_the_host =
        ["dd;", "ksys_read_[k]", "vp_notify_[k]", ";[exit: ", ";kvm_vcpu_ioctl;"];
    assert!(Stacks::of(&dir, "").through(&through_the_host) > 0.0);
}

fn the_hottest_stacks_are_perfs() {
    let record =
        perf_record(&format!("-g -e cpu-clock -F 300 {DD} count=8000")).0.replace('\n', ";");
    let script = format!(
        "start_qemu
        begin root bpf web; begin nobody ptrace web
        guest '{record}'
        end bpf INT; end ptrace INT
        guest 'cat /proc/kallsyms >kallsyms; tar -cf /dev/vda perf.data kallsyms; sync'
        tar -xf /tmp/disk
        begin root ended web; kill $vm; end ended"
    );
    let dir = run_script(KERNEL, &["/usr/bin/perf"], &script);
    for method in METHODS {
        choose(&dir, method);
        assert_the_hottest_stacks_are_perfs(&dir);
    }
    assert_has(&choose(&dir, "ended"), "the VM has ended");
}

/// Every function returns through a thunk against AMD's flaws, which no Intel guest has.
fn a_hidden_stack_pointer_is_found() {
    let work = "find /sys/kernel /proc/sys -type f | head -300 | xargs cat
        dd if=/dev/zero bs=512 count=3000 | wc -c; dd if=/dev/vda of=/dev/null count=100 iflag=direct";
    let script = format!(
        "start_qemu spec_rstack_overflow=off retbleed=off
        guest '{DD} & while :; do {}; done >/dev/null 2>&1 &'
        begin root search web --check-search --duration 30; end search",
        work.replace('\n', ";")
    );
    let (dir, mut counts) = (run_script(KERNEL, &[], &script), [0.0; 3]);
    for line in choose(&dir, "search").lines().filter(|it| it.contains("searched stacks")) {
        let numbers =
            line.rsplit(':').next().unwrap().split(' ').filter_map(|it| it.parse::<f64>().ok());
        counts.iter_mut().zip(numbers).for_each(|(sum, count)| *sum += count);
    }
    let (all, [right, wrong, marked]) = (counts.iter().sum::<f64>(), counts);
    println!("{right} searched stacks are right, {wrong} wrong and {marked} marked");
    assert!(all > 2000.0 && right >= 0.95 * all && wrong < 0.002 * all);
    assert!(dir.report("").number("kernel_stacks_cut") >= marked);
}

/// The RAM is shared, since only there does a read take up a page. The work is one process, since
/// a guest that starts many goes on touching new pages by itself.
fn a_hundred_attachments_do_no_harm() {
    let script = r#"ram='-object memory-backend-memfd,id=ram,size=3G -machine memory-backend=ram'
        start_qemu
        guest 'awk "BEGIN { for (;;) { for (s = i = 0; i < 50000; i++) s += i; print s; fflush() } }" >sums &'
        guest 'sleep 3; wc -l <sums >before; dmesg -c >boot'
        attach_often 100
        guest 'test $(wc -l <sums) -gt $(cat before) && test "$(sort -u sums)" = 1249975000 && echo sound'
        guest 'dmesg | grep -E "BUG|WARNING|Oops" || echo quiet'"#;
    let dir = run_script(KERNEL, &[], script);
    assert_unharmed(&dir, 100);
    ["sound", "quiet"].iter().for_each(|it| assert_has(&dir.read("console"), it));
}

fn assert_busyboxs_dd_is_sampled(dir: &Scratch, label: &str) {
    assert_the_kernel_is_named(dir, label);
    let stacks = Stacks::of(dir, "");
    let (whole, all) = (
        stacks.without("[gap]").through(&["busybox;", ";vfs_read_[k]", ";read_zero_[k]"]),
        stacks.through(&[";read_zero_[k]"]),
    );
    println!("{label}: {whole} of {all} periods in read_zero have their task and callers");
    assert!(all > 50.0 && whole >= 0.95 * all, "{}", dir.run("analyze --format folded").stdout());
}

fn a_command_is_sampled_by_bpf() {
    let dir = Scratch::new();
    dir.program("shares", "");
    let words = "--accel emulated --method bpf --cpus 2 -e cycles,off-cpu -F 997 --copy-in shares";
    let script = format!("{DD} count=4000; timeout 4 ./shares >/dev/null; exit 7");
    dir.linux(KERNEL, words, &script).expect(7).says("method   BPF");
    assert_the_kernel_is_named(&dir, "bpf");
    let report = dir.report("-e cycles");
    let [heavy, light] = ["heavy", "light"].map(|it| report.periods_in(it));
    assert!((heavy / (heavy + light) - 0.75).abs() <= 0.05, "{heavy} and {light}");
    assert_eq!(report.0["method"], "bpf");
    let stacks = Stacks::of(&dir, "-e cycles");
    stacks.assert_path(&["shares;_start;", ";main;one_round;heavy"]);
    stacks.assert_path(&["dd;", ";__libc_start_main", ";vfs_read_[k]", ";read_zero_[k]"]);
    Stacks::of(&dir, "-e off-cpu").assert_path(&["sh;", ";do_wait_[k]"]);

    let (before, kernel) = (fs::read(dir.path("tprof.out")).unwrap(), kernel(KERNEL));
    for (words, message) in [
        ("--method bpf", "needs a 64-bit Linux and a command"),
        ("--method bpf --start-on boot -- true", "takes only seconds"),
        ("--method bpf -e exits -- true", "exits needs"),
        ("--method ptrace -- true", "is for a running VM"),
    ] {
        dir.run(&format!("--accel emulated --kernel {kernel} {words}")).expect(125).says(message);
    }
    assert!(fs::read(dir.path("tprof.out")).unwrap() == before);
}

fn our_own_guest_is_sampled() {
    let script = "start_our_own --cpus 2
        for it in bpf ptrace; do begin root $it $vm --method $it --duration 2; end $it; done
        monitor_by_bpf";
    let dir = run_script(KERNEL, &[], script);
    for method in METHODS.into_iter().chain(["monitored"]) {
        choose(&dir, method);
        assert_busyboxs_dd_is_sampled(&dir, method);
    }
}

fn our_own_guest_is_sampled_on_arm64() {
    let script = "start_our_own
        for it in cycles cpu-clock; do begin root $it $vm -e $it --duration 1; end $it; done
        monitor_by_bpf";
    let dir = run_script_on_arm64(script);
    for (event, source) in
        [("cycles", "hardware"), ("cpu-clock", "software"), ("monitored", "hardware")]
    {
        choose(&dir, event);
        assert_eq!(dir.report("").source(), source);
        assert_busyboxs_dd_is_sampled(&dir, event);
    }
}

/// Starts `tprof-vmm`, and returns when its guest has printed a line.
fn start(dir: &Scratch, words: &str, rest: &[&str]) -> Child {
    let mut child = dir.vmm(words, rest).spawn().unwrap();
    BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    child
}

fn our_own_guest_is_sampled_on_this_host() {
    let (dir, script) =
        (Scratch::new(), "echo ready; exec busybox dd if=/dev/zero of=/dev/null bs=64k");
    let words =
        format!("run --accel kvm --timeout 600 --kernel {} -- /bin/busybox sh -c", kernel(KERNEL));
    let mut vm = start(&dir, &words, &[script]);
    for method in METHODS {
        dir.run(&format!("attach {} --method {method} --duration 3", vm.id())).expect(0);
        assert_busyboxs_dd_is_sampled(&dir, method);
    }
    vm.kill().unwrap();
    finish(vm, b"");
    let words = format!("--accel kvm --method bpf --kernel {} -- /bin/busybox", kernel(KERNEL));
    let script = "busybox timeout 3 busybox dd if=/dev/zero of=/dev/null bs=64k; true";
    dir.run_with(&words, &["sh", "-c", script]).expect(0);
    assert_busyboxs_dd_is_sampled(&dir, "monitor");
}

fn a_kernel_other_than_linux_is_named_by_its_file() {
    let dir = Scratch::new();
    dir.bare_metal("timed", "-DPERIOD_US=10000 -DSECONDS=1 -O0");
    dir.sh("mv timed other");
    dir.bare_metal("timed", "-DPERIOD_US=10000 -DSECONDS=4");
    let vm = dir.vmm("run --accel kvm --kernel timed", &[]).spawn().unwrap();
    let attach = format!("attach {} --method ptrace", vm.id());
    let is_ready = |run: &crate::support::Finished| run.stderr.contains("give its ELF file");
    let refused = std::iter::repeat_with(|| dir.run(&format!("{attach} --symbols other")));
    assert!(refused.take(1000).any(|it| is_ready(&it.expect(125))));
    dir.run(&format!("{attach} --symbols timed"))
        .expect(0)
        .says("the VM has ended")
        .prints("second_part");
    Stacks::of(&dir, "").assert_path(&["_start", ";main_[k]", ";second_part_[k]"]);
    finish(vm, b"").expect(0);
}

fn what_cannot_be_attached_to_is_refused() {
    let (dir, own) = (Scratch::new(), std::process::id());
    for (words, message) in [
        ("attach no-such-guest".to_owned(), "tprof-vmm attach lists them"),
        (format!("attach {own}"), "has no KVM vCPU"),
        ("attach web --start-on boot".to_owned(), "take only seconds"),
        ("attach web -o flame.svg".to_owned(), "-o names the profile"),
        ("top --attach web --cpus 2".to_owned(), "cannot be used with"),
        ("count --duration 1".to_owned(), "needs --attach"),
    ] {
        dir.run(&words).expect(125).says(message);
    }
    assert!(!dir.path("tprof.out").exists());
}
