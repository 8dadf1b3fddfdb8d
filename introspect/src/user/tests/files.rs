use std::fs;
use std::path::Path;

use proptest::prelude::*;

use super::{compile, image, shell};
use crate::image::Kernel;
use crate::symbols::file::{Identity, LoadError, SymbolFiles};
use crate::user::Program;

impl Program {
    fn in_initrd(initrd: &[u8]) -> Vec<Self> {
        Self::try_in_initrd(initrd).unwrap()
    }
}

fn paths(programs: &[Program]) -> Vec<&str> {
    programs.iter().map(Program::path).collect()
}

fn name_at<'a>(program: &'a Program, alias: &str) -> &'a str {
    program.symbols().lookup(program.symbols().address_of(alias).unwrap()).unwrap().name
}

#[test]
fn the_c_library_has_the_names_that_people_know() {
    let libc = shell(Path::new("/"), "cat $(cc -print-file-name=libc.so.6)");
    let libc = Program::parse("libc.so.6", libc).unwrap();
    for name in ["read", "write", "open", "free", "malloc", "lseek", "fork", "printf"] {
        assert_eq!(name_at(&libc, name), name);
    }
}

#[test]
fn plt_stubs_are_named_as_objdump_names_them() {
    let folder = tempfile::tempdir().unwrap();
    for flags in ["", "-fcf-protection -Wl,-z,ibtplt"] {
        let program = Program::parse("p", compile(folder.path(), "p", flags)).unwrap();
        let listing = shell(folder.path(), "objdump -d p | grep '<[a-z_]*@plt>:'");
        for line in str::from_utf8(&listing).unwrap().lines() {
            let (address, name) = line.trim_end_matches(">:").split_once(" <").unwrap();
            let symbol = program.symbols().lookup(u64::from_str_radix(address, 16).unwrap());
            assert_eq!(symbol.map(|it| it.name), Some(name));
        }
    }
}

/// Makes `a.cpio` with /bin/a and some text, and `b.cpio` with /b.
fn archives() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    compile(folder.path(), "b", "");
    let script = "mkdir bin; cp b bin/a; ln -s a bin/link
        find stepped.c ./bin | cpio -o -H newc > a.cpio; echo b | cpio -o -H crc > b.cpio";
    shell(folder.path(), script);
    folder
}

#[test]
fn archives_follow_one_another_in_any_compression() {
    let folder = archives();
    for pack in ["cat", "gzip", "xz -C crc32", "lzma", "zstd", "lz4 -l", "bzip2", "lzop"] {
        for script in [
            format!("cat a.cpio; {pack} < b.cpio"),
            format!("{pack} < a.cpio; head -c 8 /dev/zero; cat b.cpio"),
            format!("{pack} < a.cpio; {pack} < b.cpio"),
        ] {
            let programs = Program::in_initrd(&shell(folder.path(), &script));
            assert_eq!(paths(&programs), ["/b", "/bin/a"], "{script}");
            assert_eq!(programs[1].bytes(), fs::read(folder.path().join("b")).unwrap());
        }
    }
}

#[test]
fn a_corrupt_initrd_gives_what_came_before_the_damage() {
    let folder = archives();
    let first = shell(folder.path(), "cat a.cpio");
    let rests = ["cat", "gzip", "lz4 -l"].map(|it| shell(folder.path(), &format!("{it} < b.cpio")));
    proptest!(super::seeded(200), |(kind in 0..3_usize, at in 0..200_usize, byte: u8, cut: bool)| {
        let mut rest = rests[kind].clone();
        rest[at] = byte;
        rest.truncate(if cut { at } else { usize::MAX });
        prop_assert!(paths(&Program::in_initrd(&[&first[..], &rest].concat())).contains(&"/bin/a"));
    });
}

#[test]
fn the_vdso_is_cut_out_of_the_kernel() {
    let folder = tempfile::tempdir().unwrap();
    let script = "echo 'int gettime(void) { return 0; }' > v.c
        cc -shared -nostdlib -s -Wl,-soname,linux-vdso.so.1 v.c -o v; cat v";
    let vdso = shell(folder.path(), script);
    let image = [&image::kernel("")[..], b"\x7fELF", &vdso, &[0xff; 100]].concat();
    let found = Program::vdso(&Kernel::parse(&image).unwrap()).unwrap();
    assert_eq!((found.path(), found.bytes()), ("[vdso]", &vdso[..]));
    assert_eq!(name_at(&found, "gettime"), "gettime");
}

#[test]
fn symbols_may_be_programs_and_folders_but_not_another_kernel() {
    let folder = tempfile::tempdir().unwrap();
    let root = folder.path();
    let own = image::kernel("-g -Wl,--build-id=0x01020304");
    fs::create_dir_all(root.join("usr/bin")).unwrap();
    fs::write(root.join("usr/own"), &own).unwrap();
    fs::write(root.join("other"), image::kernel("-Wl,--build-id=0x05060708")).unwrap();
    compile(root, "usr/bin/p", "-g");
    shell(root, "objcopy --only-keep-debug usr/bin/p usr/p.debug; ln -s .. usr/loop; mkfifo fifo");
    let kernel = Kernel::parse(&own).unwrap();
    let load = |path: &str| SymbolFiles::load(&[root.join(path)], &kernel.identity());

    let all = load("").unwrap();
    assert_eq!(paths(&all.programs), ["/usr/bin/p", "/usr/p.debug"]);
    assert!(all.programs.iter().all(|it| name_at(it, "outer") == "outer"));
    assert_eq!(all.programs[0].build_id(), all.programs[1].build_id());
    assert!(all.kernel.address_of("framed").is_some() && all.named.is_empty());
    assert_eq!(all.kernel_elf, Some(own));
    assert_eq!(load("usr/p.debug").unwrap().named, [(root.join("usr/p.debug"), 0)]);
    assert!(matches!(load("other"), Err(LoadError::Unfit { .. })));
}

#[test]
fn a_freestanding_elf_is_a_program_only_under_linux() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, image::kernel("-Wl,--build-id,-Ttext-segment=0x400000")).unwrap();
    let load = |at| SymbolFiles::load(&[file.path().into()], &Identity::new(&[1], vec![("f", at)]));
    assert_eq!(load(0xffff_ffff_8100_0000).unwrap().programs.len(), 1);
    assert!(matches!(load(0x10_0000), Err(LoadError::Unfit { .. })));
}
