use super::*;

const WARNING: &str = "WARNING: CPU: 0 PID: 71 at mm/slub.c:42 kfree+0x11/0x20";
const OOPS: &str = "Oops: 0002 [#1] PREEMPT SMP NOPTI";
const HUNG: &str = "INFO: task dd:71 blocked for more than 120 seconds.";

fn state(taint: Option<u64>, has_all_records: bool) -> FinalState {
    FinalState { taint, has_panicked: false, has_all_records }
}

/// A log with the kernel's `lines` as records, a millisecond apart.
fn with_records(lines: &[&str]) -> KernelLog {
    let mut log = KernelLog::default();
    for (index, line) in lines.iter().enumerate() {
        log.read_records(format!("4,{index},{index}000,-;{line}\n SUBSYSTEM=x\n").as_bytes());
    }
    log
}

fn kinds(log: &KernelLog, state: FinalState) -> Vec<(Kind, u64)> {
    log.troubles(state).iter().map(|it| (it.kind, it.count)).collect()
}

#[test]
fn each_kind_is_known_by_its_headline() {
    for (line, kind) in [
        (OOPS, Kind::Oops),
        ("Internal error: Oops - BUG: 00000000f2000800 [#1] SMP", Kind::Oops),
        ("general protection fault, maybe for address 0x1: 0000 [#2] SMP", Kind::Oops),
        ("watchdog: BUG: soft lockup - CPU#0 stuck for 26s! [dd:71]", Kind::Lockup),
        ("rcu: INFO: rcu_preempt self-detected stall on CPU", Kind::RcuStall),
        ("rcu: INFO: rcu_sched detected stalls on CPUs/tasks:", Kind::RcuStall),
        (HUNG, Kind::HungTask),
        ("Out of memory: Killed process 71 (dd) total-vm:8kB", Kind::OutOfMemory),
        (WARNING, Kind::Warning),
        ("BUG: KASAN: use-after-free in kfree+0x11/0x20", Kind::Warning),
        ("x: loading out-of-tree module taints kernel.", Kind::Taint),
    ] {
        assert_eq!(kinds(&with_records(&[line]), state(None, true)), [(kind, 1)], "{line}");
    }
}

#[test]
fn a_report_has_its_message_and_ends_with_its_trace() {
    let (cut, end) = ("------------[ cut here ]------------", "---[ end trace 0 ]---");
    let again = WARNING.replace("71", "1234");
    let log = with_records(&[cut, "bad", WARNING, "RIP: 0010:kfree", end, "eth0: up", &again, "x"]);
    let lines = [WARNING, "bad", "RIP: 0010:kfree"].map(String::from).into();
    let expected = Trouble { kind: Kind::Warning, count: 2, lines };
    assert_eq!(log.troubles(state(Some(1 << 9), true)), [expected]);
}

#[test]
fn an_oops_with_two_headlines_counts_once() {
    let log = with_records(&["BUG: kernel NULL pointer dereference, address: 0", "#PF: x", OOPS]);
    assert_eq!(kinds(&log, state(Some(1 << 7), true)), [(Kind::Oops, 1)]);
}

#[test]
fn what_a_program_logs_or_calls_itself_is_not_the_kernels() {
    let mut log = with_records(&["WARNING: x[71]: segfault at 0 ip 1 sp 2 error 4"]);
    log.read_records(format!("8,1,2000000,-;{HUNG}\n").as_bytes());
    log.read_console(&format!("[    2.000000] {HUNG}"));
    log.read_console(HUNG);
    assert_eq!(kinds(&log, state(None, false)), []);
}

#[test]
fn the_console_counts_after_the_last_record_unless_that_was_the_last_of_all() {
    let mut log = with_records(&["Run /init as init process"]);
    for _ in 0..2 {
        log.read_console(&format!("/ # [  130.000001][   T17] {HUNG}"));
    }
    assert_eq!(kinds(&log, state(Some(0), false)), [(Kind::HungTask, 1)]);
    assert_eq!(kinds(&log, state(Some(0), true)), []);
}

#[test]
fn the_console_fills_in_for_records_that_were_overwritten() {
    let mut log = with_records(&["Run /init as init process"]);
    log.read_console(&format!("[  130.000001] {HUNG}"));
    log.read_records(b"6,9000,131000000,-;noise\n");
    assert_eq!(kinds(&log, state(Some(0), true)), [(Kind::HungTask, 1)]);
}

#[test]
fn the_taint_flags_refute_the_console_and_tell_what_it_missed() {
    let mut log = KernelLog::default();
    log.read_console(&format!("[    1.000000] {OOPS}"));
    log.read_console(&format!("[    2.000000] {WARNING}"));
    assert_eq!(kinds(&log, state(Some(0), false)), []);
    assert_eq!(kinds(&log, state(None, false)), [(Kind::Oops, 1), (Kind::Warning, 1)]);

    let troubles = KernelLog::default().troubles(state(Some(1 << 7 | 1 << 9 | 1 << 13), false));
    assert_eq!(troubles[0].kind, Kind::Oops);
    assert_eq!(troubles[1].lines, ["Tainted: W (warning), E (unsigned module)"]);
}

#[test]
fn a_flood_of_warnings_is_bounded_and_hides_no_oops() {
    let mut lines: Vec<_> = (1..=1000).map(|n| format!("WARNING: {}", "é".repeat(n))).collect();
    lines.push(OOPS.into());
    let log = with_records(&lines.iter().map(String::as_str).collect::<Vec<_>>());
    let found = kinds(&log, state(None, true));
    assert_eq!((found[0], found.len()), ((Kind::Oops, 1), 5));
    assert_eq!(found[1..].iter().map(|it| it.1).sum::<u64>(), 1000);
}
