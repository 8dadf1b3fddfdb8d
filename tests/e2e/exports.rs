//! Other profilers' formats, as perf, pprof and `callgrind_annotate` themselves read them.

use std::fs::File;

use libtest_mimic::Trial;
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use serde_json::Value;
use tprof_profile::{
    Batch, End, Event, Frame, Lines, Mapping, Mode, Object, ObjectKind, Run, Sample, Source, Stack,
    Symbol, Task, Writer,
};

use crate::support::{Finished, Needs, Scratch, assert_has, finish, kernel_folder};
use crate::trials;

/// Where the host's own kernel has symbols too.
const TEXT: u64 = 0xffff_ffff_8100_0000;
const MODULE: u64 = 0xffff_ffff_c000_0000;
const PROGRAM: u64 = 0x5555_0000_0000;
const HOSTILE: &str = "=<script>;\"a\"\n\u{1b}[2J";
const ESCAPED: &str = r#"=<script>;"a"\n\u{1b}[2J"#;

pub fn tests() -> Vec<Trial> {
    trials![Needs::Nothing;
        perf_and_pprof_agree_with_analyze_on_the_demo,
        perf_gets_each_sample_whole,
        perf_shows_user_functions_as_symbols_and_does_not_warn,
        perf_takes_no_name_from_this_machine,
        an_unnamed_frame_shows_its_object,
        pprof_gets_events_labels_mappings_and_inlined_calls,
        callgrind_annotate_gets_events_objects_and_source_lines,
        firefox_has_a_track_for_each_thread_or_vcpu,
        filters_apply,
        hostile_names_stay_text,
        what_makes_no_sense_is_refused,
    ]
}

/// Its settings and cache of builds are in the home folder, and it prefers a pipe to `perf.data`.
fn perf(dir: &Scratch, words: &str) -> String {
    dir.sh(&format!("HOME=$PWD perf {words} </dev/null"))
}

fn pprof(dir: &Scratch, words: &str) -> String {
    let program = kernel_folder("").with_file_name("pprof");
    assert!(program.is_file(), "{} is missing; run tools/setup --tests", program.display());
    dir.sh(&format!("HOME=$PWD '{}' {words}", program.display()))
}

fn squeezed(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

/// Six samples of two events. Thread 8 of process 7 is `worker`, and its main thread is `name`.
///
/// | ms | vCPU | thread | stack |
/// |---|---|---|---|
/// | 1, 3 | 0 | 7 | `main`, `name`, `inner`, which lies inside `name` and has `inlined` in it |
/// | 2 | 1 | 8 | `first`, in a module |
/// | 4 | 1 | 8 | `second`, in a module at the same address |
/// | 5 | 0 | 7 | unnamed user code |
/// | 6 | 1 | none | unnamed kernel code at the modules' address, for the other event |
fn known_profile(name: &str) -> Batch {
    let mut run = Run::default();
    (run.cpus, run.call_graph) = (2, true);
    let mut batch = Batch::default();
    batch.run = Some(run);
    batch.events = vec![
        Event::new("cycles", Source::Timer, 1_000_000, "ns"),
        Event::new("branches", Source::Hardware, 500, "events"),
    ];
    batch.objects = vec![
        Object::new("vmlinux", ObjectKind::Kernel),
        Object::new("one", ObjectKind::Module),
        Object::new("two", ObjectKind::Module),
        Object::new(format!("/bin/{name}"), ObjectKind::User),
    ];
    batch.objects[3].build_id = vec![0xab; 20];
    batch.mappings =
        (0..).zip([0, MODULE, MODULE, PROGRAM]).map(|(it, bias)| Mapping::new(it, bias)).collect();
    batch.symbols = vec![
        Symbol::new(0, TEXT, 0x100, name),
        Symbol::new(0, TEXT + 0x10, 0x10, "inner"),
        Symbol::new(1, 0, 0x100, "first"),
        Symbol::new(2, 0, 0x100, "second"),
        Symbol::new(3, 0x1000, 0x100, "main"),
    ];
    batch.tasks = vec![Task::new(7, 7, name), Task::new(7, 8, "worker")];
    batch.frames = vec![
        Frame::new(PROGRAM + 0x1010, Some(3), Mode::User),
        Frame::new(TEXT + 0x100, Some(0), Mode::Kernel),
        Frame::new(TEXT + 0x14, Some(0), Mode::Kernel),
        Frame::new(MODULE + 8, Some(1), Mode::Kernel),
        Frame::new(MODULE + 8, Some(2), Mode::Kernel),
        Frame::new(PROGRAM + 0x2000, Some(3), Mode::User),
        Frame::new(MODULE + 8, None, Mode::Kernel),
    ];
    // The call is the function's last instruction.
    batch.frames[1].is_return = true;
    let callers = [None, Some(0), Some(1), None, None, None, None];
    batch.stacks = (0..).zip(callers).map(|(frame, caller)| Stack::new(frame, caller)).collect();
    let source = [(Some("inlined"), Some("a.h"), Some(3)), (Some("inner"), Some("a.c"), Some(40))];
    Lines::default().add(&mut batch, 2, source);
    batch.samples = vec![
        Sample::new(1_000_000, 0, 0, 2, Some(0)),
        Sample::new(3_000_000, 0, 0, 2, Some(0)),
        Sample::new(5_000_000, 0, 0, 5, Some(0)),
        Sample::new(2_000_000, 1, 0, 3, Some(1)),
        Sample::new(4_000_000, 1, 0, 4, Some(1)),
        Sample::new(6_000_000, 1, 1, 6, None),
    ];
    batch.end = Some(End::new(0, "done"));
    batch
}

fn save(dir: &Scratch, batch: &Batch) {
    Writer::new(File::create(dir.path("tprof.out")).unwrap()).unwrap().write(batch).unwrap();
}

fn exported(name: &str, outputs: &[&str]) -> Scratch {
    let dir = Scratch::new();
    save(&dir, &known_profile(name));
    for output in outputs {
        export(&dir, output, "cache");
    }
    dir
}

fn export(dir: &Scratch, output: &str, cache: &str) -> Finished {
    let mut command = dir.vmm(&format!("analyze -o {output}"), &[]);
    finish(command.env("XDG_CACHE_HOME", dir.path(cache)).spawn().unwrap(), b"").expect(0)
}

/// Each track's name, and then its samples' stacks as `function/category` from the root down.
fn tracks(json: &str) -> Vec<String> {
    let document: Value = serde_json::from_str(json).unwrap();
    let at =
        |list: &Value, index: &Value| list[index.to_string().parse::<usize>().unwrap()].clone();
    let track = |thread: &Value| {
        let mut line = thread["name"].as_str().unwrap().to_owned();
        for leaf in thread["samples"]["stack"].as_array().unwrap() {
            let (mut stack, mut path) = (leaf.clone(), String::new());
            while !stack.is_null() {
                let frame = at(&thread["stackTable"]["frame"], &stack);
                let function = at(&thread["frameTable"]["func"], &frame);
                let name = at(&thread["stringArray"], &at(&thread["funcTable"]["name"], &function));
                let category = at(&thread["frameTable"]["category"], &frame);
                let category = &at(&document["meta"]["categories"], &category)["name"];
                path = format!(" {}/{}{path}", name.as_str().unwrap(), category.as_str().unwrap());
                stack = at(&thread["stackTable"]["prefix"], &stack);
            }
            line += &format!(" |{path}");
        }
        line
    };
    document["threads"].as_array().unwrap().iter().map(track).collect()
}

fn perf_and_pprof_agree_with_analyze_on_the_demo() {
    let dir = Scratch::new();
    dir.run("monitor").expect(0);
    for output in ["perf.data", "a.pb.gz", "a.firefox.json"] {
        dir.run(&format!("analyze -o {output}")).expect(0);
    }
    let report = dir.report("");
    let (total, top) = (report.number("samples"), report.top_symbol());
    let hottest = report.samples_in(top);

    let table = perf(&dir, "report --stdio -q --no-children -g none -F sample,sym");
    assert!(squeezed(&table).starts_with(&format!("{hottest} [k] {top} ")), "{table}");
    let counts = table.lines().filter_map(|line| line.split_whitespace().next());
    assert_eq!(counts.map(|count| count.parse::<f64>().unwrap()).sum::<f64>(), total);

    let script = perf(&dir, "script -G -F ip,sym");
    assert_eq!(script.lines().count() as f64, total);
    assert_eq!(script.lines().filter(|line| line.ends_with(top)).count() as f64, hottest);

    let table = pprof(&dir, "-top -noinlines a.pb.gz");
    let (periods, hottest) = (report.periods(|_| true), report.periods_in(top));
    assert_has(&table, &format!(" of {periods} total"));
    let first = squeezed(table.split_once("cum%\n").unwrap().1.lines().next().unwrap());
    assert!(first.starts_with(&format!("{hottest} ")) && first.ends_with(top), "{table}");

    let tracks = tracks(&dir.read("a.firefox.json"));
    assert!(tracks[0].starts_with("vCPU 0 |"));
    assert_eq!(tracks.concat().matches('|').count() as f64, total);
}

fn perf_gets_each_sample_whole() {
    let dir = exported("outer", &["perf.data"]);
    let script = perf(&dir, "script -F comm,pid,tid,cpu,time,period,event,ip,sym,dso");
    let file = dir.sh("ls $PWD/cache/tprof-vmm/perf/*/outer");
    let deep = format!(
        "1000000 timer:cycles: ffffffff81000014 inner (inner) ffffffff810000ff outer (outer) \
         1010 main ({})",
        file.trim()
    );
    let samples: Vec<_> = script.trim().split("\n\n").map(squeezed).collect();
    let expected = [
        &format!("outer 7/7 [000] 0.001000: {deep}"),
        "worker 7/8 [001] 0.002000: 1000000 timer:cycles: ffffffffc0000008 first (first)",
        &format!("outer 7/7 [000] 0.003000: {deep}"),
        "worker 7/8 [001] 0.004000: 1000000 timer:cycles: ffffffffc0000008 second (second)",
        "outer 7/7 [000] 0.005000: 1000000 timer:cycles: 1000000000002000 [unknown] \
         (guest:/bin/outer)",
        "[unknown] -1/-1 [001] 0.006000: 500 branches: ffffffffc0000008 [unknown] ([unknown])",
    ];
    assert_eq!(samples, expected);
    assert_has(&perf(&dir, "script --show-mmap-events"), &"ab".repeat(20));
}

fn perf_shows_user_functions_as_symbols_and_does_not_warn() {
    let (dir, mut batch) = (Scratch::new(), known_profile("outer"));
    batch.symbols.push(Symbol::new(3, 0x1ff0, 0x20, "ring::push(int, long)"));
    save(&dir, &batch);
    export(&dir, "perf.data", "cache");
    let report = dir.sh("HOME=$PWD perf report --stdio -g none -s dso,sym </dev/null 2>warnings");
    assert_has(&squeezed(&report), "40.00% 0.00% outer [.] main");
    assert_has(&squeezed(&report), "20.00% 20.00% outer [.] ring::push(int, long)");
    assert_has(&perf(&dir, "script 2>>warnings"), " main+0x10 (");
    assert_eq!(dir.read("warnings"), "");

    // The names can be taken to another machine.
    dir.sh("mkdir -p root$PWD; mv cache root$PWD");
    assert_has(&perf(&dir, "script --symfs root"), " main+0x10 (");

    export(&dir, "perf.data", "tprof.out").says("user functions as objects: cannot write in");
    assert_has(&perf(&dir, "script"), "(guest:/bin/outer:main)");
}

fn an_unnamed_frame_shows_its_object() {
    let dir = exported("libc.so.6", &["a.folded", "a.svg", "a.pb.gz"]);
    assert_has(&dir.read("a.folded"), "libc.so.6;[libc.so.6] 1\n");
    assert_has(&dir.read("a.folded"), "branches;[unknown]_[k] 1\n");
    assert_has(&dir.read("a.svg"), "<title>[libc.so.6] (1 sample");
    assert_has(&squeezed(&pprof(&dir, "-top a.pb.gz")), " 1 20.00% [libc.so.6]");
}

/// The program is linked 4 KiB above its file offsets, so `right`'s address is `wrong`'s offset.
fn perf_takes_no_name_from_this_machine() {
    let dir = Scratch::new();
    dir.write(
        "a.s",
        ".type right,@function\nright: .skip 4096\n.size right,4096\n\
                      .type wrong,@function\nwrong: .skip 4096\n.size wrong,4096\n",
    );
    let id = "ab".repeat(20);
    dir.sh(&format!("cc -nostdlib -static -Wl,-Ttext-segment=0x1000,--build-id=0x{id} a.s -o a"));
    assert_has(&dir.sh("nm a"), "0000000000002000 t right");
    perf(&dir, "buildid-cache --add a");
    let mut batch = known_profile("outer");
    batch.objects[3].name = dir.path("a").display().to_string();
    for build_id in [vec![0xab; 20], vec![]] {
        batch.objects[3].build_id = build_id;
        save(&dir, &batch);
        export(&dir, "perf.data --time 0.0035..0.0045", "cache");
        assert_eq!(squeezed(&perf(&dir, "script -G -F ip,sym")), "555500002000 [unknown]");
    }
}

fn pprof_gets_events_labels_mappings_and_inlined_calls() {
    let dir = exported("outer", &["a.pprof"]);
    let raw = squeezed(&pprof(&dir, "-raw a.pprof"));
    for part in [
        "Period: 1000000",
        "timer:cycles/count[dflt] branches/count",
        "2 0: 1 2 3 comm:[outer] cpu:[0] mode:[kernel] pid:[7] tid:[7]",
        "0 1: 7 cpu:[1] mode:[kernel]",
        "0xffffffff81000014 M=1 inlined a.h:3 s=0() inner a.c:40",
        "0xffffffff810000ff M=1 outer",
        &format!("0x555500001010/0x555500002001/0x1010 /bin/outer {} [FN]", "ab".repeat(20)),
    ] {
        assert_has(&raw, part);
    }
}

fn callgrind_annotate_gets_events_objects_and_source_lines() {
    let dir = exported("outer", &["a.callgrind"]);
    dir.write("a.c", format!("{}the_hot_line();\n", "\n".repeat(39)));
    dir.sh("touch -r a.callgrind a.c");
    let own = squeezed(&dir.callgrind_annotate("a.callgrind"));
    for part in [
        "timerCycles branches",
        "5 1 PROGRAM TOTALS",
        "2 0 a.c:inner [vmlinux]",
        "1 0 ???:first [one]",
        "1 0 ???:[outer] [/bin/outer]",
        "0 1 ???:[unknown]",
        "2 0 the_hot_line();",
    ] {
        assert_has(&own, part);
    }
    let total = squeezed(&dir.callgrind_annotate("--inclusive=yes a.callgrind"));
    assert_has(&total, "2 0 ???:main [/bin/outer]");
    assert_has(&total, "2 0 ???:outer [vmlinux]");
}

fn firefox_has_a_track_for_each_thread_or_vcpu() {
    let dir = exported("outer", &["a.json.gz", "a.firefox.json --by cpu"]);
    let deep = "main/User outer/Kernel inner/Kernel inlined/Kernel";
    let samples = [&format!("{deep} | {deep} | [outer]/User"), "first/Kernel | second/Kernel"];
    let expected = |[first, second]: [&str; 2]| {
        [
            format!("{first} (timer:cycles) | {}", samples[0]),
            format!("{second} (timer:cycles) | {}", samples[1]),
            "vCPU 1 (branches) | [unknown]/Kernel".to_owned(),
        ]
    };
    assert_eq!(tracks(&dir.sh("gzip -dc a.json.gz")), expected(["outer", "worker"]));
    let by_cpu = dir.read("a.firefox.json");
    assert_eq!(tracks(&by_cpu), expected(["vCPU 0", "vCPU 1"]));
    assert_has(&by_cpu, r#""timeDeltas":[1.0,2.0,2.0]"#);
}

fn filters_apply() {
    for (filter, kept) in [("-k --cpu 0", 2), ("--comm worker", 2), ("-e branches", 1), ("-p 9", 0)]
    {
        let outputs = ["perf.data", "a.pb.gz", "a.firefox.json"].map(|it| format!("{it} {filter}"));
        let dir = exported("outer", &outputs.each_ref().map(String::as_str));
        assert_eq!(perf(&dir, "script -F time").lines().count(), kept, "{filter}");
        assert_has(&pprof(&dir, "-top a.pb.gz"), &format!(" of {kept} total"));
        assert_eq!(tracks(&dir.read("a.firefox.json")).concat().matches('|').count(), kept);
    }
}

fn hostile_names_stay_text() {
    let dir = exported(HOSTILE, &["perf.data", "a.pb.gz", "a.firefox.json", "a.callgrind"]);
    // As a task's name, a function's, and, but for firefox, part of a path.
    for (text, places) in [
        (perf(&dir, "script"), 3),
        (perf(&dir, "report --stdio"), 3),
        (pprof(&dir, "-raw a.pb.gz"), 3),
        (pprof(&dir, "-traces a.pb.gz"), 2),
        (tracks(&dir.read("a.firefox.json")).concat(), 2),
        (dir.callgrind_annotate("a.callgrind"), 3),
    ] {
        assert!(text.matches(ESCAPED).count() >= places && !text.contains('\u{1b}'), "{text}");
    }
}

fn what_makes_no_sense_is_refused() {
    let dir = exported("outer", &[]);
    for output in ["perf.data", "a.pb.gz", "a.pprof", "a.json.gz", "a.firefox.json"] {
        dir.run(&format!("monitor -o {output}")).expect(125).says("tprof-vmm analyze -o");
    }
    dir.run("analyze -o perf.data --by cpu").expect(125).says("leave out --by");
    dir.run("analyze --format callgrind --by line").expect(125).says("leave out --by");
    dir.run("analyze -o a.json.gz --by line").expect(125).says("--by cpu");
    dir.run("analyze -o a.pb.gz --limit 3").expect(125).says("--limit");

    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let terminal = openpt(flags).unwrap();
    unlockpt(&terminal).unwrap();
    for format in ["pprof", "perf"] {
        let mut command = dir.vmm("analyze --format", &[format]);
        command.stdout(ioctl_tiocgptpeer(&terminal, flags).unwrap());
        finish(command.spawn().unwrap(), b"").expect(125).says("name a file with -o");
    }
}
