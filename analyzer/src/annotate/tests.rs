//! The encodings are those of the Intel SDM, volume 2, and for Arm those that GNU as gives.

use tprof_profile::{
    Arch, Batch, Code, Event, Frame, Lines, Mode, Object, ObjectKind, Sample, Source, Stack,
};

use super::*;

const START: u64 = 0x1000;
const BIAS: u64 = 0x20_0000;

/// A kernel whose function `f` has these bytes, and a sample at each of these offsets.
fn batch(bytes: &[u8], offsets: &[u64]) -> Batch {
    let mut batch = Batch::default();
    batch.run.get_or_insert_default().cpus = 1;
    batch.events.push(Event::new("cycles", Source::Timer, 1, "ns"));
    batch.objects.push(Object::new("vmlinux", ObjectKind::Kernel));
    batch.mappings.push(Mapping::new(0, BIAS));
    batch.symbols.push(Symbol::new(0, START, bytes.len() as u64, "f"));
    batch.code.push(Code::new(0, START, bytes.to_vec()));
    for (number, offset) in (0..).zip(offsets) {
        batch.frames.push(Frame::new(BIAS + START + offset, Some(0), Mode::Kernel));
        batch.stacks.push(Stack::new(number, None));
        batch.samples.push(Sample::new(0, 0, 0, number, None));
    }
    batch
}

/// The listing or the error, with each run of spaces made one.
fn list(batch: Batch, name: &str) -> String {
    list_with_source(batch, name, Path::new("."))
}

fn list_with_source(batch: Batch, name: &str, folder: &Path) -> String {
    let (mut profile, mut out) = (Profile::default(), Vec::new());
    profile.add(batch).unwrap();
    match Annotation::new(&profile, name, &[]) {
        Ok(mut annotation) => {
            annotation.add_source_folder(folder).unwrap();
            annotation.write(false, &mut out).unwrap();
        }
        Err(error) => return error.to_string(),
    }
    let text = String::from_utf8(out).unwrap();
    text.lines().map(|it| it.split_whitespace().collect::<Vec<_>>().join(" ") + "\n").collect()
}

#[track_caller]
fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}

#[test]
fn a_sample_inside_an_instruction_restarts_the_decoding() {
    // After `ud2`, a byte of data that reads as `mov $imm32,%eax`, and then one that is invalid.
    let text = list(batch(&[0x0f, 0x0b, 0xb8, 0x90, 0x90, 0x06, 0xc3], &[3, 6, 6, 6]), "f");
    assert_has(
        &text,
        "0x0 ud2\n0x2 .byte 0xb8\n25.0% 0x3 nop\n0x4 nop\n0x5 .byte 0x06\n75.0% 0x6 ret\n",
    );
}

#[test]
fn memory_operands_read_as_in_objdump() {
    let text = list(batch(&[0x49, 0x8b, 0x07, 0x0f, 0x1f, 0x44, 0, 0], &[0]), "f");
    assert_has(&text, "mov (%r15),%rax\n0x3 nopl 0x0(%rax,%rax,1)\n");
}

#[test]
fn each_event_has_a_column_and_targets_have_names() {
    let mut batch = batch(&[0xe8, 0xfb, 0x0f, 0, 0, 0xeb, 0xfe], &[0, 5]);
    batch.code[0].targets.push(Symbol::new(0, 0x2000, 1, "g\x1b[2J\n"));
    batch.events.push(Event::new("misses", Source::Hardware, 1, "events"));
    batch.samples.push(Sample::new(0, 0, 1, 1, None));
    let rows = "50.0% 0x0 call g\\u{1b}[2J\\n\n50.0% 100.0% 0x5 jmp f+0x5\n";
    assert_has(&list(batch, "f"), &format!("cycles misses offset instruction\n{rows}"));
}

#[test]
fn an_event_counted_apart_has_a_column_only_where_it_has_samples() {
    let mut batch = batch(&[0x90, 0xc3], &[0, 1]);
    for name in ["cycles/interrupts", "cycles/other-tasks"] {
        batch.events.push(Event::new(name, Source::Exact, 1, "events"));
    }
    batch.samples.push(Sample::new(0, 0, 2, 1, None));
    let rows =
        "cycles cycles/other-tasks offset instruction\n50.0% 0x0 nop\n50.0% 100.0% 0x1 ret\n";
    let text = list(batch, "f");
    assert_has(&text, rows);
    assert!(!text.contains("interrupts"), "{text}");
}

#[test]
fn namesakes_are_each_listed_and_say_where_their_code_is_from() {
    let mut batch = batch(&[0x90], &[0, 0x10, 0x12]);
    batch.symbols.push(Symbol::new(0, START + 0x10, u64::MAX, "f"));
    batch.code.push(Code::new(0, START + 0x10, vec![0xc3]));
    batch.code[1].is_from_file = true;
    let text = list(batch, "f");
    assert_has(&text, "2 samples, 66.7% of all\ncode from the file");
    assert_has(&text, "50.0% 0x0 ret\n0x1 (no code)\n50.0% 0x2 (no code)\n\nfunction f at 0x1000,");
    assert_has(&text, "1 sample, 33.3% of all\ncode as it ran\n");
}

#[test]
fn what_cannot_be_listed_is_explained() {
    let mut batch = batch(&[0x90], &[0]);
    batch.symbols.push(Symbol::new(0, 0x3000, 8, "caller"));
    batch.frames.push(Frame::new(BIAS + 0x3004, Some(0), Mode::Kernel));
    batch.stacks = vec![Stack::new(1, None), Stack::new(0, Some(0))];
    batch.samples[0].stack = 1;
    assert_has(&list(batch.clone(), "calller"), "did you mean `caller`?");
    assert_has(&list(batch.clone(), "caller"), "no samples of its own");
    batch.code.clear();
    assert_has(&list(batch, "f"), "holds no code");
}

#[test]
fn source_text_is_harmless_and_comes_only_from_regular_files() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("f.c");
    std::fs::write(&path, "one\n\ttwo\x1b\n").unwrap();
    let (mut batch, mut lines) = (batch(&[0x90, 0xc3], &[0, 1]), Lines::default());
    lines.add(&mut batch, 0, [(None, path.to_str(), Some(2))]);
    lines.add(&mut batch, 1, [(None, Some("/dev/zero"), Some(1))]);
    assert_has(
        &list_with_source(batch, "f", folder.path()),
        "nop f.c:2 two\\u{1b}\n50.0% 0x1 ret zero:1\n",
    );
}

#[test]
fn a_profile_cannot_show_a_file_that_is_not_source_code() {
    let folder = tempfile::tempdir().unwrap();
    let [key, link] = ["id_rsa", "key.c"].map(|name| folder.path().join(name));
    std::fs::write(&key, "secret\n").unwrap();
    std::os::unix::fs::symlink(&key, &link).unwrap();
    let (mut batch, mut lines) = (batch(&[0x90, 0xc3], &[0, 1]), Lines::default());
    lines.add(&mut batch, 0, [(None, key.to_str(), Some(1))]);
    lines.add(&mut batch, 1, [(None, link.to_str(), Some(1))]);
    assert_has(
        &list_with_source(batch, "f", folder.path()),
        "nop id_rsa:1\n50.0% 0x1 ret key.c:1\n",
    );
}

#[test]
fn no_link_and_no_parent_leads_out_of_a_source_folder() {
    let top = tempfile::tempdir().unwrap();
    let tree = top.path().join("tree");
    std::fs::create_dir(&tree).unwrap();
    for file in ["secret.c", "tree/own.c", "tree.c"] {
        std::fs::write(top.path().join(file), "text\n").unwrap();
    }
    std::os::unix::fs::symlink("../secret.c", tree.join("link.c")).unwrap();
    std::os::unix::fs::symlink("..", tree.join("up")).unwrap();
    let shows = |path: &Path| {
        let mut batch = batch(&[0x90], &[0]);
        Lines::default().add(&mut batch, 0, [(None, path.to_str(), Some(1))]);
        list_with_source(batch, "f", &tree).contains(":1 text")
    };
    for path in ["own.c", "../secret.c", "../tree.c", "link.c", "up/secret.c"] {
        for from in [&tree, Path::new(""), Path::new("/built/here")] {
            assert_eq!(shows(&from.join(path)), path == "own.c", "{path} from {from:?}");
        }
    }
}

#[test]
fn without_a_record_of_the_source_it_must_be_older_than_the_run() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("f.c"), "edited\n").unwrap();
    let mut batch = batch(&[0x90], &[0]);
    batch.run.get_or_insert_default().started_ns = 1;
    Lines::default().add(&mut batch, 0, [(None, Some("f.c"), Some(1))]);
    let text = list_with_source(batch, "f", folder.path());
    assert_has(&text, "note f.c is newer than the build");
    assert_has(&text, "nop f.c:1\n");
}

#[test]
fn x86_code_is_decoded_as_wide_as_it_ran() {
    for (bits, rows) in [
        (None, "0x0 mov $0x90900001,%eax\n0x6 ret\n"),
        (Some(32), "0x0 inc %eax\n0x1 mov $0x90900001,%eax\n0x6 ret\n"),
        (Some(16), "0x0 inc %ax\n0x1 mov $0x1,%ax\n0x4 nop\n0x5 nop\n0x6 ret\n"),
    ] {
        let mut batch = batch(&[0x40, 0xb8, 0x01, 0x00, 0x90, 0x90, 0xc3], &[0]);
        batch.frames[0].narrow_bits = bits;
        assert_has(&list(batch, "f"), rows);
    }
}

#[test]
fn huge_namesakes_are_not_all_listed() {
    let mut batch = batch(&vec![0; 1 << 19], &[0, 1]);
    batch.symbols.push(Symbol::new(0, START + 1, 1 << 18, "f"));
    assert_has(&list(batch, "f"), "and 1 more function of this name");
}

#[test]
fn no_sample_is_left_out_whatever_the_bytes() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let bytes: Vec<_> = (0..64).map(|_| rng.u8(..)).collect();
        let mut batch = batch(&bytes, &[(); 10].map(|()| rng.u64(..64)));
        batch.code[0].start = START - 32 + rng.u64(1..64);
        let text = list(batch, "f");
        let shares = text.lines().filter_map(|it| it.split_once("% 0x")?.0.parse::<f64>().ok());
        assert_eq!(shares.sum::<f64>(), 100.0, "{text}");
    }
}

fn arm_listing(arch: Arch, words: &[u32], offsets: &[u64]) -> String {
    let bytes: Vec<_> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
    let mut batch = batch(&bytes, offsets);
    batch.run.get_or_insert_default().set_arch(arch);
    batch.code[0].targets.push(Symbol::new(0, START + 0x100, 4, "g"));
    list(batch, "f")
}

#[test]
fn arm64_branches_are_named_and_pages_are_not() {
    let words = [0xaa01_03e0, 0x9400_003f, 0xb5ff_ffe0, 0x9000_0001, 0xffff_ffff, 0xd65f_03c0];
    assert_has(
        &arm_listing(Arch::Arm64, &words, &[4]),
        "0x0 mov x0, x1\n100.0% 0x4 bl g\n0x8 cbnz x0, f+0x4\n0xc adrp x1, 0x1000\n\
         0x10 .inst 0xffffffff\n0x14 ret\n",
    );
}

#[test]
fn any_word_is_one_row_of_arm64() {
    let mut random = fastrand::Rng::with_seed(1);
    let words: Vec<_> = (0..1 << 16).map(|_| random.u32(..)).collect();
    let text = arm_listing(Arch::Arm64, &words, &[0]);
    assert_eq!(text.lines().filter(|line| line.starts_with("0x")).count(), words.len() - 1);
    assert!(!text.contains('$'), "a target is left as a distance");
}

#[test]
fn code_of_32_bit_arm_is_shown_as_words() {
    let text = arm_listing(Arch::Arm, &[0xe1a0_0001, 0xe12f_ff1e], &[4]);
    assert_has(&text, "0x0 .inst 0xe1a00001\n100.0% 0x4 .inst 0xe12fff1e\n");
}
