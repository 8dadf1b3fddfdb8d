//! Writes profiles, damages them, and reads them back.

use std::io;

use tprof_profile::*;

fn batch(fill: impl FnOnce(&mut Batch)) -> Batch {
    let mut batch = Batch::default();
    fill(&mut batch);
    batch
}

/// One record of each kind that others can refer to.
fn opening() -> Batch {
    batch(|b| {
        b.run.get_or_insert_default().cpus = 1;
        b.events.push(Event::new("cycles", Source::Timer, 1_000_000, "ns"));
        b.objects.push(Object::new("vmlinux", ObjectKind::Kernel));
        b.mappings.push(Mapping::new(0, 0x100));
        b.symbols.push(Symbol::new(0, 0x1000, 16, "main"));
        b.tasks.push(Task::new(1, 1, "init"));
        b.frames.push(Frame::new(0x1104, Some(0), Mode::Kernel));
        b.stacks.push(Stack::new(0, None));
    })
}

fn closing() -> Batch {
    batch(|b| b.end = Some(End::new(0, "done")))
}

fn random_profile(seed: u64) -> Vec<Batch> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let middle = (1..rng.u32(3..8)).map(|n| {
        batch(|b| {
            b.frames.push(Frame::new(rng.u64(..), rng.bool().then_some(0), Mode::User));
            b.stacks.push(Stack::new(n, rng.bool().then(|| rng.u32(..n))));
            let times = 0..rng.u64(..5);
            b.samples.extend(times.map(|time| Sample::new(time, 0, 0, rng.u32(..=n), Some(0))));
        })
    });
    [opening()].into_iter().chain(middle).chain([closing()]).collect()
}

/// The file, and the offset at which each batch ends.
fn write(batches: &[Batch]) -> (Vec<u8>, Vec<u64>) {
    let mut file = Vec::new();
    let mut writer = Writer::new(&mut file).unwrap();
    let ends = batches.iter().map(|b| writer.write(b).map(|()| writer.len()).unwrap()).collect();
    (file, ends)
}

fn read(file: &[u8]) -> Result<(Vec<Batch>, Ending), ReadError> {
    let mut reader = Reader::new(file)?;
    let batches = std::iter::from_fn(|| reader.next_batch().transpose());
    Ok((batches.collect::<Result<_, _>>()?, reader.ending()))
}

/// A chunk as docs/internals/file-format.md lays it out.
fn chunk(kind: u32, payload: &[u8]) -> Vec<u8> {
    let head = [kind.to_le_bytes(), u32::try_from(payload.len()).unwrap().to_le_bytes()].concat();
    let checksum = crc32fast::hash(&[&head, payload].concat());
    [&head[..], &checksum.to_le_bytes(), payload].concat()
}

fn header(version: u32) -> Vec<u8> {
    let head = [&b"TPROFVMM"[..], &version.to_le_bytes()].concat();
    [&head[..], &crc32fast::hash(&head).to_le_bytes()].concat()
}

#[test]
fn the_layout_is_the_documented_one() {
    // Field 11 of 6 bytes, holding field 2 of 4 bytes.
    assert_eq!(write(&[closing()]).0, [header(2), chunk(1, b"\x5a\x06\x12\x04done")].concat());
}

#[test]
fn what_is_written_is_read() {
    for batches in (0..100).map(random_profile) {
        let (file, ends) = write(&batches);
        assert_eq!(ends.last(), Some(&(file.len() as u64)));
        assert_eq!(read(&file).unwrap(), (batches, Ending::Complete));
    }
}

#[test]
fn a_cut_at_any_byte_keeps_the_whole_chunks_and_is_reported() {
    let batches = random_profile(1);
    let (file, ends) = write(&batches);
    for len in 1..16 {
        assert!(matches!(read(&file[..len]), Err(ReadError::CutShort)));
    }
    for len in 16..file.len() {
        let whole = ends.partition_point(|&end| end <= len as u64);
        assert_eq!(read(&file[..len]).unwrap(), (batches[..whole].to_vec(), Ending::CutShort));
    }
}

#[test]
fn any_change_to_any_byte_keeps_the_chunks_before_it_and_is_reported() {
    let batches = random_profile(2);
    let (file, ends) = write(&batches);
    for (at, mask) in (0..file.len()).flat_map(|at| (1..=255).map(move |mask| (at, mask))) {
        let mut spoilt = file.clone();
        spoilt[at] ^= mask;
        let whole = ends.partition_point(|&end| end <= at as u64);
        match read(&spoilt) {
            Ok((kept, ending)) => {
                assert_eq!(kept, batches[..whole]);
                // A length that now points past the end cannot be told from a cut.
                let damaged = |&offset| ending == Ending::Damaged { offset };
                assert!(ending == Ending::CutShort || ends[..whole].last().is_some_and(damaged));
            }
            Err(ReadError::NotAProfile) => assert!(at < 8),
            Err(ReadError::Damaged) => assert_eq!(whole, 0),
            Err(other) => panic!("byte {at}: {other}"),
        }
    }
}

#[test]
fn other_files_are_told_apart() {
    assert!(matches!(read(b""), Err(ReadError::Empty)));
    assert!(matches!(read(b"hi\n"), Err(ReadError::NotAProfile)));
    assert!(matches!(read(b"PERFILE2\x68\0\0\0\0\0\0\0"), Err(ReadError::PerfData)));
    assert!(matches!(read(&header(3)), Err(ReadError::NewerVersion(3))));
}

#[test]
fn unknown_chunks_and_fields_are_skipped() {
    let with_field_1000 = [closing().to_bytes(), b"\xc2\x3e\x02hi".to_vec()].concat();
    let file = [header(1), chunk(77, b"\xff\xff"), chunk(1, &with_field_1000)].concat();
    assert_eq!(read(&file).unwrap(), (vec![closing()], Ending::Complete));
}

#[test]
fn a_huge_length_is_refused_without_reading_on() {
    let file = [header(1), vec![0xff; 12], vec![0; 100]].concat();
    let mut unread = file.as_slice();
    assert!(matches!(Reader::new(&mut unread).unwrap().next_batch(), Err(ReadError::Damaged)));
    assert_eq!(unread.len(), 100);
}

#[test]
fn every_broken_rule_is_named_by_reader_and_writer_alike() {
    type Fill = fn(&mut Batch);
    let cases: [(&str, Fill); 17] = [
        ("object 1", |b| b.mappings.push(Mapping::new(1, 0))),
        ("object 1", |b| b.symbols.push(Symbol::new(1, 0, 1, "f"))),
        ("mapping 1", |b| b.frames.push(Frame::new(0, Some(1), Mode::User))),
        ("frame 1", |b| b.stacks.push(Stack::new(1, None))),
        ("stack 1", |b| b.stacks.push(Stack::new(0, Some(1)))),
        ("vCPU 1", |b| b.samples.push(Sample::new(0, 1, 0, 0, None))),
        ("event 1", |b| b.samples.push(Sample::new(0, 0, 1, 0, None))),
        ("stack 1", |b| b.samples.push(Sample::new(0, 0, 0, 1, None))),
        ("task 1", |b| b.samples.push(Sample::new(0, 0, 0, 0, Some(1)))),
        ("event 1", |b| b.totals.get_or_insert_default().events = vec![Default::default(); 2]),
        ("1024 frames", |b| b.stacks.extend((0..1024).map(|n| Stack::new(0, Some(n))))),
        ("65536 objects", |b| b.objects = vec![Object::default(); 65536]),
        ("65536 landmarks", |b| {
            b.objects.push(Object::default());
            b.objects[0].landmarks = vec![Symbol::default(); 65537];
        }),
        ("mapping 1", |b| b.code.push(Code::new(1, 0, vec![0x90]))),
        ("object 2", |b| {
            b.code.push(Code::default());
            b.code[0].targets.push(Symbol::new(2, 0, 1, "f"));
        }),
        ("second run", |b| b.run = Some(Run::default())),
        ("number of events", |b| b.events = vec![Event::default(); 2]),
    ];
    for (words, fill) in cases {
        let file = [write(&[opening()]).0, chunk(1, &batch(fill).to_bytes())].concat();
        let error = read(&file).unwrap_err().to_string();
        assert!(error.contains(words), "{words}: {error}");

        let mut file = Vec::new();
        let mut writer = Writer::new(&mut file).unwrap();
        writer.write(&opening()).unwrap();
        assert!(writer.write(&batch(fill)).unwrap_err().to_string().contains(words));
        assert_eq!(read(&file).unwrap(), (vec![opening()], Ending::CutShort));
    }
    let refusal = |spoil: Fill| {
        let mut batch = opening();
        spoil(&mut batch);
        Validator::default().check(&batch).unwrap_err().to_string()
    };
    assert!(refusal(|b| b.run.as_mut().unwrap().cpus = u32::MAX).contains("4096 vCPUs"));
    let too_much_code: Fill = |b| b.code = vec![Code::new(0, 0, vec![0; 1 << 20]); 65];
    assert!(refusal(too_much_code).contains("67108864 bytes of code"));
    assert!(refusal(|b| b.frames[0].mode = 9).contains("mode 9"));
}

#[test]
fn a_refused_batch_leaves_the_validator_as_it_was() {
    let mut validator = Validator::default();
    validator.check(&opening()).unwrap();
    let second_is_bad = batch(|b| b.stacks = vec![Stack::new(0, None), Stack::new(0, Some(9))]);
    assert!(validator.check(&second_is_bad).is_err());
    assert!(validator.check(&batch(|b| b.stacks.push(Stack::new(0, Some(1))))).is_err());
}

#[test]
fn a_large_batch_is_split_with_the_end_last() {
    let mut large = opening();
    large.samples = (0..700_000).map(|n| Sample::new(u64::MAX - n, 0, 0, 0, Some(0))).collect();
    large.end = closing().end;
    let (pieces, ending) = read(&write(std::slice::from_ref(&large)).0).unwrap();
    // 700,000 samples of 15 bytes, in chunks of 4 MiB.
    assert_eq!((pieces.len(), ending), (3, Ending::Complete));
    assert!(pieces[2].end.is_some());
    let joined: Vec<u8> = pieces.iter().flat_map(Batch::to_bytes).collect();
    assert!(Batch::from_bytes(&joined).unwrap() == large);
}

#[test]
fn nothing_is_written_after_a_batch_that_failed() {
    let mut writer = Writer::new(Vec::new()).unwrap();
    let huge = batch(|b| b.tasks.push(Task::new(1, 1, "x".repeat(limits::CHUNK_BYTES))));
    assert_eq!(writer.write(&huge).unwrap_err().kind(), io::ErrorKind::InvalidInput);
    assert!(writer.write(&closing()).is_err());
    assert_eq!(writer.len(), 16);
}

/// A frame in each kind of object, under a cut root.
fn stacks() -> Batch {
    batch(|b| {
        b.run.get_or_insert_default().call_graph = true;
        for (n, kind) in (0..).zip([ObjectKind::Module, ObjectKind::Bpf, ObjectKind::User]) {
            b.objects.push(Object::new("object", kind));
            b.mappings.push(Mapping::new(n, 0));
            b.frames.push(Frame::new(0, Some(n), Mode::Kernel));
            b.stacks.push(Stack::new(n, n.checked_sub(1)));
        }
        b.stacks[0].is_cut = true;
    })
}

#[test]
fn lines_store_each_string_once_and_keep_the_real_function() {
    let (mut lines, mut first, mut second) = (Lines::default(), stacks(), closing());
    lines.add(&mut first, 0, [(Some("inner"), Some("a.c"), Some(3)), (Some("f"), None, None)]);
    lines.add(&mut first, 1, []);
    let deep = [(Some("inner"), Some("a.c"), Some(3)); 100];
    lines.add(&mut second, 2, deep.into_iter().chain([(Some("g"), Some("a.c"), Some(9))]));
    assert_eq!(first.strings, ["inner", "a.c", "f"]);
    assert_eq!(second.strings, ["g"]);
    assert_eq!(first.lines.len(), 1);
    let locations = &second.lines[0].locations;
    assert_eq!((locations.len(), locations[63].function), (64, Some(3)));
    second.totals = None;
    let batches = vec![first, second];
    assert_eq!(read(&write(&batches).0).unwrap(), (batches, Ending::Complete));
}

#[test]
fn lines_that_break_a_rule_are_refused() {
    let error = |spoil: fn(&mut FrameLines)| {
        let mut batch = stacks();
        Lines::default().add(&mut batch, 0, [(Some("f"), None, None)]);
        spoil(&mut batch.lines[0]);
        Validator::default().check(&batch).unwrap_err().to_string()
    };
    assert!(error(|lines| lines.frame = 3).contains("frame 3"));
    assert!(error(|lines| lines.locations[0].file = Some(1)).contains("string 1"));
    assert!(error(|lines| lines.locations.resize(65, Location::default())).contains("limit of 64"));
}

#[test]
fn the_end_follows_the_strings_of_a_split_batch() {
    let large = batch(|b| {
        b.strings = vec!["x".repeat(3 << 20); 2];
        b.end = Some(End::new(0, "done"));
    });
    let (batches, _) = read(&write(&[large]).0).unwrap();
    assert_eq!(batches.iter().map(|b| b.end.is_some()).collect::<Vec<_>>(), [false, true]);
}

#[test]
fn weights_are_1_unless_given_and_their_sum_is_limited() {
    let weighted = |weights: &[u64]| {
        let mut sample = Sample::default();
        assert_eq!(sample.weight(), 1);
        let samples = weights.iter().map(|&weight| {
            sample.weight = Some(weight);
            sample
        });
        batch(|b| b.samples = samples.collect())
    };
    let mut validator = Validator::default();
    validator.check(&opening()).unwrap();
    let too_many = Err(InvalidBatch::TooMany { what: "samples", limit: 1 << 53 });
    assert_eq!(validator.check(&weighted(&[u64::MAX, 2])), too_many);
    assert_eq!(validator.check(&weighted(&[0, 1 << 52])), Ok(()));
    assert_eq!(validator.check(&weighted(&[1 << 52, 1])), too_many);
}
