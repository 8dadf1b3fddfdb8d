//! `analyze` and `diff` on files made here: no guest runs.

use libtest_mimic::Trial;
use serde_json::{Value, json};
use tprof_profile::{Batch, End, Event, Frame, Mode, Sample, Source, Stack, Writer};

use crate::support::{Needs, Scratch, assert_has};
use crate::trials;

const TEXT: u64 = 0xffff_ffff_8020_0000;

pub fn tests() -> Vec<Trial> {
    trials![Needs::Nothing;
        the_ending_picks_the_format_and_the_filters_apply,
        diff_reports_and_keeps_its_inputs,
        netbsds_file_is_read_and_nothing_is_invented,
        a_file_of_the_other_kind_is_refused_with_the_cure,
    ]
}

/// A profile with so many samples, a millisecond apart.
fn profile(samples: u64) -> Vec<u8> {
    let mut batch = Batch::default();
    batch.run.get_or_insert_default().cpus = 1;
    batch.events = vec![Event::new("cycles", Source::Timer, 1_000_000, "ns")];
    batch.frames = vec![Frame::new(0x1000, None, Mode::User)];
    batch.stacks = vec![Stack::new(0, None)];
    batch.samples = (0..samples).map(|ms| Sample::new(ms * 1_000_000, 0, 0, 0, None)).collect();
    batch.end = Some(End::new(0, "the guest powered off"));
    let mut file = Vec::new();
    Writer::new(&mut file).unwrap().write(&batch).unwrap();
    file
}

/// Three kernel samples and a user one of counter 0, and a kernel one of counter 2.
fn netbsd() -> Vec<u8> {
    let record = |(flags, pc): (u32, u64)| {
        [[42, 3, 1, flags].map(u32::to_le_bytes).as_flattened(), &pc.to_le_bytes()].concat()
    };
    let samples = [(2 << 24 | 1, TEXT + 0x100), (1, TEXT), (1, TEXT + 8), (1, TEXT), (0, 0x1000)];
    samples.into_iter().flat_map(record).collect()
}

fn the_ending_picks_the_format_and_the_filters_apply() {
    let dir = Scratch::new();
    dir.write("tprof.out", profile(100));
    dir.run("analyze -e cycles --time 0.06.. -o a.svg").expect(0);
    assert_has(&dir.read("a.svg"), "all (40 samples");
    dir.run("analyze --time ..0.01 -o a.csv").expect(0);
    assert_has(&dir.read("a.csv"), "\ncycles,10,100.0000,[unknown],");
    dir.run("analyze -e misses").expect(125).says("it has cycles");
    dir.run("analyze --time 2..1").expect(125).says("must end after");
    dir.run("analyze --by cpu -o a.svg").expect(125).says("--by");
}

fn diff_reports_and_keeps_its_inputs() {
    let dir = Scratch::new();
    dir.write("old", profile(100));
    dir.write("new", profile(300));
    dir.run("diff old new -o old").expect(125).says("is an input");
    dir.run("diff old new -o a.folded").expect(125).says(".svg");
    dir.run("diff old missing").expect(125).says("cannot read missing");
    dir.run("diff old new").expect(0).prints("+200.00 ms, +200.0%");
    dir.run("diff --time ..0.1 old new").expect(0).prints("~+0.00 ms");
}

fn netbsds_file_is_read_and_nothing_is_invented() {
    let dir = Scratch::new();
    let symbols = (0..).zip(["copyout", "pmap_enter", "etext"]);
    let lines = symbols.map(|(number, name)| format!("{:x} T {name}\n", TEXT + number * 0x100));
    dir.write("netbsd", lines.collect::<String>());
    dir.write("tprof.out", netbsd());
    let report = dir.report("--input-format tprof --symbols netbsd --by symbol,cpu,pid,tid");
    let keys = ["event", "samples", "symbol", "mode", "cpu", "pid", "tid"];
    let rows: Value = report.rows().iter().map(|row| json!(keys.map(|key| &row[key]))).collect();
    let expected = json!([
        ["counter0", 3, "copyout", "kernel", 1, 42, 3],
        ["counter0", 1, "[unknown]", "user", 1, 42, 3],
        ["counter2", 1, "pmap_enter", "kernel", 1, 42, 3],
    ]);
    assert_eq!(rows, expected);
    for unknown in ["/duration_ns", "/accel", "/lost", "/events/0/period", "/events/0/count"] {
        assert_eq!(report.0.pointer(unknown), Some(&Value::Null), "{unknown}");
    }

    dir.write("tprof.out", &netbsd()[..3 * 24 + 10]);
    let cut = dir.run("analyze --input-format tprof").expect(0);
    cut.prints("period unknown): 2 samples").prints("10 of 24 bytes");
    dir.run("analyze --input-format tprof --time 1..").expect(125).says("no times");
}

fn a_file_of_the_other_kind_is_refused_with_the_cure() {
    let dir = Scratch::new();
    dir.write("theirs", netbsd());
    dir.write("ours", profile(1));
    dir.write("empty", "");
    dir.run("analyze theirs").expect(125).says("--input-format tprof");
    dir.run("analyze --input-format tprof ours").expect(125).says("leave out --input-format");
    dir.run("analyze --input-format tprof empty").expect(125).says("no whole record");
}
