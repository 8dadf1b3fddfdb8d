//! Weighted samples, call profiles, data addresses and counts by task.

use serde_json::{Value, json};
use tprof_analyzer::{
    Comparison, Counts, Direction, Focus, Format, Key, LiveProfile, LiveView, Profile, TimeRange,
    View,
};
use tprof_profile::*;

const NAMES: [&str; 4] = ["main", "fib", "even", "odd"];

/// A call profile with these stacks, root first, each with its calls and own instructions. The
/// function `NAMES[n]` has 16 bytes at 0x1000 + 16 n, calls from its byte 8, and ran 0x100 higher.
fn call_profile(stacks: &[(&str, u64, u64)]) -> Batch {
    let mut b = Batch::default();
    let run = b.run.get_or_insert_default();
    (run.cpus, run.call_graph) = (1, true);
    b.events =
        ["calls", "instructions"].map(|it| Event::new(it, Source::Exact, 1, "events")).into();
    b.objects = vec![Object::new("kernel", ObjectKind::Kernel)];
    b.mappings = vec![Mapping::new(0, 0x100)];
    b.totals.get_or_insert_default().duration_ns = 5;
    b.end = Some(End::new(0, "done"));
    for (start, name) in (0x1000..).step_by(16).zip(NAMES) {
        b.symbols.push(Symbol::new(0, start, 16, name));
        for (offset, is_return) in [(0, false), (9, true)] {
            let mut frame = Frame::new(start + 0x100 + offset, Some(0), Mode::Kernel);
            frame.is_return = is_return;
            b.frames.push(frame);
        }
    }
    for &(path, calls, instructions) in stacks {
        let mut stack = None;
        let mut names = path.split(' ').peekable();
        while let Some(name) = names.next() {
            let number = (0..).zip(NAMES).find(|it| it.1 == name).unwrap().0;
            b.stacks.push(Stack::new(2 * number + u32::from(names.peek().is_some()), stack));
            stack = Some(u32::try_from(b.stacks.len() - 1).unwrap());
        }
        for (event, weight) in [(0, calls), (1, instructions)] {
            let mut sample = Sample::new(0, 0, event, stack.unwrap(), None);
            sample.weight = Some(weight);
            b.samples.push(sample);
        }
    }
    b
}

/// 12 calls and 200 instructions.
fn workload() -> Batch {
    call_profile(&[
        ("main", 0, 10),
        ("main fib", 1, 20),
        ("main fib fib", 2, 40),
        ("main fib fib fib", 4, 80),
        ("main even", 1, 10),
        ("main even odd", 2, 20),
        ("main even odd even", 2, 20),
    ])
}

fn read(batch: &Batch, range: &str) -> Profile {
    let mut file = Vec::new();
    Writer::new(&mut file).unwrap().write(batch).unwrap();
    Profile::read_timeline(&file[..], range.parse::<TimeRange>().unwrap()).unwrap()
}

fn bytes(format: Format, batch: &Batch, edit: impl FnOnce(&mut View)) -> std::io::Result<Vec<u8>> {
    let (mut view, mut out) = (View::default(), Vec::new());
    edit(&mut view);
    format.write(&read(batch, ".."), &view, &mut out).map(|()| out)
}

fn text(format: Format, batch: &Batch, edit: impl FnOnce(&mut View)) -> String {
    String::from_utf8(bytes(format, batch, edit).unwrap()).unwrap()
}

fn parsed(format: Format, batch: &Batch, edit: impl FnOnce(&mut View)) -> Value {
    serde_json::from_str(&text(format, batch, edit)).unwrap()
}

fn pick(rows: &Value, keys: &[&str]) -> Value {
    let values = |row: &Value| keys.iter().map(|&key| row[key].clone()).collect::<Value>();
    rows.as_array().unwrap().iter().map(values).collect()
}

#[test]
fn a_weight_is_as_good_as_that_many_samples() {
    let (weighted, mut plain) = (workload(), workload());
    let copies = |it: &Sample| {
        (0..it.weight()).map(|_| Sample::new(0, 0, it.event, it.stack, None)).collect::<Vec<_>>()
    };
    plain.samples = weighted.samples.iter().flat_map(copies).collect();
    for &format in Format::ALL.iter().filter(|it| !it.needs_timeline()) {
        let [weighted, plain] = [&weighted, &plain].map(|it| bytes(format, it, |_| ()).unwrap());
        assert!(weighted == plain, "{format:?}");
    }
    let [shown, expected] = [&weighted, &plain].map(|batch| {
        let mut live = LiveProfile::default();
        live.add(batch.clone()).unwrap();
        live.snapshot(LiveView::default(), 80, 10).tables
    });
    assert_eq!(shown, expected);

    let mut out = Vec::new();
    Format::Table.write(&read(&weighted, "1.."), &View::default(), &mut out).unwrap();
    assert!(String::from_utf8(out).unwrap().contains("leaves out 212 samples"));
}

#[test]
fn the_greatest_weights_neither_overflow_nor_take_long() {
    let batch = call_profile(&[("main fib", 1 << 52, 1 << 52)]);
    for &format in Format::ALL.iter().filter(|&&it| it != Format::Firefox) {
        assert_eq!(bytes(format, &batch, |_| ()).is_ok(), format != Format::Gmon, "{format:?}");
    }
    let timeline = parsed(Format::Firefox, &call_profile(&[("main", 0, 1 << 32)]), |_| ());
    assert_eq!(timeline["threads"][0]["samples"]["weight"], json!([i32::MAX, i32::MAX, 2]));
}

#[test]
fn a_call_profile_is_one_table_in_which_recursion_counts_once() {
    let expected = "\
kernel   on 1 vCPU
event   calls (exact): 12
event   instructions (exact): 200

calls  own   share  total    share  symbol  object  mode
    7  140  70.00%    140   70.00%  fib     kernel  kernel
    3   30  15.00%     50   25.00%  even    kernel  kernel
    2   20  10.00%     40   20.00%  odd     kernel  kernel
    0   10   5.00%    200  100.00%  main    kernel  kernel
";
    assert_eq!(text(Format::Table, &workload(), |_| ()), expected);
    let report = parsed(Format::Json, &workload(), |view| view.limit = Some(2));
    let functions = pick(&report["functions"], &["symbol", "calls", "own", "total"]);
    assert_eq!(functions, json!([["fib", 7, 140, 140], ["even", 3, 30, 50]]));
}

#[test]
fn trees_count_the_calls_on_each_arc() {
    let focus =
        |direction, name| move |view: &mut View| view.focus = Some(Focus::new(direction, name));
    let arcs = |direction, name| {
        let mut rows =
            parsed(Format::Json, &workload(), focus(direction, name))["tree"]["rows"].take();
        let is_arc =
            |row: &Value| row["event"] == "instructions" && row["depth"].as_u64() < Some(2);
        rows.as_array_mut().unwrap().retain(is_arc);
        pick(&rows, &["symbol", "calls", "recursive_calls", "total"])
    };
    let callees = json!([["main", 0, 0, 200], ["fib", 1, 6, 140], ["even", 1, 0, 50]]);
    assert_eq!(arcs(Direction::Callees, "main"), callees);
    assert_eq!(arcs(Direction::Callers, "fib"), json!([["fib", 1, 6, 140], ["main", 1, 0, 140]]));
    let callers = json!([["even", 3, 0, 50], ["main", 1, 0, 50], ["odd", 2, 0, 0]]);
    assert_eq!(arcs(Direction::Callers, "even"), callers);
    let table = text(Format::Table, &workload(), focus(Direction::Callers, "fib"));
    assert!(table.contains("  1+6  70.00%  70.00%           140  kernel  fib\n"), "{table}");
}

#[test]
fn exact_counts_have_no_noise() {
    let [old, new] = [1000, 1001].map(|own| read(&call_profile(&[("main", 0, own)]), ".."));
    let (view, mut out) = (View::default(), Vec::new());
    Comparison::new(&old, &new, &view).write(Format::Json, &mut out).unwrap();
    let rows = serde_json::from_slice::<Value>(&out).unwrap()["rows"].take();
    assert_eq!(pick(&rows, &["change", "noise", "within_noise"]), json!([[1.0, 0.0, false]]));
}

/// The sizes are those of `<sys/gmon_out.h>`, with a tag before each record.
#[test]
fn gmon_has_addresses_of_the_kernels_size_and_arcs_only_if_calls_were_counted() {
    let mut batch = call_profile(&[("main fib", 3, 70_000)]);
    batch.run.as_mut().unwrap().kernel_is_elf32 = true;
    let file = bytes(Format::Gmon, &batch, |_| ()).unwrap();
    let (histogram, arc) = file[20..].split_at(2 * (33 + 512));
    assert_eq!(arc, [1, 0x08, 0x10, 0, 0, 0x10, 0x10, 0, 0, 3, 0, 0, 0]);
    assert_eq!(&histogram[17..33], b"instructions\0\0\0i");
    let bin = |record: &[u8]| u16::from_le_bytes([record[33 + 16], record[33 + 17]]);
    assert_eq!(histogram.chunks(33 + 512).map(bin).collect::<Vec<_>>(), [65_535, 4_465]);

    batch.run.as_mut().unwrap().kernel_is_elf32 = false;
    batch.events[0] = Event::new("cycles", Source::Timer, 1_003_009, "ns");
    let file = bytes(Format::Gmon, &batch, |_| ()).unwrap();
    assert_eq!(file.len(), 20 + 41 + 512);
    assert_eq!(file[41..53], [&997u32.to_le_bytes()[..], b"seconds\0"].concat());
}

#[test]
fn rows_go_by_data_address() {
    let mut batch = call_profile(&[("main", 5, 0), ("fib", 2, 0), ("odd", 1, 0)]);
    let by_data =
        |view: &mut View| (view.by, view.filter.events) = (vec![Key::Data], vec!["calls".into()]);
    assert!(text(Format::Table, &batch, by_data).contains("no sample has a data address"));
    batch.samples[..4].iter_mut().for_each(|sample| sample.data_address = Some(0xabc));
    let rows = pick(&parsed(Format::Json, &batch, by_data)["rows"], &["samples", "data"]);
    assert_eq!(rows, json!([[7, "0xabc"], [1, null]]));
    assert!(text(Format::Table, &batch, by_data).contains("7  0x0000000000000abc\n"));
    assert!(
        text(Format::Csv, &batch, by_data).contains(",data\ncalls,7,87.5000,,,,,,,,,,,0xabc\n")
    );
}

#[test]
fn a_tasks_count_is_its_weights_times_the_period() {
    let mut batch = call_profile(&[("main", 1, 2), ("main", 3, 4), ("main", 5, 0), ("main", 6, 0)]);
    batch.events[1].period = 10;
    batch.totals.as_mut().unwrap().events = vec![EventTotals::default(); 2];
    batch.tasks = vec![Task::new(7, 7, "dd"), Task::new(7, 8, "dd"), Task::new(9, 9, "=\u{202e}")];
    for (task, samples) in (0..3).zip(batch.samples.chunks_mut(2)) {
        samples.iter_mut().for_each(|sample| sample.task = Some(task));
    }
    let [table, json, csv] = [Format::Table, Format::Json, Format::Csv].map(|format| {
        let (mut counts, mut out) = (Counts::by(&[Key::Task]), Vec::new());
        counts.add(&batch);
        counts.write(format, &mut out).unwrap();
        String::from_utf8(out).unwrap()
    });
    let expected = r"
calls  instructions  pid  comm
    6             0    -  -
    5             0    9  =\u{202e}
    4            60    7  dd
";
    assert!(table.ends_with(expected), "{table}");
    assert!(!json.contains('\u{202e}'));
    let tasks = serde_json::from_str::<Value>(&json).unwrap()["tasks"].take();
    assert_eq!(tasks[2]["comm"], "=\u{202e}");
    assert_eq!(pick(&tasks, &["event", "count", "pid"])[5], json!(["instructions", 60, 7]));
    assert!(csv.lines().all(|line| line.split(',').count() == 12), "{csv}");
    assert!(csv.contains("task,1,5,calls,exact,events,,5,,9,,'=\\u{202e}\n"), "{csv}");
}
