//! A C file is compiled, and binutils says what its DWARF means.

use std::fs;
use std::ops::Range;
use std::process::Command;

use object::ObjectSymbol;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use tempfile::TempDir;

use object::read::elf::ElfFile64;

use super::*;

const PROGRAM: &str = "\
#define INLINE static inline __attribute__((always_inline))
volatile int sink;
INLINE void inner(int x) {
    sink = x * 3;
}
INLINE void middle(int x) {
    inner(x);
    sink = x + 1;
}
void work(int x) {
    middle(x);
    sink = x - 1;
}
";

/// Runs a command line in `folder`.
fn run(folder: &TempDir, line: &str) -> String {
    let mut words = line.split_whitespace();
    let output =
        Command::new(words.next().unwrap()).args(words).current_dir(folder).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// The folder that holds `a.out`, and that file's bytes.
fn compile(program: &str, flags: &str) -> (TempDir, Vec<u8>) {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("a.c"), program).unwrap();
    run(&folder, &format!("cc -O1 -nostdlib -static -e work {flags} a.c"));
    let elf = fs::read(folder.path().join("a.out")).unwrap();
    (folder, elf)
}

fn parse(elf: &[u8]) -> ElfFile64<'_, object::LittleEndian> {
    ElfFile64::parse(elf).unwrap()
}

fn work(elf: &[u8]) -> Range<u64> {
    let file = parse(elf);
    let symbol = file.symbol_by_name("work").unwrap();
    symbol.address()..symbol.address() + symbol.size()
}

#[test]
fn lines_and_inlining_agree_with_binutils() {
    for flags in ["-gdwarf-4", "-gdwarf-5", "-g -gz=zlib", "-g -Wl,--compress-debug-sections=zstd"]
    {
        let (folder, elf) = compile(PROGRAM, flags);
        let source = DebugInfo::new(&elf).unwrap();
        let addresses: String = work(&elf).map(|address| format!(" {address:#x}")).collect();
        let spell = |Location { function, file, line }| {
            format!("{}\n{}:{}\n", function.unwrap(), file.unwrap(), line.unwrap())
        };
        let ours: String = work(&elf).flat_map(|it| source.locate(it)).map(spell).collect();
        assert_eq!(ours, run(&folder, &format!("addr2line -fi{addresses}")), "{flags}");
        assert!(work(&elf).any(|address| source.locate(address).len() == 3), "{ours}");
        assert_eq!([source.locate(0), source.locate(u64::MAX)], [[], []]);
    }
}

#[test]
fn a_file_without_dwarf_is_no_source() {
    assert!(DebugInfo::new(&compile(PROGRAM, "-g0").1).is_none());
    assert!(DebugInfo::new(b"not an ELF").is_none());
}

#[test]
fn deep_inlining_is_shortened_and_absurd_nesting_refused() {
    let nested = |depth: usize| {
        let call = |n| format!("INLINE void f{n}(void) {{ f{}(); }}\n", n - 1);
        let calls: String = (1..depth).map(call).collect();
        let head: String = PROGRAM.split_inclusive('\n').take(2).collect();
        let work = format!("void work(void) {{ f{}(); }}", depth - 1);
        compile(&format!("{head}INLINE void f0(void) {{ sink = 1; }}\n{calls}{work}"), "-g").1
    };
    let elf = nested(100);
    let locations = DebugInfo::new(&elf).unwrap().locate(work(&elf).end - 2);
    let names: Vec<_> = locations.iter().map(|it| it.function.as_deref().unwrap()).collect();
    assert_eq!((names.len(), names[0], names[62], names[63]), (64, "f0", "f62", "work"));
    assert!(DebugInfo::new(&nested(300)).is_none());
}

#[test]
fn damaged_dwarf_gives_bounded_answers() {
    let (_folder, elf) = compile(PROGRAM, "-g");
    let start = parse(&elf).section_by_name(".debug_info").unwrap().file_range().unwrap().0;
    let damage = (usize::try_from(start).unwrap()..elf.len(), any::<u8>());
    let config = Config {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    let check = |changes: Vec<(usize, u8)>| {
        let mut damaged = elf.clone();
        changes.into_iter().for_each(|(at, byte)| damaged[at] = byte);
        if let Some(source) = DebugInfo::new(&damaged) {
            prop_assert!(work(&elf).all(|it| source.locate(it).len() <= MAX_LOCATIONS));
        }
        Ok(())
    };
    TestRunner::new(config).run(&prop::collection::vec(damage, 1..6), check).unwrap();
}

#[test]
#[cfg_attr(not(target_arch = "x86_64"), ignore = "needs an x86-64 assembler")]
fn the_compilers_md5_of_a_file_is_found() {
    let folder = tempfile::tempdir().unwrap();
    let file =
        |number, name, byte: &str| format!(".file {number} {name} md5 0x{}", byte.repeat(16));
    let files = [file(0, r#""/src" "a.c""#, "aa"), file(1, r#""/src/inc" "b.h""#, "bb")].join("\n");
    let code = ".globl _start\n.type _start, @function\n_start:\n.loc 1 7\nnop\n.size _start, 1\n";
    fs::write(folder.path().join("a.s"), format!("{files}\n{code}")).unwrap();
    run(&folder, "as --gdwarf-5 a.s -o a.o");
    run(&folder, "ld -Ttext=0x1000 a.o");
    let source = DebugInfo::new(&fs::read(folder.path().join("a.out")).unwrap()).unwrap();
    assert_eq!(source.locate(0x1000)[0].file.as_deref(), Some("/src/inc/b.h"));
    assert_eq!(source.md5(0x1000, "/src/inc/b.h"), Some([0xbb; 16]));
    assert_eq!(source.md5(0x1000, "/src/b.h"), None);
}
