//! Names and lines from programs and kernels that are compiled here.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;
use tprof_analyzer::{Format, Key, Profile, View};
use tprof_profile::*;

const TEXT: u64 = 0x50_0000;
const BIAS: u64 = 0x20_0000;
/// Its first instruction is on line 2.
const PROGRAM: &str = r#"static inline __attribute__((always_inline)) void inner(void) {
    __asm__ volatile("nop");
}
void work(void) { inner(); }
"#;

/// A file with `work` at [`TEXT`] and four bytes of `id` for a build id.
fn compile(folder: &TempDir, kind: ObjectKind, id: u8) -> PathBuf {
    fs::write(folder.path().join("a.c"), PROGRAM).unwrap();
    let output = folder.path().join(id.to_string());
    let status = Command::new("cc")
        .args("-g -O1 -fcf-protection=none -nostdlib -e work a.c".split(' '))
        .arg(if kind == ObjectKind::User { "-pie" } else { "-static" })
        .arg(format!("-Wl,-Ttext={TEXT:#x},--build-id=0x{}", format!("{id:02x}").repeat(4)))
        .arg("-o")
        .arg(&output)
        .current_dir(folder)
        .status();
    assert!(status.unwrap().success());
    output
}

/// One nameless sample at the start of `work`, in build 1.
fn profile(kind: ObjectKind, mode: Mode) -> Profile {
    let mut b = Batch::default();
    b.run.get_or_insert_default().cpus = 1;
    b.events = vec![Event::new("cycles", Source::Timer, 1000, "ns")];
    b.objects = vec![Object::new("object", kind)];
    b.objects[0].build_id = vec![1; 4];
    b.mappings = vec![Mapping::new(0, BIAS)];
    b.frames = vec![Frame::new(TEXT + BIAS, Some(0), mode)];
    b.stacks = vec![Stack::new(0, None)];
    b.samples = vec![Sample::new(0, 0, 0, 0, None)];
    let mut profile = Profile::default();
    profile.add(b).unwrap();
    profile
}

fn report(format: Format, profile: &Profile) -> String {
    let (mut view, mut out) = (View::default(), Vec::new());
    view.by = vec![Key::Line];
    format.write(profile, &view, &mut out).unwrap();
    String::from_utf8(out).unwrap()
}

#[test]
fn only_the_build_that_ran_gives_names_and_lines() {
    let cases = [
        (ObjectKind::User, Mode::User, "work;inner 1\n"),
        (ObjectKind::Kernel, Mode::Kernel, "work_[k];inner_[k] 1\n"),
    ];
    for (kind, mode, folded) in cases {
        let (folder, mut profile) = (tempfile::tempdir().unwrap(), profile(kind, mode));
        let error = profile.add_symbols(&[compile(&folder, kind, 2)]).unwrap_err();
        assert!(error.to_string().contains("another build"), "{error}");
        assert!(report(Format::Folded, &profile).starts_with("[object]"));

        profile.add_symbols(&[compile(&folder, kind, 1)]).unwrap();
        assert_eq!(report(Format::Folded, &profile), folded);
        assert!(report(Format::Table, &profile).contains("/a.c:2 "));
    }
}

#[test]
fn a_folder_may_hold_programs_that_never_ran() {
    let folder = tempfile::tempdir().unwrap();
    for id in [0, 1] {
        compile(&folder, ObjectKind::User, id);
    }
    let mut profile = profile(ObjectKind::User, Mode::User);
    profile.add_symbols(&[folder.path().into()]).unwrap();
    assert_eq!(report(Format::Folded, &profile), "work;inner 1\n");
}
