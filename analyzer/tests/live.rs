//! The live view, on batches whose sums are plain to see.

use tprof_analyzer::{LiveProfile, LiveView};
use tprof_profile::{
    Batch, Event, EventTotals, Frame, Mapping, Mode, Object, ObjectKind, Run, Sample, Source,
    Stack, Symbol, Totals,
};

const KERNEL: u32 = 0;
const USER: u32 = 1;

/// Two vCPUs, a kernel function called `name`, and user code with no name.
fn begin(name: &str) -> LiveProfile {
    let mut batch = Batch::default();
    batch.run.get_or_insert_with(Run::default).cpus = 2;
    batch.events = vec![Event::new("cycles", Source::Hardware, 100, "events")];
    batch.objects = vec![Object::new("vmlinux", ObjectKind::Kernel)];
    batch.mappings = vec![Mapping::new(0, 0)];
    batch.symbols = vec![Symbol::new(0, 0x1000, 16, name)];
    batch.frames = vec![Frame::new(0x1000, Some(0), Mode::Kernel), Frame::new(8, None, Mode::User)];
    batch.stacks = vec![Stack::new(KERNEL, None), Stack::new(USER, None)];
    let mut live = LiveProfile::default();
    live.add(batch).unwrap();
    live
}

/// An interval with these samples, as vCPU and stack, at whose end the counters read `per_cpu`.
fn interval(live: &mut LiveProfile, samples: &[(u32, u32)], per_cpu: [u64; 2]) {
    let mut batch = Batch::default();
    batch.samples = samples.iter().map(|&(cpu, at)| Sample::new(0, cpu, 0, at, None)).collect();
    let mut totals = EventTotals::default();
    (totals.count, totals.per_cpu) = (per_cpu.iter().sum(), per_cpu.into());
    batch.totals.get_or_insert_with(Totals::default).events.push(totals);
    live.add(batch).unwrap();
    live.end_interval();
}

fn table(live: &LiveProfile, view: LiveView, width: usize) -> Vec<String> {
    let words = |line: &String| line.split_whitespace().collect::<Vec<_>>().join(" ");
    live.snapshot(view, width, 10).tables[0].iter().map(words).collect()
}

#[test]
fn an_interval_stands_alone_unless_it_is_accumulated() {
    let (mut live, mut view) = (begin("hot"), LiveView::default());
    view.counters = true;
    interval(&mut live, &[(0, KERNEL), (0, KERNEL), (1, USER)], [200, 100]);
    interval(&mut live, &[(1, KERNEL)], [230, 200]);
    assert_eq!(table(&live, view, 80)[1..], ["100.00% 1 hot vmlinux - 1"]);
    let counter = live.snapshot(view, 80, 10).heading.pop().unwrap();
    assert_eq!(counter, "  counter +130 events, cpu0 +30 events, cpu1 +100 events");

    view.accumulate = true;
    let rows = ["75.00% 3 hot vmlinux 2 1", "25.00% 1 [unknown] - - 1"];
    assert_eq!(table(&live, view, 80)[1..], rows);
    view.kernel_only = true;
    assert_eq!(table(&live, view, 80)[1..], rows[..1]);

    live.clear();
    assert_eq!(table(&live, view, 80).len(), 1);
}

#[test]
fn vcpus_get_columns_as_far_as_they_fit() {
    let mut live = begin("hot");
    interval(&mut live, &[(0, KERNEL)], [0, 0]);
    // Columns of 7, 7, 6, 7, 4 and 4 cells, two apart.
    for (width, last) in [(45, "cpu1"), (44, "cpu0"), (39, "cpu0"), (38, "object"), (0, "object")] {
        assert!(table(&live, LiveView::default(), width)[0].ends_with(last), "{width}");
    }
}

#[test]
fn a_hostile_name_stays_text() {
    let mut live = begin("a\x1b[2J\nb\u{202e}");
    interval(&mut live, &[(0, KERNEL)], [0, 0]);
    assert_eq!(table(&live, LiveView::default(), 0)[1], r"100.00% 1 a\u{1b}[2J\nb\u{202e} vmlinux");
}
