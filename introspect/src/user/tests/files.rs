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

/// Each call in the source is to a function of its own, so their order says which stub is whose.
#[test]
fn plt_stubs_are_named_whatever_the_linker() {
    let folder = tempfile::tempdir().unwrap();
    let source = "int first(void), second(void), taken(void); void *address(void) { return taken; }
        int calls(void) { first(); second(); return taken() + 1; }";
    fs::write(folder.path().join("p.c"), source).unwrap();
    // Rust's toolchain has an lld, and `tools/setup` installs Debian's where it has not.
    let linkers = "mkdir mold lld; ln -s $(command -v mold) mold/ld
        ln -s $(ls $(rustc --print sysroot)/lib/rustlib/*/bin/rust-lld || command -v ld.lld) ld.lld
        printf '#!/bin/sh\nexec %s/ld.lld \"$@\"' $PWD >lld/ld; chmod +x lld/ld";
    shell(folder.path(), linkers);
    let (x86, arm64, arm) = ("", "aarch64-linux-gnu-", "arm-linux-gnueabihf-");
    let mut builds = vec![(x86, "-Blld -Wl,-z,retpolineplt".to_owned())];
    for linker in ["-fuse-ld=bfd", "-fuse-ld=gold", "-Blld", "-Bmold"] {
        let targets = [(x86, ""), (x86, "-Wl,-z,now"), (x86, "-m32"), (arm64, "")];
        builds.extend(targets.map(|(tools, flags)| (tools, format!("{linker} {flags}"))));
        if !linker.contains("gold") {
            builds.push((x86, format!("{linker} -fcf-protection")));
            builds.push((arm64, format!("{linker} -mbranch-protection=standard")));
        }
    }
    builds.extend(["-mthumb", "-marm", "-Wl,--long-plt"].map(|flags| (arm, flags.to_owned())));
    for (tools, flags) in builds {
        let build = format!("{tools}gcc -O1 -shared -fPIC -nostdlib {flags} p.c -o p");
        let calls = format!("{tools}objdump --disassemble=calls --no-show-raw-insn p");
        let listing =
            String::from_utf8(shell(folder.path(), &format!("{build}; {calls}"))).unwrap();
        let target = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
            [_, "call" | "bl" | "blx", target, name] if !name.contains("thunk") => {
                u64::from_str_radix(target, 16).ok()
            }
            _ => None,
        };
        for strip in ["true".to_owned(), format!("{tools}strip p")] {
            let program = Program::parse("p", shell(folder.path(), &format!("{strip}; cat p")));
            let symbols = program.as_ref().unwrap().symbols();
            let stubs = listing.lines().filter_map(target).map(|it| symbols.lookup(it));
            let names: Vec<_> = stubs.map(|it| it.map_or("?", |it| it.name)).collect();
            assert_eq!(names, ["first@plt", "second@plt", "taken@plt"], "{build}; {strip}");
        }
    }
}

#[test]
fn a_32_bit_library_is_named_by_its_dynamic_symbols() {
    let folder = tempfile::tempdir().unwrap();
    for compiler in ["cc -m32", "arm-linux-gnueabihf-gcc"] {
        let build =
            format!("echo 'void f(void) {{}}' | {compiler} -xc -shared -nostdlib -s -o l -");
        let library =
            Program::parse("l", shell(folder.path(), &format!("{build}; cat l"))).unwrap();
        assert_eq!((name_at(&library, "f"), library.build_id().len()), ("f", 20));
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
fn the_vdsos_are_cut_out_of_the_kernel() {
    let folder = tempfile::tempdir().unwrap();
    let vdsos = ["-Wl,-soname,linux-vdso.so.1", "-m32 -Wl,-soname,linux-gate.so.1"].map(|flags| {
        let build = format!("cc -xc -shared -nostdlib -s {flags} -o v -");
        shell(folder.path(), &format!("echo 'int gettime(void) {{ return 0; }}' | {build}; cat v"))
    });
    let image = [&image::kernel("")[..], b"\x7fELF", &vdsos.concat(), &[0xff; 100]].concat();
    let found = Program::vdsos(&Kernel::parse(&image).unwrap());
    assert_eq!(paths(&found), ["[vdso]"; 2]);
    for (found, vdso) in found.iter().zip(vdsos) {
        assert_eq!((found.bytes(), name_at(found, "gettime")), (&vdso[..], "gettime"));
    }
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
