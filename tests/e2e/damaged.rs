//! Profiles from elsewhere: those of earlier releases, spoilt ones, and hostile ones.

use std::fs;

use libtest_mimic::Trial;
use tprof_analyzer::{Annotation, Format, Notice, Profile, View};
use tprof_profile::{
    Batch, Code, Event, Frame, FrameLines, Lines, Location, Mapping, Mode, Object, ObjectKind,
    ReadError, Reader, Sample, Source, Stack, Symbol, Task, Writer,
};

use crate::support::{Finished, Needs, ROOT, Scratch, finish};
use crate::trials;

const FILE_HEADER: usize = 16;
const CHUNK_HEADER: usize = 12;

pub fn tests() -> Vec<Trial> {
    trials![Needs::Nothing;
        stored_profiles_give_their_stored_reports,
        a_cut_or_a_flip_at_any_byte_leaves_the_whole_chunks_before_it,
        every_command_tells_of_damage,
        a_flood_of_any_record_is_refused_within_the_caps,
        a_small_file_cannot_ask_for_a_huge_export,
        a_source_file_that_is_a_fifo_is_not_waited_for,
    ]
}

fn stored(name: &str) -> Vec<u8> {
    fs::read(format!("{ROOT}/tests/profiles/{name}")).unwrap()
}

/// Each `NAME.txt` is a list of commands, each after `$ ` and followed by its output.
fn stored_profiles_give_their_stored_reports() {
    let dir = Scratch::new();
    for name in ["sampled", "calls", "weights"] {
        dir.write("tprof.out", stored(&format!("{name}.tprof")));
        assert_eq!(dir.report("").0["complete"], true);
        let transcript = String::from_utf8(stored(&format!("{name}.txt"))).unwrap();
        for entry in transcript.split("$ tprof-vmm ").skip(1) {
            let (command, expected) = entry.split_once('\n').unwrap();
            assert_eq!(dir.run(command).expect(0).stdout(), expected, "{name}: {command}");
        }
    }
}

/// All that a profile says of its samples, their stacks and their code.
fn findings(profile: &Profile) -> String {
    let mut out = Vec::new();
    for format in [Format::Csv, Format::Folded] {
        format.write(profile, &View::default(), &mut out).unwrap();
    }
    if let Ok(annotation) = Annotation::new(profile, "patched", &[]) {
        annotation.write(false, &mut out).unwrap();
    }
    let text = String::from_utf8(out).unwrap();
    text.lines().filter(|line| !line.starts_with("note")).collect()
}

/// Where each chunk starts, and what the chunks before it say.
fn beginnings(file: &[u8]) -> Vec<(usize, String)> {
    let (mut reader, mut profile) = (Reader::new(file).unwrap(), Profile::default());
    let (mut beginnings, mut at) = (Vec::new(), FILE_HEADER);
    while let Some(batch) = reader.next_batch().unwrap() {
        beginnings.push((at, findings(&profile)));
        profile.add(batch).unwrap();
        at += CHUNK_HEADER + u32::from_le_bytes(file[at + 4..][..4].try_into().unwrap()) as usize;
    }
    assert_eq!(at, file.len());
    beginnings
}

fn a_cut_or_a_flip_at_any_byte_leaves_the_whole_chunks_before_it() {
    let file = stored("sampled.tprof");
    let beginnings = beginnings(&file);
    assert!(beginnings.len() > 5);
    for at in 0..file.len() {
        let chunk = beginnings.iter().rfind(|(start, _)| *start <= at);
        let flipped = [1, 2, 4, 8, 16, 32, 64, 128, 255].map(|mask| {
            let mut file = file.clone();
            file[at] ^= mask;
            file
        });
        for spoilt in flipped.iter().map(Vec::as_slice).chain([&file[..at]]) {
            match (Profile::read(spoilt), chunk) {
                (Ok(profile), Some((start, intact))) => {
                    let told = [Notice::CutShort, Notice::Damaged(*start as u64)].map(Some);
                    assert!(told.contains(&profile.damage()), "byte {at}");
                    assert_eq!(findings(&profile), *intact, "byte {at}");
                }
                (Err(ReadError::Damaged), None | Some((FILE_HEADER, _))) => {}
                (Err(ReadError::Empty | ReadError::CutShort | ReadError::NotAProfile), None) => {}
                (other, _) => panic!("byte {at}: {other:?}"),
            }
        }
    }
}

fn every_command_tells_of_damage() {
    let (dir, mut file) = (Scratch::new(), stored("sampled.tprof"));
    // This is before `patched` first ran.
    let at = beginnings(&file)[3].0;
    dir.write("whole", &file);
    dir.write("cut", &file[..at + 1]);
    // The chunk is now of an unknown kind, and must not be skipped as one.
    file[at] ^= 2;
    dir.write("flipped", &file);
    for (name, note) in [("cut", "cut short"), ("flipped", &format!("damaged at byte {at}"))] {
        for command in ["analyze", "annotate warm_up", "diff whole"] {
            dir.run(&format!("{command} {name}")).expect(0).prints(note);
        }
        dir.run(&format!("analyze -o out.svg {name}")).expect(0).says(note);
        for command in ["annotate patched", "analyze --callers patched"] {
            dir.run(&format!("{command} {name}")).expect(125).says(note);
        }
        assert_eq!(dir.report(name).0["complete"], false);
    }
}

type Fill = fn(&mut Batch);

/// A profile with one record of each kind, then `copies` of the chunks of another batch. A writer
/// would refuse to pass a limit.
fn profile_with(fill: Fill, copies: usize) -> Vec<u8> {
    let (mut first, mut second, mut file) = (Batch::default(), Batch::default(), Vec::new());
    let run = first.run.get_or_insert_default();
    (run.cpus, run.call_graph) = (4096, true);
    first.events.push(Event::new("cycles", Source::Timer, 1, "ns"));
    first.objects.push(Object::new("kernel", ObjectKind::Kernel));
    first.mappings.push(Mapping::new(0, 0));
    first.symbols.push(Symbol::new(0, 0, 1, "f"));
    first.code.push(Code::new(0, 0, vec![0xc3]));
    first.frames.push(Frame::new(0, Some(0), Mode::Kernel));
    first.stacks.push(Stack::new(0, None));
    first.samples.push(Sample::default());
    fill(&mut second);

    let mut writer = Writer::new(&mut file).unwrap();
    writer.write(&first).unwrap();
    let start = usize::try_from(writer.len()).unwrap();
    writer.write(&second).unwrap();
    [&file[..start], &file[start..].repeat(copies)].concat()
}

/// Runs with 1 GiB of address space, which bounds the resident size too. The cap on CPU time only
/// ends a run that has blown up.
fn capped(dir: &Scratch, words: &str) -> Finished {
    let script = format!("ulimit -v 1048576; ulimit -t 20; exec \"$0\" {words}");
    let mut shell = dir.command("sh");
    finish(shell.args(["-ec", &script, env!("CARGO_BIN_EXE_tprof-vmm")]).spawn().unwrap(), b"")
}

fn a_flood_of_any_record_is_refused_within_the_caps() {
    const MANY: usize = 1 << 14;
    let floods: [(&str, Fill); 12] = [
        ("objects", |b| b.objects = vec![Object::default(); MANY]),
        ("landmarks", |b| {
            b.objects.push(Object::default());
            b.objects[0].landmarks = vec![Symbol::default(); MANY];
        }),
        ("mappings", |b| b.mappings = vec![Mapping::default(); MANY]),
        ("symbols", |b| b.symbols = vec![Symbol::default(); MANY]),
        ("tasks", |b| b.tasks = vec![Task::default(); MANY]),
        ("frames", |b| b.frames = vec![Frame::default(); MANY]),
        ("stacks", |b| b.stacks = vec![Stack::default(); MANY]),
        ("strings", |b| b.strings = vec![String::new(); MANY]),
        ("code records", |b| b.code = vec![Code::default(); MANY]),
        ("branch targets", |b| {
            b.code.push(Code::default());
            b.code[0].targets = vec![Symbol::default(); MANY];
        }),
        ("locations", |b| {
            let mut lines = FrameLines::default();
            lines.locations = vec![Location::default(); 64];
            b.lines = vec![lines; MANY / 64];
        }),
        ("samples", |b| {
            b.samples.push(Sample::default());
            b.samples[0].weight = Some(1 << 52);
        }),
    ];
    let dir = Scratch::new();
    for (what, fill) in floods {
        // The highest limit is 2^24.
        dir.write("tprof.out", profile_with(fill, (1 << 24) / MANY + 1));
        capped(&dir, "analyze").expect(125).says("passes the limit of").says(what);
    }
}

/// Stack 1023 has 1,024 frames.
fn deepen(batch: &mut Batch) {
    batch.stacks.extend((0..1023).map(|caller| Stack::new(0, Some(caller))));
}

fn a_small_file_cannot_ask_for_a_huge_export() {
    let bombs: [(&str, &str, Fill); 3] = [
        ("folded", "over 2 GiB", |b| {
            deepen(b);
            Lines::default().add(b, 0, [(Some(&*"x".repeat(1000)), None, None); 64]);
            b.samples.extend((0..1024).map(|stack| Sample::new(0, 0, 0, stack, None)));
        }),
        ("pprof", "frames in all", |b| {
            deepen(b);
            let on_cpu = |cpu| (990..1024).map(move |stack| Sample::new(0, cpu, 0, stack, None));
            b.samples.extend((0..4096).flat_map(on_cpu));
        }),
        ("perf", "frames in all", |b| {
            deepen(b);
            b.samples = vec![Sample::new(0, 0, 0, 1023, None); 1 << 20];
        }),
    ];
    let dir = Scratch::new();
    for (format, cause, fill) in bombs {
        dir.write("tprof.out", profile_with(fill, 1));
        capped(&dir, &format!("analyze --format {format}")).expect(125).says(cause);
        capped(&dir, "analyze --callers f").expect(0);
    }
}

fn a_source_file_that_is_a_fifo_is_not_waited_for() {
    let dir = Scratch::new();
    dir.sh("mkfifo f.c");
    let fill: Fill = |b| Lines::default().add(b, 0, [(None, Some("f.c"), Some(1))]);
    dir.write("tprof.out", profile_with(fill, 1));
    dir.run("annotate f").expect(0).prints(" f.c:1\n");
}
