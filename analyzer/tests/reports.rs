//! Reports of small profiles whose every figure can be worked out on paper.

// `json!` recurses for each key of a whole report.
#![recursion_limit = "256"]

use serde_json::{Value, json};
use tprof_analyzer::{Direction, Focus, Format, Key, Merge, Profile, View};
use tprof_profile::*;

const TEXT: u64 = 0xffff_ffff_8100_0000;
const SLIDE: u64 = 0x20_0000;

/// 2,000 samples on two vCPUs.
fn workload() -> Batch {
    let mut b = Batch::default();
    let run = b.run.get_or_insert_default();
    (run.cpus, run.kernel) = (2, "bzImage".into());
    run.command = ["sh", "-c", "dd | wc"].map(String::from).into();
    b.events = vec![Event::new("cycles", Source::Timer, 1_003_009, "ns")];
    b.objects = vec![
        Object::new("vmlinux", ObjectKind::Kernel),
        Object::new("[decompressor]", ObjectKind::Label),
    ];
    b.mappings = vec![Mapping::new(0, SLIDE), Mapping::new(1, 0)];
    b.symbols = vec![
        Symbol::new(0, TEXT, 0x100, "vfs_read"),
        Symbol::new(0, TEXT + 0x100, 0x100, "clear_page"),
        Symbol::new(0, TEXT + 0x200, 0x10, "show"),
        Symbol::new(0, TEXT + 0x300, 0x10, "show"),
    ];
    b.tasks = vec![Task::new(7, 7, "dd"), Task::new(7, 8, "dd"), Task::new(9, 9, "wc")];

    let kernel = |offset| Frame::new(TEXT + SLIDE + offset, Some(0), Mode::Kernel);
    // The call is the last instruction of vfs_read, so it returns to the start of clear_page.
    b.frames = vec![kernel(0x100)];
    b.frames[0].is_return = true;
    b.stacks = vec![Stack::new(0, None)];
    let leaves = [
        (kernel(0x110), Some(0), 0, Some(0), 1000),
        (kernel(0x120), Some(0), 1, Some(1), 200),
        (Frame::new(0x40_1000, None, Mode::User), None, 1, Some(2), 300),
        (kernel(0x200), None, 0, Some(2), 150),
        (kernel(0x30f), None, 0, Some(2), 150),
        (Frame::new(0, None, Mode::Vmm), None, 0, None, 100),
        (Frame::new(0x10_0000, Some(1), Mode::Kernel), None, 0, None, 60),
        (kernel(0x310), None, 0, None, 40),
    ];
    for (number, (frame, caller, cpu, task, count)) in (1..).zip(leaves) {
        b.frames.push(frame);
        b.stacks.push(Stack::new(number, caller));
        b.samples.extend((0..count).map(|time| Sample::new(time, cpu, 0, number, task)));
    }

    let totals = b.totals.get_or_insert_default();
    (totals.duration_ns, totals.running_ns) = (1_250_000_000, 1_900_000_000);
    (totals.idle_ns, totals.vmm_ns) = (500_000_000, 100_000_000);
    let mut event = EventTotals::default();
    (event.count, event.idle, event.lost) = (2_000_000_000, 498, 3);
    totals.events = vec![event];
    b.end = Some(End::new(0, "the command exited"));
    b
}

fn file(batches: &[Batch]) -> Vec<u8> {
    let mut file = Vec::new();
    let mut writer = Writer::new(&mut file).unwrap();
    batches.iter().for_each(|batch| writer.write(batch).unwrap());
    file
}

/// The workload, changed by `edit` and read from a file.
fn profile(edit: impl FnOnce(&mut Batch)) -> Profile {
    let mut batch = workload();
    edit(&mut batch);
    Profile::read(file(&[batch]).as_slice()).unwrap()
}

fn report(format: Format, profile: &Profile, edit: impl FnOnce(&mut View)) -> String {
    let (mut view, mut out) = (View::default(), Vec::new());
    edit(&mut view);
    format.write(profile, &view, &mut out).unwrap();
    String::from_utf8(out).unwrap()
}

fn table(edit: impl FnOnce(&mut Batch)) -> String {
    report(Format::Table, &profile(edit), |_| {})
}

fn parsed(profile: &Profile, edit: impl FnOnce(&mut View)) -> Value {
    serde_json::from_str(&report(Format::Json, profile, edit)).unwrap()
}

/// One key of every row.
fn column(report: &Value, key: &str) -> Value {
    report["rows"].as_array().unwrap().iter().map(|row| row[key].clone()).collect()
}

#[test]
fn the_table_says_what_was_measured_and_ranks_the_symbols() {
    let expected = "\
kernel   bzImage on 2 vCPUs
command  sh -c 'dd | wc'
time     1.250 s: 76.0% running, 20.0% idle, 4.0% in the VMM
event    cycles (timer, every 1.003 ms): 2,000 samples, 498 idle, 3 lost

 share  samples  symbol          object          mode
60.00%    1,200  clear_page      vmlinux         kernel
15.00%      300  [unknown]       -               user
 7.50%      150  show            vmlinux         kernel
 7.50%      150  show            vmlinux         kernel
 5.00%      100  [vmm]           -               vmm
 3.00%       60  [decompressor]  [decompressor]  kernel
 2.00%       40  [unknown]       vmlinux         kernel
";
    assert_eq!(table(|_| {}), expected);
}

#[test]
fn the_table_accounts_for_what_the_limit_and_the_filters_hide() {
    let table = report(Format::Table, &profile(|_| {}), |view| {
        (view.by, view.limit) = (vec![Key::Address, Key::Cpu], Some(2));
        view.filter.kernel_only = true;
    });
    let expected = "
 share  samples  cpu  address             symbol           object   mode
50.00%    1,000    0  0xffffffff81200110  clear_page+0x10  vmlinux  kernel
10.00%      200    1  0xffffffff81200120  clear_page+0x20  vmlinux  kernel
... and 4 more rows with 400 samples (20.00%)
The filters leave out 400 samples (20.00%).
";
    assert!(table.ends_with(expected), "{table}");
}

#[test]
fn the_heading_tells_of_unusual_runs() {
    let boot = |status| {
        table(|b| {
            b.run.as_mut().unwrap().boot_only = true;
            b.end = Some(End::new(status, "the guest panicked"));
        })
    };
    assert!(boot(0).contains("time to init  1.250 s"));
    assert!(!boot(123).contains("time to init"));
    assert!(boot(123).contains("the guest panicked (status 123)"));
    assert!(table(|b| b.run.as_mut().unwrap().set_accel(Accel::Emulated)).contains("emulated"));
    assert!(table(|b| b.totals.as_mut().unwrap().events[0].throttled = 5).contains("5 throttled"));
    assert!(table(|b| b.end = None).contains("cut short"));
    assert!(table(|b| b.symbols.clear()).contains("--symbols"));
    assert!(table(|b| b.samples.clear()).contains("\n\nNo samples: "));

    let damaged = [file(&[workload()]), vec![0xff; 12]].concat();
    let damaged = Profile::read(damaged.as_slice()).unwrap();
    assert!(report(Format::Table, &damaged, |_| {}).contains("damaged at byte"));
}

#[test]
fn json_has_the_documented_keys() {
    let expected = json!({
        "samples": 2000, "idle": 498, "lost": 3, "throttled": 0, "duration_ns": 1_250_000_000,
        "running_ns": 1_900_000_000, "idle_ns": 500_000_000, "vmm_ns": 100_000_000,
        "waiting_ns": 0, "sampling_ns": 0, "accel": "kvm", "complete": true, "tree": null,
        "troubles": [],
        "method": null, "kernel_stacks": null, "kernel_stacks_cut": null,
        "user_stacks": null, "user_stacks_cut": null,
        "events": [{"name": "cycles", "source": "timer", "count": 2_000_000_000, "unit": "ns",
                    "period": 1_003_009, "multiplexed": null, "partial": false,
                    "samples": 2000, "periods": 2000}],
        "rows": [{"event": "cycles", "samples": 1200, "periods": 1200, "percent": 60.0,
                  "symbol": "clear_page", "object": "vmlinux", "mode": "kernel", "address": null, "cpu": null,
                  "pid": null, "tid": null, "comm": null, "file": null, "line": null,
                  "data": null, "state": null, "wait": null, "total": null,
                  "total_percent": null}],
            "functions": null,
    });
    assert_eq!(parsed(&profile(|_| {}), |view| view.limit = Some(1)), expected);
}

#[test]
fn each_key_and_filter_divides_the_samples() {
    let profile = profile(|_| {});
    let by = |key: Key| {
        let report = parsed(&profile, |view| view.by = vec![key]);
        json!([column(&report, key.name()), column(&report, "samples")])
    };
    assert_eq!(by(Key::Cpu), json!([[0, 1], [1500, 500]]));
    assert_eq!(by(Key::Pid), json!([[7, 9, null], [1200, 600, 200]]));
    assert_eq!(by(Key::Tid), json!([[7, 9, null, 8], [1000, 600, 200, 200]]));
    assert_eq!(by(Key::Comm), json!([["dd", "wc", null], [1200, 600, 200]]));
    let objects = json!(["vmlinux", null, null, "[decompressor]"]);
    assert_eq!(by(Key::Object), json!([objects, [1540, 300, 100, 60]]));
    assert_eq!(by(Key::Address)[0][0], "0xffffffff81200110");

    let kept = |edit: fn(&mut View)| column(&parsed(&profile, edit), "samples");
    assert_eq!(kept(|view| view.filter.kernel_only = true), json!([1200, 150, 150, 60, 40]));
    assert_eq!(kept(|view| view.filter.cpu = Some(1)), json!([300, 200]));
    assert_eq!(kept(|view| view.filter.pid = Some(7)), json!([1200]));
    assert_eq!(kept(|view| view.filter.comm = Some("wc".into())), json!([300, 150, 150]));
}

#[test]
fn tprofs_flags_merge_only_what_they_name() {
    let merge = |cpus, threads, processes, addresses| Merge { cpus, threads, processes, addresses };
    assert_eq!(merge(true, false, false, false).keys(), [Key::Address, Key::Pid, Key::Tid]);
    assert_eq!(merge(false, true, false, true).keys(), [Key::Symbol, Key::Cpu, Key::Pid]);
    assert_eq!(merge(true, true, true, true).keys(), View::default().by);
}

#[test]
fn folded_stacks_run_from_task_to_leaf() {
    let expected = "\
dd;vfs_read_[k];clear_page_[k] 1200
wc;[unknown] 300
wc;show_[k] 300
[vmm] 100
[decompressor]_[k] 60
[vmlinux]_[k] 40
";
    assert_eq!(report(Format::Folded, &profile(|_| {}), |_| {}), expected);
}

#[test]
fn events_are_never_added_together() {
    let profile = profile(|b| {
        b.events.push(Event::new("branches", Source::Hardware, 10_000, "events"));
        b.samples.push(Sample::new(0, 0, 1, 4, None));
    });
    let top = |format| report(format, &profile, |view| view.limit = Some(1));
    assert_eq!(column(&parsed(&profile, |v| v.limit = Some(1)), "percent"), json!([60.0, 100.0]));
    assert!(top(Format::Table).contains("branches (hardware, every 10,000 events): 1 sample\n"));
    assert!(top(Format::Folded).ends_with("_[k] 1200\nbranches;show_[k] 1\n"));
}

#[test]
fn batches_fed_one_by_one_add_up_and_names_may_come_last() {
    let (mut first, mut second) = (workload(), Batch::default());
    second.samples = first.samples.split_off(700);
    second.symbols = std::mem::take(&mut first.symbols);
    let mut live = Profile::default();
    assert!(live.add(second.clone()).is_err());
    live.add(first).unwrap();
    assert_eq!(column(&parsed(&live, |_| {}), "symbol"), json!(["[unknown]"]));
    live.add(second).unwrap();
    assert_eq!(report(Format::Table, &live, |_| {}), table(|_| {}));
}

#[test]
fn a_symbol_file_of_the_same_build_names_what_had_no_name() {
    let mut profile = profile(|b| {
        b.symbols.retain(|symbol| symbol.name == "show");
        b.objects[0].landmarks = vec![Symbol::new(0, TEXT + 0x100, 0, "clear_page")];
    });
    let folder = tempfile::tempdir().unwrap();
    let map = |clear_page: u64| {
        let names = [(0, "vfs_read"), (clear_page, "clear_page"), (0x200, "alias"), (0x210, "end")];
        let lines = names.map(|(offset, name)| format!("{:x} T {name}\n", TEXT + offset));
        let path = folder.path().join("System.map");
        std::fs::write(&path, lines.concat()).unwrap();
        [path]
    };
    let error = profile.add_symbols(&map(0x108)).unwrap_err();
    assert!(error.to_string().contains("another build"), "{error}");
    profile.add_symbols(&map(0x100)).unwrap();
    let folded = report(Format::Folded, &profile, |_| {});
    assert!(folded.starts_with("dd;vfs_read_[k];clear_page_[k] 1200\n"), "{folded}");
    assert!(folded.contains("wc;show_[k] 300\n"), "{folded}");
}

#[test]
fn hostile_names_stay_text() {
    let name = "#a\x1b[2J\u{9b}\x7f\r\n;\"\u{202e}\u{2066}\u{2028}<script> 12";
    let hostile = profile(|b| {
        let run = b.run.as_mut().unwrap();
        (run.kernel, run.command) = (name.into(), vec![name.into()]);
        (b.events[0].name, b.objects[0].name) = (name.into(), name.into());
        (b.symbols[1].name, b.tasks[0].comm) = (name.into(), name.into());
        b.tasks[1].comm = name.into();
    });
    let by = |view: &mut View| view.by = vec![Key::Symbol, Key::Comm];
    for format in [Format::Table, Format::Json, Format::Folded, Format::Csv] {
        let text = report(format, &hostile, by);
        assert!(text.chars().all(|c| matches!(c, '\n' | ' '..='~')), "{text:?}");
        assert_eq!(text.lines().count(), report(format, &profile(|_| {}), by).lines().count());
    }
    assert_eq!(parsed(&hostile, by)["rows"][0]["symbol"], name);
    let folded = report(Format::Folded, &hostile, |view| view.limit = Some(1));
    assert_eq!((folded.matches(';').count(), folded.matches(' ').count()), (2, 1));
    assert!(!folded.starts_with('#'));
}

#[test]
fn extreme_values_give_a_short_report() {
    let profile = profile(|b| {
        b.symbols[1] = Symbol::new(0, 0, u64::MAX, "é".repeat(1 << 20));
        b.symbols.push(Symbol::new(0, u64::MAX, u64::MAX, ""));
        b.events[0].period = u64::MAX;
        let totals = b.totals.as_mut().unwrap();
        (totals.duration_ns, totals.running_ns, totals.idle_ns) = (u64::MAX, u64::MAX, u64::MAX);
    });
    assert!(report(Format::Svg, &profile, |_| {}).len() < 32768);
    for format in [Format::Table, Format::Json, Format::Folded, Format::Csv] {
        assert!(report(format, &profile, |_| {}).len() < 8192);
        assert!(report(format, &Profile::default(), |_| {}).len() < 512);
    }
}

#[test]
fn an_address_is_named_by_the_last_starting_symbol_that_holds_it() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let symbol = |n| Symbol::new(rng.u32(..2), rng.u64(..64), rng.u64(..24), format!("f{n}"));
        let symbols: Vec<_> = (0..12).map(symbol).collect();
        let profile = profile(|b| {
            b.objects[1] = Object::new("other", ObjectKind::Kernel);
            b.mappings = vec![Mapping::new(0, 0), Mapping::new(1, 100)];
            b.symbols = symbols.clone();
            b.frames = (0..200).map(|n| Frame::new(n.into(), Some(n / 100), Mode::User)).collect();
            b.stacks = (0..200).map(|n| Stack::new(n, None)).collect();
            b.samples = (0..200).map(|n| Sample::new(0, 0, 0, n, None)).collect();
        });
        let report = parsed(&profile, |view| view.by = vec![Key::Address]);
        let rows = report["rows"].as_array().unwrap();
        assert_eq!(rows.len(), 200);
        for row in rows {
            let n = u64::from_str_radix(&row["address"].as_str().unwrap()[2..], 16).unwrap();
            let holders = (symbols.iter().filter(|s| u64::from(s.object) == n / 100))
                .filter(|s| (s.start..s.start + s.size).contains(&(n % 100)));
            let expected = holders.max_by_key(|s| s.start).map_or("[unknown]", |s| &s.name);
            assert_eq!(row["symbol"], expected);
        }
    }
}

#[test]
fn any_batch_that_is_accepted_can_be_reported() {
    let mut small = workload();
    small.samples.dedup_by_key(|sample| sample.stack);
    let bytes = small.to_bytes();
    let mut rng = fastrand::Rng::with_seed(2);
    let mut accepted = 0;
    for _ in 0..3000 {
        let mut spoilt = bytes.clone();
        spoilt[rng.usize(..bytes.len())] = if rng.bool() { rng.u8(..) } else { rng.u8(..10) };
        let mut profile = Profile::default();
        if Batch::from_bytes(&spoilt).and_then(|batch| profile.add(batch)).is_err() {
            continue;
        }
        accepted += 1;
        let by: Vec<_> = Key::ALL.iter().copied().filter(|_| rng.bool()).collect();
        report(Format::Table, &profile, |view| view.by = by.clone());
        let direction = if rng.bool() { Direction::Callers } else { Direction::Callees };
        report(Format::Table, &profile, |it| it.focus = Some(Focus::new(direction, "vfs_read")));
        report(Format::Svg, &profile, |_| {});
        let json = parsed(&profile, |view| view.by = by);
        let rows = json["rows"].as_array().unwrap();
        let in_rows: u64 = rows.iter().map(|row| row["samples"].as_u64().unwrap()).sum();
        let count = |line: &str| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap();
        let in_stacks: u64 = report(Format::Folded, &profile, |_| {}).lines().map(count).sum();
        assert_eq!((json["samples"].as_u64(), in_stacks), (Some(in_rows), in_rows));
    }
    assert!(accepted > 500, "{accepted}");
}
