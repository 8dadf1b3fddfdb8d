use std::process::Command;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;

use super::btf::Btf;
use super::corrupt::{damage, seeded};
use super::guest::ERAS;
use crate::os::linux::layout::section;
use crate::os::linux::types::Types;

const FIRST: &str = "
    struct inode;
    enum mod_mem_type { MOD_TEXT, MOD_INIT_TEXT = 4, MOD_INVALID = -1 } kind;
    struct task_struct {
        struct inode *inode;
        unsigned flag : 1;
        union { long all; const struct { int pid, tgid; }; };
        struct { long inner; } named;
        char comm[16];
    } task;";
const SECOND: &str = "
    struct task_struct { int pid; } of_some_driver;
    struct inode { char pad[300]; long i_ino; } inode;";

fn compile(dwarf: &str) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("first.c"), FIRST).unwrap();
    std::fs::write(folder.path().join("second.c"), SECOND).unwrap();
    let arguments = [dwarf, "-gz=none", "-shared", "-nostdlib", "first.c", "second.c", "-o", "out"];
    assert!(Command::new("cc").args(arguments).current_dir(&folder).status().unwrap().success());
    std::fs::read(folder.path().join("out")).unwrap()
}

fn read(elf: &[u8], enough: impl Fn(&Types) -> bool) -> Option<Types> {
    Types::from_dwarf(|name| section(elf, name), enough)
}

#[test]
fn dwarf_gives_the_offsets_that_the_abi_does() {
    for version in ["-gdwarf-4", "-gdwarf-5"] {
        let types = read(&compile(version), |_| false).unwrap();
        let task = ["pid", "tgid", "comm", "inner", "flag"].map(|it| types.get("task_struct", it));
        assert_eq!(task, [Some(16), Some(20), Some(32), None, None]);
        assert_eq!(types.size("task_struct"), Some(48));
        assert_eq!(types.get("inode", "i_ino"), Some(304));
        assert_eq!(types.get("mod_mem_type", "MOD_INIT_TEXT"), Some(4));
    }
}

#[test]
fn dwarf_is_read_no_further_than_needed() {
    let types = read(&compile("-g"), |types| types.size("task_struct").is_some()).unwrap();
    assert_eq!((types.size("task_struct"), types.size("inode")), (Some(48), None));
}

#[test]
fn corrupt_dwarf_is_survived() {
    let elf = compile("-g");
    let changes = || vec(any::<(Index, u8)>(), 0..4);
    proptest!(seeded(), |(in_info in changes(), in_abbreviations in changes())| {
        let [mut info, mut abbreviations] =
            [".debug_info", ".debug_abbrev"].map(|name| section(&elf, name).unwrap().to_vec());
        damage(&mut info, &in_info);
        damage(&mut abbreviations, &in_abbreviations);
        let damaged = |name: &str| match name {
            ".debug_info" => Some(&info[..]),
            ".debug_abbrev" => Some(&abbreviations[..]),
            _ => section(&elf, name),
        };
        prop_assert!(Types::from_dwarf(damaged, |_| false).is_some());
    });
}

#[test]
fn btf_of_either_era_gives_every_part() {
    for era in ERAS {
        assert!(era.layout(&era.addresses()).is_complete(&era.addresses()));
    }
}

#[test]
fn btf_that_contains_itself_is_refused() {
    let mut btf = Btf::new();
    btf.endless("task_struct");
    assert!(Types::from_btf(&btf.finish()).is_none());
}

#[test]
fn an_overlong_name_in_btf_is_not_copied() {
    let (mut btf, name) = (Btf::new(), "x".repeat(1000));
    btf.structure("inode", 16, &[(&name, 0), ("i_ino", 8)]);
    let types = Types::from_btf(&btf.finish()).unwrap();
    assert_eq!((types.get("inode", &name), types.get("inode", "i_ino")), (None, Some(8)));
}

fn around_an_unknown_kind() -> Btf {
    let mut btf = Btf::new();
    btf.structure("inode", 16, &[("i_ino", 8)]);
    // More elements than 16 bits can count.
    btf.future(70_000);
    btf.nested("task_struct", 32, &[("pid", 20)]);
    btf
}

#[test]
fn btf_of_an_unknown_kind_is_passed_over_by_its_layout() {
    let types = Types::from_btf(&around_an_unknown_kind().finish_with_layout()).unwrap();
    assert_eq!((types.get("inode", "i_ino"), types.get("task_struct", "pid")), (Some(8), Some(20)));
}

#[test]
fn without_a_layout_btf_is_read_up_to_an_unknown_kind() {
    let types = Types::from_btf(&around_an_unknown_kind().finish()).unwrap();
    assert_eq!((types.get("inode", "i_ino"), types.size("task_struct")), (Some(8), None));
}
