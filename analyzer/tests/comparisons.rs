//! Reports that set events, times or profiles side by side, and the formats that draw them.

use serde_json::{Value, json};
use tprof_analyzer::{
    BadTimeRange, Comparison, Direction, Focus, Format, Key, LiveProfile, LiveView, Profile,
    TimeRange, View,
};
use tprof_profile::*;

const MS: u64 = 1_000_000;

/// A kernel moved by `slide`, whose `functions` have so many samples each, a millisecond apart and
/// in this order. The task `dd` runs them all, through the user function `main`.
fn kernel(slide: u64, functions: &[(&str, u64)]) -> Batch {
    let mut b = Batch::default();
    let run = b.run.get_or_insert_default();
    (run.cpus, run.kernel) = (1, "bzImage".into());
    b.events = vec![Event::new("cycles", Source::Timer, MS, "ns")];
    b.objects =
        vec![Object::new("vmlinux", ObjectKind::Kernel), Object::new("/bin/dd", ObjectKind::User)];
    b.mappings = vec![Mapping::new(0, slide), Mapping::new(1, 0)];
    b.tasks = vec![Task::new(7, 7, "dd")];
    b.symbols = vec![Symbol::new(1, 0, 16, "main")];
    b.frames = vec![Frame::new(0, Some(1), Mode::User)];
    b.stacks = vec![Stack::new(0, None)];
    let mut times = (5000..).map(|ms| ms * MS);
    for (number, &(name, samples)) in (1..).zip(functions) {
        let start = u64::from(number) * 0x100;
        b.symbols.push(Symbol::new(0, start, 0x100, name));
        b.frames.push(Frame::new(start + slide, Some(0), Mode::Kernel));
        b.stacks.push(Stack::new(number, Some(0)));
        let times = (0..samples).zip(&mut times);
        b.samples.extend(times.map(|(_, time)| Sample::new(time, 0, 0, number, Some(0))));
    }
    b.end = Some(End::new(0, "the command exited"));
    b
}

fn read(batch: &Batch, range: &str) -> Profile {
    let mut file = Vec::new();
    Writer::new(&mut file).unwrap().write(batch).unwrap();
    Profile::read_within(file.as_slice(), range.parse().unwrap()).unwrap()
}

fn report(format: Format, profile: &Profile, edit: impl FnOnce(&mut View)) -> String {
    let (mut view, mut out) = (View::default(), Vec::new());
    edit(&mut view);
    format.write(profile, &view, &mut out).unwrap();
    String::from_utf8(out).unwrap()
}

fn diff(format: Format, old: &Batch, new: &Batch, edit: impl FnOnce(&mut View)) -> String {
    let (mut view, mut out) = (View::default(), Vec::new());
    edit(&mut view);
    Comparison::new(&read(old, ".."), &read(new, ".."), &view).write(format, &mut out).unwrap();
    String::from_utf8(out).unwrap()
}

/// These keys of every row of a JSON report.
fn columns(report: &str, keys: &[&str]) -> Value {
    let report: Value = serde_json::from_str(report).unwrap();
    let row = |row: &Value| keys.iter().map(|key| row[key].clone()).collect::<Value>();
    report["rows"].as_array().unwrap().iter().map(row).collect()
}

/// The red and blue of the box with this title.
fn colour(svg: &str, title: &str) -> (u8, u8) {
    let (_, rest) = svg.split_once(&format!("<title>{title}</title>")).expect(title);
    let rgb = rest.split_once("rgb(").unwrap().1.split_once(')').unwrap().0;
    let parts: Vec<u8> = rgb.split(',').map(|part| part.parse().unwrap()).collect();
    (parts[0], parts[2])
}

fn multiplexed(part: f64) -> EventTotals {
    let mut totals = EventTotals::default();
    totals.multiplexed = Some(part);
    totals
}

fn two_events() -> Profile {
    let mut b = kernel(0, &[("a", 60), ("b", 30), ("c", 10)]);
    b.events.push(Event::new("misses:k", Source::Hardware, 500, "events"));
    b.samples.extend([2, 3, 3, 3].map(|stack| Sample::new(0, 0, 1, stack, None)));
    b.totals.get_or_insert_default().events = vec![EventTotals::default(), multiplexed(0.25)];
    read(&b, "..")
}

#[test]
fn events_share_one_table() {
    let expected = "\
event   misses:k (hardware, every 500 events): 4 samples; multiplexed: sampled 25.0% of the time

cycles  samples  misses:k  samples  symbol  object   mode
60.00%       60         -        -  a       vmlinux  kernel
30.00%       30    25.00%        1  b       vmlinux  kernel
... and 1 more row with 10 samples of cycles (10.00%), 3 samples of misses:k (75.00%)
";
    let table = report(Format::Table, &two_events(), |view| view.limit = Some(2));
    assert!(table.ends_with(expected), "{table}");
    assert!(report(Format::Json, &two_events(), |_| {}).contains(r#""multiplexed":0.25"#));
}

#[test]
fn an_event_is_chosen_by_name() {
    let only =
        |format| report(format, &two_events(), |it| it.filter.events = vec!["MISSES".into()]);
    assert_eq!(
        columns(&only(Format::Json), &["symbol", "percent"]),
        json!([["c", 75.], ["b", 25.]])
    );
    assert_eq!(only(Format::Folded), "main;c_[k] 3\nmain;b_[k] 1\n");
    assert!(only(Format::Svg).contains("all (4 samples"));
    assert!(!only(Format::Table).contains("cycles"));
    let error = two_events().check_events(&["branches".into()]).unwrap_err().to_string();
    assert!(error.contains("`branches`") && error.ends_with("cycles, misses:k"), "{error}");
}

#[test]
fn a_time_range_counts_from_the_first_sample_and_excludes_its_end() {
    let batch = kernel(0, &[("a", 100), ("b", 100)]);
    let within = |format, range| report(format, &read(&batch, range), |_| {});
    let rows = |range| columns(&within(Format::Json, range), &["symbol", "samples"]);
    assert_eq!(rows("0.07..0.11"), json!([["a", 30], ["b", 10]]));
    assert_eq!(rows("..0.1"), json!([["a", 100]]));
    assert_eq!(rows("0.15s.."), json!([["b", 50]]));
    assert!(within(Format::Table, "0.15..").contains("leaves out 150 samples"));
    assert!(within(Format::Table, "9..").contains("none lie in that range"));
    for text in ["", "1", "a..b", "-1..2", "1...5", "nan..", "..1e99"] {
        assert_eq!(text.parse::<TimeRange>(), Err(BadTimeRange::Syntax), "{text}");
    }
    assert_eq!("2..1".parse::<TimeRange>(), Err(BadTimeRange::Empty));
}

#[test]
fn an_exit_is_named_by_its_reason_above_the_guests_stack() {
    for (mode, leaf) in [(Mode::Vmm, ""), (Mode::Kernel, "_[k]")] {
        let mut b = kernel(0, &[("putc", 0)]);
        b.events = vec![Event::new("exits", Source::Software, 1, "exits")];
        b.objects.push(Object::new("[exit: out 0x3f8]", ObjectKind::Label));
        b.mappings.push(Mapping::new(2, 0));
        b.frames.push(Frame::new(0, Some(2), mode));
        b.stacks.push(Stack::new(2, Some(1)));
        b.samples = vec![Sample::new(0, 0, 0, 2, None)];
        let shown = |format| report(format, &read(&b, ".."), |_| {});
        assert_eq!(shown(Format::Folded), format!("main;putc_[k];[exit: out 0x3f8]{leaf} 1\n"));
        assert!(shown(Format::Table).contains("exits (software, every 1 exit)"));
    }
}

#[test]
fn a_flame_graph_says_what_was_measured_and_tells_kernel_from_user() {
    let mut b = kernel(0, &[("a", 75), ("a.b", 25)]);
    b.run.as_mut().unwrap().set_accel(Accel::Emulated);
    let svg = report(Format::Svg, &read(&b, ".."), |_| {});
    assert!(svg.contains("cycles (timer, every 1.000 ms): 100 samples on an emulated host"));
    assert!(matches!(colour(&svg, "a (75 samples, 75.00%)"), (red, blue) if red > blue));
    assert!(matches!(colour(&svg, "main (100 samples, 100.00%)"), (red, blue) if red < blue));
    assert!(report(Format::Svg, &read(&b, "9.."), |_| {}).contains("No samples"));
}

#[test]
fn a_box_too_narrow_to_draw_counts_for_its_caller() {
    let svg = report(Format::Svg, &read(&kernel(0, &[("a", 19_999), ("rare", 1)]), ".."), |_| {});
    assert!(svg.contains("main (20,000 samples") && !svg.contains("rare ("));
}

#[test]
fn csv_has_a_record_for_each_row() {
    let expected = "\
event,samples,percent,symbol,object,mode,address,file,line,cpu,pid,tid,comm
cycles,3,75.0000,\"f<a, b>\",vmlinux,kernel,,,,,7,,dd
cycles,1,25.0000,g,vmlinux,kernel,,,,,7,,dd
";
    let profile = read(&kernel(0, &[("f<a, b>", 3), ("g", 1)]), "..");
    assert_eq!(report(Format::Csv, &profile, |view| view.by.push(Key::Task)), expected);
}

#[test]
fn a_diff_matches_by_name_and_ranks_by_absolute_change() {
    let mut old = kernel(0x20_0000, &[("a.isra.0", 100), ("b", 400), ("c", 100), ("gone", 50)]);
    old.objects[0].name = "kernel.old".into();
    let new = kernel(0x80_0000, &[("c", 110), ("b", 100), ("a", 250), ("a.cold", 50), ("d", 9)]);
    let expected = "
total 650.00 ms (650 samples) -> 519.00 ms (519 samples): -131.00 ms, -20.2%

    change  percent        old        new  symbol  object   mode
-300.00 ms   -75.0%  400.00 ms  100.00 ms  b       vmlinux  kernel
+200.00 ms  +200.0%  100.00 ms  300.00 ms  a       vmlinux  kernel
 -50.00 ms  -100.0%   50.00 ms    0.00 ms  gone    vmlinux  kernel
~+10.00 ms   +10.0%  100.00 ms  110.00 ms  c       vmlinux  kernel
... and 1 more row with +9.00 ms
";
    let table = diff(Format::Table, &old, &new, |view| view.limit = Some(4));
    assert!(table.contains(expected) && !table.contains("warning"), "{table}");
    // 3 * sqrt(100 + 300) ms of noise.
    let record = "\ncycles,ns,100,300,100000000,300000000,200000000,200.0000,60000000,false,,a,";
    assert!(diff(Format::Csv, &old, &new, |_| {}).contains(record));

    // 200 and -300 of the new profile's 519.
    let svg = diff(Format::Svg, &old, &new, |_| {});
    assert!(matches!(colour(&svg, "a (300 samples, 57.80%; +38.54%)"), (red, blue) if red > blue));
    assert!(matches!(colour(&svg, "b (100 samples, 19.27%; -57.80%)"), (red, blue) if red < blue));
}

#[test]
fn addresses_are_compared_as_offsets() {
    let (old, new) = (kernel(0x20_0000, &[("a", 1)]), kernel(0, &[("b", 0), ("a", 2)]));
    let report = diff(Format::Json, &old, &new, |view| view.by = vec![Key::Address]);
    assert_eq!(columns(&report, &["offset", "old_samples", "new_samples"]), json!([["0x0", 1, 2]]));
}

#[test]
fn noise_ends_at_three_standard_deviations() {
    let report = diff(Format::Json, &kernel(0, &[]), &kernel(0, &[("a", 10), ("b", 9)]), |_| {});
    assert_eq!(columns(&report, &["within_noise"]), json!([[false], [true]]));
}

#[test]
fn samples_are_weighed_by_period_and_by_time_on_a_counter() {
    let (old, mut new) = (kernel(0, &[("a", 400)]), kernel(0, &[("a", 100)]));
    new.events[0].period = 2 * MS;
    new.totals.get_or_insert_default().events = vec![multiplexed(0.5)];
    assert_eq!(columns(&diff(Format::Json, &old, &new, |_| {}), &["change"]), json!([[0.0]]));
    assert!(diff(Format::Svg, &old, &new, |_| {}).contains("a (100 samples, 100.00%; 0.00%)"));
}

#[test]
fn each_difference_in_measuring_is_warned_of() {
    let warns = |edit: fn(&mut Run, &mut Event), text| {
        let old = kernel(0, &[("a", 1)]);
        let mut new = old.clone();
        edit(new.run.as_mut().unwrap(), &mut new.events[0]);
        let table = diff(Format::Table, &old, &new, |_| {});
        assert!(table.contains(text) && table.contains("vmlinux"), "{table}");
        assert_eq!(table.matches("\nwarning").count(), 1, "{table}");
    };
    warns(|_, event| event.name = "cpu-clock".into(), "cycles -> cpu-clock");
    warns(|_, event| event.set_source(Source::Hardware), "timer -> hardware");
    warns(|_, event| event.period = 2 * MS, "1.000 ms -> every 2.000 ms");
    warns(|run, _| run.set_accel(Accel::Emulated), "kvm -> emulated");
    warns(|run, _| run.cpus = 2, "vCPUs: 1 -> 2");
    warns(|run, _| run.call_graph = true, "call graph: none -> auto");
    warns(|run, _| run.command = vec!["ls".into()], "command: none -> ls");
}

#[test]
fn times_are_not_subtracted_from_counts() {
    let (old, mut new) = (kernel(0, &[("a", 5)]), kernel(0, &[("a", 7)]));
    new.events[0].unit = "events".into();
    let report = diff(Format::Json, &old, &new, |_| {});
    assert_eq!(columns(&report, &["change"]), json!([[2.0]]));
    assert!(report.contains("bare samples"));
}

#[test]
fn hostile_names_stay_text_in_pictures_sheets_and_diffs() {
    for start in ["=", "+", "-", "@", " =", "\t=", "# "] {
        let name = format!("{start}1<script>alert(1)</script>;=2\"'&\n\x1b[2J\u{ffff}]]>--> 12");
        let mut b = kernel(0, &[(&name, 20)]);
        let run = b.run.as_mut().unwrap();
        (run.kernel, run.command) = (name.clone(), vec![name.clone()]);
        (b.events[0].name, b.events[0].unit) = (name.clone(), name.clone());
        (b.objects[0].name, b.tasks[0].comm) = (name.clone(), name.clone());
        let mut old = b.clone();
        old.run.as_mut().unwrap().command.clear();

        let by = |view: &mut View| view.by.push(Key::Comm);
        for &format in Comparison::FORMATS {
            for text in [report(format, &read(&b, ".."), by), diff(format, &old, &b, by)] {
                assert!(!text.contains(['\x1b', '\u{ffff}']) && !text.contains("&\n\\"), "{text}");
                match format {
                    Format::Svg => {
                        assert_eq!(text.matches("<script").count(), 1, "inferno's own");
                        assert_eq!(text.matches(" (20 samples, 100").count(), 4);
                    }
                    Format::Csv => assert_holds_no_formula(&text),
                    Format::Json => assert_eq!(columns(&text, &["symbol"]), json!([[name]])),
                    _ => assert!(text.contains(r"&\n\u{1b}[2J")),
                }
            }
        }
    }
}

fn assert_holds_no_formula(text: &str) {
    let records: Vec<_> = csv::Reader::from_reader(text.as_bytes()).into_records().collect();
    assert_eq!((records.len(), text.lines().count()), (1, 2));
    for cell in records[0].as_ref().unwrap().iter().flat_map(|cell| cell.split(';')) {
        assert!(!cell.trim().starts_with(['=', '+', '-', '@']), "{cell}");
    }
}

/// 100 ms in each of two functions. `dear` was sampled only every 10 ms.
fn throttled() -> Batch {
    let mut batch = kernel(0, &[("cheap", 100), ("dear", 10)]);
    batch.samples[100..].iter_mut().for_each(|sample| sample.periods = Some(10));
    let totals = &mut batch.totals.get_or_insert_default().events;
    totals.resize(1, EventTotals::default());
    totals[0].throttled = 90;
    batch
}

#[test]
fn every_report_gives_a_throttled_sample_the_weight_of_its_interval() {
    let profile = read(&throttled(), "..");
    let of = |format| report(format, &profile, |_| {});
    assert_eq!(
        columns(&of(Format::Json), &["symbol", "samples", "periods", "percent"]),
        json!([["cheap", 100, 100, 50.0], ["dear", 10, 100, 50.0]])
    );
    for (format, text) in [
        (Format::Table, "110 samples, 90 throttled (rate lowered to every 1.818 ms)"),
        (Format::Table, "50.00%       10  dear"),
        (Format::Csv, "cycles,10,50.0000,dear"),
        (Format::Folded, "dd;main;dear_[k] 100\n"),
        (Format::Svg, "dear (100 periods, 50.00%)"),
        (Format::Svg, ": 110 samples"),
    ] {
        assert!(of(format).contains(text), "{text}: {}", of(format));
    }
    let focus = |view: &mut View| view.focus = Some(Focus::new(Direction::Callees, "main"));
    let tree = report(Format::Table, &profile, focus);
    assert!(tree.contains("50.00%  50.00%       10  vmlinux    dear"), "{tree}");

    let mut live = LiveProfile::default();
    live.add(throttled()).unwrap();
    let table = live.snapshot(LiveView::default(), 80, 5).tables.concat().join("\n");
    assert!(table.contains("50.00%       10  dear"), "{table}");
}

#[test]
fn a_diff_compares_weights_and_few_heavy_samples_are_noisy() {
    let new = kernel(0, &[("cheap", 160), ("dear", 160)]);
    let changes = diff(Format::Json, &throttled(), &new, |_| {});
    // 60 ms is over 3 sqrt(100 + 160), and under 3 sqrt(10 * 10^2 + 160).
    assert_eq!(
        columns(&changes, &["symbol", "old", "change", "within_noise"]),
        json!([["cheap", 100e6, 60e6, false], ["dear", 100e6, 60e6, true]])
    );
    assert!(!changes.contains("lost or throttled"));
}

#[test]
fn a_diffs_heading_says_how_the_kernels_differ() {
    let run = |release: &str, build: u8, arguments: &str| {
        let mut batch = kernel(0, &[("f", 1)]);
        let run = batch.run.as_mut().unwrap();
        (run.kernel_release, run.kernel_arguments) = (release.into(), arguments.into());
        run.kernel_build_id = vec![build; 20];
        batch
    };
    let old = run("6.1.0", 1, "quiet pti=on");
    for (new, heading) in [
        (run("6.12.0", 2, "quiet pti=on"), "(6.1.0) on 1 vCPU\nnew  bzImage (6.12.0) on 1 vCPU\n"),
        (
            run("6.1.0", 1, "quiet pti=off"),
            "with pti=on\nnew  bzImage (6.1.0) on 1 vCPU, with pti=off\n",
        ),
        (
            run("6.1.0", 2, "quiet pti=on"),
            "010101010101\nnew  bzImage (6.1.0) on 1 vCPU, build 0202",
        ),
    ] {
        let table = diff(Format::Table, &old, &new, |_| {});
        assert!(table.contains(heading), "{table}");
    }
}
