//! Source lines from a module's debug file, as binutils reads them.

use std::fs::File;

use libtest_mimic::Trial;
use tprof_profile::{
    Batch, End, Event, Frame, Mapping, Mode, Object, ObjectKind, Run, Sample, Source, Stack,
    Symbol, Writer,
};

use crate::support::{Needs, Scratch};
use crate::trials;

const SOURCE: &str = r#"volatile int v;
void first(void) { v++; }
void second(void) {
    v *= 3;
    v -= MORE;
}
__attribute__((section(".init.text"))) void setup(void) {
    v = 7;
}
__attribute__((section(".modinfo"))) const char info[] = "name=my_mod\0vermagic=" RELEASE " SMP";
"#;
const LOADED_AT: u64 = 0xffff_ffff_c000_0000;

pub fn tests() -> Vec<Trial> {
    trials![Needs::Nothing;
        each_instruction_has_the_line_that_addr2line_gives,
        another_build_is_refused_or_passed_over,
    ]
}

/// `tools` is the prefix of the compiler's name.
fn compile(dir: &Scratch, tools: &str, flags: &str) {
    dir.write("m.c", SOURCE);
    dir.sh(&format!("{tools}gcc -c -O1 -w -DMORE=1 -DRELEASE='\"6.1\"' {flags} m.c -o my-mod.ko"));
}

/// Saves a profile with a sample at every fourth byte of the module, whose init text is an object
/// of its own. Returns each sample's address and line.
fn sample_everywhere(dir: &Scratch, tools: &str) -> Vec<(String, u64)> {
    let mut run = Run::default();
    (run.cpus, run.kernel_release) = (1, "6.1".to_owned());
    let mut batch = Batch::default();
    (batch.run, batch.end) = (Some(run), Some(End::new(0, "done")));
    batch.events = vec![Event::new("cycles", Source::Timer, 1000, "ns")];
    let mut module = Object::new("my_mod", ObjectKind::Module);
    module.build_id = vec![1; 4];
    batch.objects = vec![module; 2];
    batch.mappings = vec![Mapping::new(0, LOADED_AT), Mapping::new(1, LOADED_AT + 0x1000)];
    let mut expected = Vec::new();
    for line in dir.sh(&format!("{tools}nm -nS my-mod.ko | grep ' T '")).lines() {
        let words: Vec<_> = line.split(' ').collect();
        let [start, size] = [0, 1].map(|it| u64::from_str_radix(words[it], 16).unwrap());
        let (object, section) = if words[3] == "setup" { (1, ".init.text") } else { (0, ".text") };
        // The kernel may put other sections first.
        batch.symbols.push(Symbol::new(object, 0x40 + start, size, words[3]));
        for offset in (start..start + size).step_by(4) {
            let address = batch.mappings[object as usize].bias + 0x40 + offset;
            let number = batch.frames.len().try_into().unwrap();
            batch.frames.push(Frame::new(address, Some(object), Mode::Kernel));
            batch.stacks.push(Stack::new(number, None));
            batch.samples.push(Sample::new(0, 0, 0, number, None));
            let place = dir.sh(&format!("{tools}addr2line -j {section} -e my-mod.ko {offset:x}"));
            let line = place.trim().rsplit_once(':').unwrap().1.parse().unwrap();
            expected.push((format!("{address:#x}"), line));
        }
    }
    Writer::new(File::create(dir.path("tprof.out")).unwrap()).unwrap().write(&batch).unwrap();
    expected.sort();
    expected
}

fn each_instruction_has_the_line_that_addr2line_gives() {
    for (tools, flags) in [("", "-g"), ("", "-gdwarf-4 -gz"), ("aarch64-linux-gnu-", "-g")] {
        let dir = Scratch::new();
        compile(&dir, tools, flags);
        let expected = sample_everywhere(&dir, tools);
        assert!(expected.len() > 8);
        dir.sh(&format!(
            "mkdir tree; xz <my-mod.ko >tree/my-mod.ko.xz
            {tools}objcopy --only-keep-debug my-mod.ko my-mod.ko.debug"
        ));
        for path in ["my-mod.ko", "my-mod.ko.debug", "tree/my-mod.ko.xz", "tree"] {
            let report = dir.report(&format!("--by address,line --symbols {path}"));
            let rows = report.rows().iter().map(|row| {
                assert!(
                    row["file"].as_str().is_some_and(|it| it.ends_with("/m.c")),
                    "{path}: {row}"
                );
                (row["address"].as_str().unwrap().to_owned(), row["line"].as_u64().unwrap())
            });
            let mut rows: Vec<_> = rows.collect();
            rows.sort();
            assert_eq!(rows, expected, "{tools} {flags} {path}");
        }
    }
}

fn another_build_is_refused_or_passed_over() {
    let dir = Scratch::new();
    compile(&dir, "", "-g");
    sample_everywhere(&dir, "");
    dir.sh("mkdir -p both/b; cp my-mod.ko both/b");
    dir.sh("ld -r --build-id=0x01010101 my-mod.ko -o same.ko
        ld -r --build-id=0x02020202 my-mod.ko -o other.ko");
    dir.run("analyze --by line --symbols same.ko").expect(0).prints("m.c:");
    dir.run("analyze --symbols other.ko").expect(125).says("its build id differs");
    for (flags, cause) in [
        ("-g -DMORE=v*v", "another build"),
        ("-g -DRELEASE='\"6.2\"'", "for Linux \"6.2\", not \"6.1\""),
        ("", "no DWARF"),
    ] {
        compile(&dir, "", flags);
        dir.run("analyze --symbols my-mod.ko").expect(125).says(cause);
        dir.sh("mkdir -p both/a; cp my-mod.ko both/a");
        for (folder, has_lines) in [("both/a", false), ("both", true)] {
            let report = dir.report(&format!("--by line --symbols {folder}"));
            assert!(report.rows().iter().all(|it| it["line"].is_u64() == has_lines), "{folder}");
        }
    }
}
