//! Packs real programs, unpacks them with GNU cpio, and looks at the tree as the guest would.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::process::Command;

use object::{Object, ObjectSymbol};
use tempfile::{TempDir, tempdir};
use tprof_guest_images::initramfs::Archive;
use tprof_guest_images::payload::{CopyIn, PackError, Payload};
use tprof_guest_images::storage::Storage;
use tprof_guest_images::target::Target;
use tprof_introspect::Arch;

fn cpio(archive: &[u8], arguments: &[&str], folder: &Path) -> Vec<u8> {
    let mut input = tempfile::tempfile().unwrap();
    input.write_all(archive).unwrap();
    input.rewind().unwrap();
    let output = Command::new("cpio").args(arguments).current_dir(folder).stdin(input).output();
    let output = output.expect("these tests need cpio");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

/// An unpacked archive.
struct Tree {
    folder: TempDir,
    root: &'static str,
}

impl Tree {
    /// Like the kernel, makes no missing parent and reads on past a trailer.
    fn unpack(archive: &[u8], root: &'static str) -> Self {
        let folder = tempdir().unwrap();
        let mut rest = archive;
        while let Some(trailer) = rest.windows(11).position(|name| name == b"TRAILER!!!\0") {
            cpio(rest, &["--extract", "--unconditional"], folder.path());
            rest = &rest[(trailer + 11).next_multiple_of(4)..];
        }
        Self { folder, root }
    }

    fn of(payload: &Payload) -> Self {
        Self::unpack(&payload.pack().unwrap().archive, ".tprof/root")
    }

    /// Reads a file, with the kernel resolving its path as if the tree were the root.
    fn read(&self, path: impl AsRef<Path>) -> Option<Vec<u8>> {
        use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
        let root = File::open(self.folder.path().join(self.root)).unwrap();
        let open =
            || openat2(&root, path.as_ref(), OFlags::RDONLY, Mode::empty(), ResolveFlags::IN_ROOT);
        // A rename anywhere on the machine makes the kernel ask for another try.
        let opened = std::iter::repeat_with(open)
            .find(|result| !matches!(result, Err(rustix::io::Errno::AGAIN)))?;
        let mut contents = Vec::new();
        std::io::copy(&mut File::from(opened.ok()?), &mut contents).unwrap();
        Some(contents)
    }

    /// Checks that a program, and every library that `ldd` names for it, is as on the host.
    fn assert_can_start(&self, program: impl AsRef<Path>) {
        let listed = Command::new("ldd").arg(program.as_ref().canonicalize().unwrap()).output();
        let listed = String::from_utf8(listed.unwrap().stdout).unwrap();
        let libraries = listed.split_whitespace().filter(|word| word.starts_with('/'));
        for path in libraries.map(Path::new).chain([program.as_ref()]) {
            assert!(self.read(path) == Some(fs::read(path).unwrap()), "{path:?}");
        }
    }

    fn settings(&self, tag: char) -> Vec<String> {
        let text = fs::read_to_string(self.folder.path().join(".tprof/settings")).unwrap();
        text.split('\0').filter_map(|string| string.strip_prefix(tag)).map(String::from).collect()
    }
}

fn payload(command: impl AsRef<OsStr>, copy_in: &[&str]) -> Payload {
    let mut payload = Payload::default();
    payload.command = vec![command.as_ref().into()];
    payload.copy_in = copy_in.iter().map(|text| CopyIn::parse(text.as_ref()).unwrap()).collect();
    payload
}

fn script(folder: &TempDir, name: &str, text: &str) -> PathBuf {
    let path = folder.path().join(name);
    fs::write(&path, text).unwrap();
    fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
    path
}

/// Builds `bin/app`, which finds `lib/libanswer.so` through `$ORIGIN`, and a link to it.
fn app_with_library() -> TempDir {
    let folder = tempdir().unwrap();
    let recipe = "mkdir bin lib && ln -s bin/app link
        echo 'int answer(void) { return 42; }' | cc -xc -shared -fPIC - -o lib/libanswer.so
        echo 'int answer(void); int main(void) { return answer(); }' |
            cc -xc - -Llib -lanswer -Wl,-rpath,'$ORIGIN/../lib' -o bin/app";
    let status = Command::new("sh").args(["-ec", recipe]).current_dir(&folder).status();
    assert!(status.unwrap().success());
    folder
}

#[test]
fn entries_come_parents_first_and_through_links() {
    let mut archive = Archive::new();
    archive.symlink("/lib", "usr/lib");
    archive.file(OsStr::from_bytes(b"lib/\xff"), 0o640, b"bytes");
    archive.char_device("/dev/console", 5, 1);
    archive.dir("/tmp", 0o1777);
    let bytes = archive.finish();

    let names = cpio(&bytes, &["--list"], Path::new("/"));
    assert_eq!(names, b"dev\ndev/console\nlib\ntmp\nusr\nusr/lib\nusr/lib/\xff\n");
    let long = cpio(&bytes, &["--list", "--verbose"], Path::new("/"));
    let long = String::from_utf8_lossy(&long).split_whitespace().collect::<Vec<_>>().join(" ");
    for part in
        ["crw------- 1 root root 5, 1", "drwxrwxrwt", "-rw-r----- 1 root root 5", "lib -> usr/lib"]
    {
        assert!(long.contains(part), "{part} in {long}");
    }
}

#[test]
fn a_script_brings_its_interpreters_even_where_folders_took_the_place_of_links() {
    let folder = tempdir().unwrap();
    let inner = script(&folder, "inner", "#!/usr/bin/env cat\n");
    let outer = script(&folder, "outer", &format!("#!{}\n", inner.display()));
    let mut archive = Archive::new();
    archive.dir("/lib/modules", 0o755);
    archive.dir("/bin", 0o755);
    archive.program(&outer).unwrap();
    archive.program("/bin/sh").unwrap();

    let tree = Tree::unpack(&archive.finish(), "");
    for program in
        [outer, inner, "/usr/bin/env".into(), which::which("cat").unwrap(), "/bin/sh".into()]
    {
        tree.assert_can_start(program);
    }
}

#[test]
fn origin_is_the_folder_of_the_real_program() {
    let app = app_with_library();
    let payload = payload(app.path().join("link"), &[]);
    Tree::of(&payload).assert_can_start(app.path().join("link"));

    let library = app.path().join("lib/libanswer.so").canonicalize().unwrap();
    assert!(payload.pack().unwrap().programs.iter().any(|(guest, _)| *guest == library));
}

#[test]
fn a_program_copied_elsewhere_is_the_command_and_finds_its_library_beside_the_loader() {
    let app = app_with_library();
    let payload = payload("app", &[&format!("{}/bin/app:/usr/bin", app.path().display())]);
    let tree = Tree::of(&payload);
    assert_eq!(tree.read(&tree.settings('p')[0]), fs::read(app.path().join("bin/app")).ok());

    let programs = payload.pack().unwrap().programs;
    let is_loader = |path: &&PathBuf| path.file_name().unwrap().as_bytes().starts_with(b"ld-");
    let loader = programs.iter().map(|(guest, _)| guest).find(is_loader).unwrap();
    let library = fs::read(app.path().join("lib/libanswer.so")).ok();
    assert_eq!(tree.read(loader.with_file_name("libanswer.so")), library);
}

#[test]
fn a_missing_library_is_named() {
    let app = app_with_library();
    fs::remove_file(app.path().join("lib/libanswer.so")).unwrap();
    let error = payload(app.path().join("bin/app"), &[]).pack().unwrap_err();
    assert!(error.to_string().contains("libanswer.so"), "{error}");
    assert_eq!(error.status(), 125);
}

#[test]
fn a_bad_command_has_a_shells_status() {
    let folder = tempdir().unwrap();
    fs::write(folder.path().join("text"), "").unwrap();
    let status = |command: &Path| payload(command, &[]).pack().unwrap_err().status();
    assert_eq!(status(Path::new("no-such-command-anywhere")), 127);
    assert_eq!(status(Path::new("")), 127);
    assert_eq!(status(&folder.path().join("absent")), 127);
    assert_eq!(status(&folder.path().join("text")), 126);
    assert_eq!(status(folder.path()), 126);
}

#[test]
fn relative_copies_land_in_the_working_directory() {
    let manifest = fs::read("Cargo.toml").ok();
    let mut payload = payload("true", &["Cargo.toml", "bare"]);
    assert_eq!(Tree::of(&payload).read(fs::canonicalize("Cargo.toml").unwrap()), manifest);

    payload.workdir = Some("/srv/job".into());
    let tree = Tree::of(&payload);
    assert_eq!(tree.settings('w'), ["/srv/job"]);
    assert_eq!(tree.read("/srv/job/Cargo.toml"), manifest);
    assert_eq!(tree.read("/srv/job/bare/flags"), fs::read("bare/flags").ok());
}

#[test]
fn the_environment_holds_only_what_was_asked_for() {
    let mut payload = payload("/bin/sh", &[]);
    let asked = ["A=b=c", "TERM=vt100", "CARGO_PKG_NAME", "NOT_SET_ON_THE_HOST", "PATH=/opt"];
    payload.env = asked.map(Into::into).into();
    assert_eq!(
        Tree::of(&payload).settings('e'),
        ["A=b=c", "CARGO_PKG_NAME=tprof-guest-images", "HOME=/root", "PATH=/opt", "TERM=vt100"]
    );
    payload.env = vec!["=x".into()];
    assert!(matches!(payload.pack(), Err(PackError::Variable(_))));
}

#[test]
fn what_cannot_be_copied_is_refused() {
    let folder = tempdir().unwrap();
    let path = |name: &str| folder.path().join(name).into_os_string().into_string().unwrap();
    let refusal = |copy: &str| payload("true", &[copy]).pack().unwrap_err();

    File::create(path("sparse")).unwrap().set_len((2 << 30) + 1).unwrap();
    assert!(matches!(refusal(&path("sparse")), PackError::TooLarge(_)));
    let _socket = UnixListener::bind(path("socket")).unwrap();
    assert!(matches!(refusal(&path("socket")), PackError::Special(_)));
    symlink("loop", path("loop")).unwrap();
    assert!(matches!(refusal(&path("loop")), PackError::Read { .. }));
    script(&folder, "itself", &format!("#!{}\n", path("itself")));
    assert!(matches!(refusal(&path("itself")), PackError::InterpreterLoop(_)));
    assert!(matches!(refusal("Cargo.toml:/proc/x"), PackError::Reserved(_)));
}

#[test]
fn links_in_a_folder_are_not_followed() {
    let folder = tempdir().unwrap();
    symlink(".", folder.path().join("again")).unwrap();
    fs::write(folder.path().join("file"), "text").unwrap();
    let tree = Tree::of(&payload("true", &[&format!("{}:/data", folder.path().display())]));
    assert_eq!(tree.read("/data/again/again/file").unwrap(), b"text");
}

#[test]
fn init_is_static_and_its_request_has_a_32_bit_address() {
    let tree = Tree::unpack(&Payload::default().pack().unwrap().archive, "");
    let init = tree.read(tprof_guest_images::INIT_PATH).unwrap();
    let init = object::File::parse(&*init).unwrap();
    assert_eq!(init.kind(), object::ObjectKind::Executable);
    assert!(init.section_by_name(".interp").is_none());
    assert!(init.symbol_by_name("request").unwrap().address() < 1 << 32);
}

#[test]
fn the_demo_keeps_its_functions_apart_and_can_be_unwound() {
    let demo = object::File::parse(tprof_guest_images::DEMO).unwrap();
    let stages = ["verify_checksum", "lookup_route", "parse_headers", "update_counters"];
    let addresses = stages.map(|name| demo.symbol_by_name(name).unwrap().address());
    assert_eq!(std::collections::BTreeSet::from(addresses).len(), 4);
    assert!(demo.section_by_name(".eh_frame").is_some());
    assert!(demo.build_id().unwrap().is_some());
}

/// Builds a root for arm64 with a merged `/usr`, whose `sh` is an absolute link to a program that
/// needs `libouter.so`, which needs `libinner.so`. Beside it, `bin/app` finds `lib/libown.so`
/// through `$ORIGIN`, and `narrow` is a 32-bit program.
fn arm_root() -> (TempDir, Target) {
    let folder = tempdir().unwrap();
    let recipe = "L=root/usr/lib/aarch64-linux-gnu
        mkdir -p $L root/usr/bin bin lib; ln -s usr/bin root/bin; ln -s /bin/box root/usr/bin/sh
        cc() { aarch64-linux-gnu-gcc -xc - -L$L -Llib -Wl,-rpath-link,$L \"$@\"; }
        echo 'int inner(void) { return 1; }' | cc -shared -o $L/libinner.so.1
        ln -s libinner.so.1 $L/libinner.so
        echo 'int inner(void); int f(void) { return inner(); }' >f.c
        cc -shared -linner -o $L/libouter.so <f.c; cc -shared -linner -o lib/libown.so <f.c
        echo 'int f(void); int main(void) { return f(); }' >main.c
        cc -louter -o root/usr/bin/box <main.c
        cc -lown -Wl,-rpath,'$ORIGIN/../lib' -o bin/app <main.c
        echo 'void _start(void) {}' | arm-linux-gnueabihf-gcc -xc - -nostdlib -static -o narrow";
    let status = Command::new("sh").args(["-ec", recipe]).current_dir(&folder).status();
    assert!(status.unwrap().success(), "these tests need the cross compilers for Arm");
    let target = Target::new(Arch::Arm64, b"the init".into(), Some(folder.path().join("root")));
    (folder, target)
}

fn pack_for(target: &Target, command: impl AsRef<OsStr>) -> Result<Tree, PackError> {
    let packed = payload(command, &[]).pack_for(target, &Storage::default())?;
    Ok(Tree::unpack(&packed.archive, ".tprof/root"))
}

#[test]
fn a_foreign_guest_gets_its_programs_and_libraries_from_its_root() {
    let (folder, target) = arm_root();
    let built = |path: &str| Some(fs::read(folder.path().join(path)).unwrap());
    let library = |tree: &Tree, name| tree.read(format!("/lib/aarch64-linux-gnu/{name}"));
    let inner = built("root/usr/lib/aarch64-linux-gnu/libinner.so.1");

    let script = script(&folder, "script", "#!/bin/sh\n");
    for command in [Path::new("sh"), Path::new("/bin/sh"), &script] {
        let tree = pack_for(&target, command).unwrap();
        assert_eq!(fs::read(tree.folder.path().join(".tprof/init")).unwrap(), b"the init");
        assert!(tree.read(&tree.settings('p')[0]).is_some(), "{command:?}");
        assert!(tree.read("/bin/sh") == built("root/usr/bin/box"), "{command:?}");
        assert!(library(&tree, "libinner.so") == inner && library(&tree, "libc.so.6").is_some());
        assert!(tree.read("/lib/ld-linux-aarch64.so.1").is_some());
    }
    let app = folder.path().join("bin/app");
    let copies = payload(&app, &["/bin/sh", "/usr/bin/box:/opt/"]);
    let packed = copies.pack_for(&target, &Storage::default()).unwrap();
    let tree = Tree::unpack(&packed.archive, ".tprof/root");
    assert!(["/bin/sh", "/opt/box"].iter().all(|it| tree.read(it) == built("root/usr/bin/box")));

    // With no section headers, as sstrip leaves it: e_shoff, e_shnum and e_shstrndx are 0.
    let mut stripped = fs::read(&app).unwrap();
    stripped[0x28..0x30].fill(0);
    stripped[0x3c..0x40].fill(0);
    fs::write(&app, stripped).unwrap();
    let tree = pack_for(&target, &app).unwrap();
    assert!(library(&tree, "libown.so") == built("lib/libown.so"));
    assert!(library(&tree, "libinner.so") == inner);

    fs::remove_file(folder.path().join("lib/libown.so")).unwrap();
    let error = pack_for(&target, &app).err().unwrap().to_string();
    assert!(error.contains("there is no \"libown.so\" for arm64"), "{error}");
}

#[test]
fn a_command_that_the_guests_cpu_cannot_run_is_refused() {
    let (folder, arm64) = arm_root();
    let [wide, narrow] = ["bin/app", "narrow"].map(|name| folder.path().join(name));
    let [x86, arm] = [Arch::X86, Arch::Arm].map(|arch| Target::new(arch, Vec::new(), None));
    assert!(pack_for(&arm64, &narrow).is_ok() && pack_for(&arm, &narrow).is_ok());

    let script = script(&folder, "script", &format!("#!{}\n", wide.display()));
    for (target, command, text) in [
        (&arm, wide.as_path(), "is built for arm64, and the guest is 32-bit Arm"),
        (&arm, &script, "is built for arm64, and the guest is 32-bit Arm"),
        (&x86, &narrow, "is built for 32-bit Arm, and the guest is x86"),
        (&arm, Path::new("cpio"), "the guest is 32-bit Arm; build it with arm-linux-gnueabihf-gcc"),
    ] {
        let error = pack_for(target, command).err().unwrap();
        assert!(error.status() == 126 && error.to_string().contains(text), "{error}");
    }
}

#[test]
fn no_link_leads_out_of_a_root() {
    let folder = tempdir().unwrap();
    fs::create_dir(folder.path().join("bin")).unwrap();
    let outside = script(&folder, "outside", "#!/absent\n");
    let climb = Path::new(&"../".repeat(20)).join(outside.strip_prefix("/").unwrap());
    let target = Target::new(Arch::Arm, Vec::new(), Some(folder.path().into()));
    for (name, to) in [("tprof-a", outside), ("tprof-b", climb), ("tprof-c", "tprof-c".into())] {
        symlink(to, folder.path().join("bin").join(name)).unwrap();
        assert_eq!(pack_for(&target, name).err().unwrap().status(), 127, "{name}");
    }
}

/// Runs a shell script in a new folder, whose path has no link in it. `library PATH CODE FLAGS...`
/// and `program PATH CODE FLAGS...` build one, and keep every library that they are linked with.
fn built(recipe: &str) -> (TempDir, PathBuf) {
    let folder = tempdir().unwrap();
    let path = folder.path().canonicalize().unwrap();
    let functions = r#"PATH=$PATH:/usr/sbin:/sbin
        program() {
            mkdir -p "$(dirname "$1")"; out=$1 code=$2; shift 2
            echo "$code" | cc -xc - -o "$out" -Wl,--no-as-needed "$@"
        }
        library() { program "$@" -shared -fPIC -Wl,-soname,"${1##*/}"; }"#;
    let script = format!("{functions}\n{recipe}");
    let status = Command::new("sh").args(["-ec", &script]).current_dir(&path).status();
    assert!(status.unwrap().success());
    (folder, path)
}

/// The libraries under `folder` that `program` brings, relative to it.
fn libraries_of(folder: &Path, program: &str) -> Vec<String> {
    let programs = payload(folder.join(program), &[]).pack().unwrap().programs;
    let ours = programs.iter().filter_map(|(guest, _)| guest.strip_prefix(folder).ok());
    ours.map(|it| it.to_str().unwrap().to_owned()).filter(|it| it != program).collect()
}

#[test]
fn a_programs_own_loader_is_packed_and_not_run() {
    let (_folder, path) = built(
        r#"program copied/ld-own.so "int main(void) { return mkdir(\"$PWD/ran\", 0700); }" \
            -static -include sys/stat.h
        program copied/app 'int main(void) {}' -Wl,--dynamic-linker,$PWD/copied/ld-own.so
        echo secret >secret; echo '#!'$PWD/secret >copied/script; chmod +x copied/script
        program copied/thief 'int main(void) {}' -Wl,--dynamic-linker,$PWD/secret"#,
    );
    let tree = Tree::of(&payload("true", &[&format!("{}/copied:/srv", path.display())]));
    assert!(!path.join("ran").exists());
    assert!(tree.read(path.join("copied/ld-own.so")).is_some());
    assert_eq!(tree.read(path.join("secret")), None);
}

#[test]
fn a_link_in_place_of_a_loaders_configuration_fetches_nothing() {
    let (_folder, path) = built(
        r#"library copied/lib/ld-musl-any.so.1 '' -nostdlib
        library copied/lib/ld-own.so "const char it[] = \"$PWD/copied/etc/ld.so.cache\";" -nostdlib
        mkdir copied/etc; echo secret >secret
        for name in ld-musl-any.path ld.so.cache; do ln -s "$PWD/secret" copied/etc/$name; done
        for name in ld-musl-any.so.1 ld-own.so; do
            program copied/for-$name 'void _start(void) {}' -nostdlib -pie \
                -Wl,--dynamic-linker,$PWD/copied/lib/$name
        done"#,
    );
    let tree = Tree::of(&payload("true", &[&format!("{}/copied:/srv", path.display())]));
    for loader in ["ld-musl-any.so.1", "ld-own.so"] {
        assert!(tree.read(path.join("copied/lib").join(loader)).is_some(), "{loader}");
    }
    assert_eq!(tree.read(path.join("secret")), None);
}

#[test]
fn rpath_is_inherited_and_runpath_is_not() {
    let (_folder, path) = built(
        r#"library far/libinner.so ''; library near/libinner.so ''
        library near/libplain.so '' -Lfar -linner
        library near/libown.so '' -Lfar -linner -Wl,--enable-new-dtags,-rpath,'${ORIGIN}/../far'
        main='int main(void) {}' near='-Lnear -Wl,-rpath,$ORIGIN/near,-rpath-link,far'
        program inherits "$main" $near -lplain -Wl,--disable-new-dtags
        program overrides "$main" $near -lown -Wl,--disable-new-dtags
        program lacks "$main" $near -lplain -Wl,--enable-new-dtags
        program shares "$main" $near -lown -linner -Wl,--enable-new-dtags
        ./inherits; ./overrides; ./shares; if ./lacks 2>/dev/null; then false; fi"#,
    );
    assert_eq!(libraries_of(&path, "inherits"), ["near/libinner.so", "near/libplain.so"]);
    assert_eq!(libraries_of(&path, "overrides"), ["far/libinner.so", "near/libown.so"]);
    assert_eq!(libraries_of(&path, "shares"), ["near/libinner.so", "near/libown.so"]);
    for program in ["inherits", "overrides", "shares"].map(|name| path.join(name)) {
        Tree::of(&payload(&program, &[])).assert_can_start(program);
    }
    let error = payload(path.join("lacks"), &[]).pack().unwrap_err();
    assert!(error.to_string().contains("libinner.so"), "{error}");
}

#[test]
fn every_build_that_the_guests_cpu_may_choose_is_packed_and_none_for_another_abi() {
    let (_folder, path) = built(
        r#"library lib/libx.so ''; library lib/glibc-hwcaps/x86-64-v2/libx.so ''
        library lib/glibc-hwcaps/x86-64-v4/libx.so ''; library later/libx.so ''
        mkdir arm; arm-linux-gnueabihf-gcc -xc /dev/null -shared -nostdlib -o arm/libx.so
        program app 'int main(void) {}' -Llib -lx -Wl,-rpath,$PWD/arm:$PWD/lib:$PWD/later"#,
    );
    assert_eq!(
        libraries_of(&path, "app"),
        ["lib/glibc-hwcaps/x86-64-v2/libx.so", "lib/glibc-hwcaps/x86-64-v4/libx.so", "lib/libx.so"]
    );
}

#[test]
fn a_loaders_own_cache_is_read_in_both_formats() {
    for format in ["new", "compat"] {
        let (_folder, path) = built(&format!(
            r#"library lib/ld-own.so "const char cache[] = \"$PWD/etc/ld.so.cache\";" -nostdlib
            library odd/libx.so.1 '' -nostdlib
            program app 'void _start(void) {{}}' -nostdlib -Lodd -l:libx.so.1 \
                -Wl,--dynamic-linker,$PWD/lib/ld-own.so
            mkdir -p etc root/etc "root$PWD"; cp -r odd "root$PWD"; echo "$PWD/odd" >root/etc/ld.so.conf
            ldconfig -X -c {format} -r root; mv root/etc/ld.so.cache etc"#
        ));
        assert_eq!(libraries_of(&path, "app"), ["lib/ld-own.so", "odd/libx.so.1"]);
    }
}

#[test]
fn musls_loader_is_its_libc_and_has_a_list_of_folders() {
    let (_folder, path) = built(
        r#"library lib/ld-musl-any.so.1 '' -nostdlib; library listed/libc.so '' -nostdlib
        library listed/libx.so '' -nostdlib; library own/libinner.so '' -nostdlib
        library own/libouter.so '' -nostdlib -Lown -linner
        mkdir etc; printf '/absent\n%s\n' "$PWD/listed" >etc/ld-musl-any.path
        program app 'void _start(void) {}' -nostdlib -Llisted -Lown -lc -lx -louter \
            -Wl,--dynamic-linker,$PWD/lib/ld-musl-any.so.1,--enable-new-dtags,-rpath,$PWD/own"#,
    );
    assert_eq!(
        libraries_of(&path, "app"),
        ["lib/ld-musl-any.so.1", "listed/libx.so", "own/libinner.so", "own/libouter.so"]
    );
    assert!(
        Tree::of(&payload(path.join("app"), &[])).read(path.join("etc/ld-musl-any.path")).is_some()
    );
}

/// Runs `test` again in a process of its own, with each of `variables` set to a subfolder of what
/// `recipe` builds, and then to what it was. Only that process is given the folder.
fn with_variables(test: &str, recipe: &str, variables: &[(&str, &str)]) -> Option<PathBuf> {
    const FOLDER: &str = "TPROF_TEST_FOLDER";
    if let Some(folder) = std::env::var_os(FOLDER) {
        return Some(folder.into());
    }
    let (_folder, path) = built(recipe);
    let mut again = Command::new(std::env::current_exe().unwrap());
    for (name, subfolder) in variables {
        let before = std::env::var(name).unwrap_or_default();
        again.env(name, format!("{}/{subfolder}:{before}", path.display()));
    }
    let output = again.env(FOLDER, &path).args(["--exact", test]).output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(text.contains("ok. 1 passed"), "{text}");
    None
}

#[test]
fn ld_library_path_comes_between_rpath_and_runpath() {
    let Some(path) = with_variables(
        "ld_library_path_comes_between_rpath_and_runpath",
        "library own/libx.so ''; library variable/libx.so ''
        for tags in enable disable; do
            program $tags 'int main(void) {}' -Lown -lx -Wl,--$tags-new-dtags,-rpath,$PWD/own
        done",
        &[("LD_LIBRARY_PATH", "variable")],
    ) else {
        return;
    };
    assert_eq!(libraries_of(&path, "enable"), ["variable/libx.so"]);
    assert_eq!(libraries_of(&path, "disable"), ["own/libx.so"]);
}

#[test]
fn a_program_that_was_copied_in_comes_before_another_of_its_name() {
    let Some(path) = with_variables(
        "a_program_that_was_copied_in_comes_before_another_of_its_name",
        "mkdir other aside; cp /usr/bin/true other/cat; ln -s cat other/alias; cp /usr/bin/false aside/cat
        for name in cat alias; do echo \"#!/usr/bin/env $name\" >$name.sh; chmod +x $name.sh; done",
        &[("PATH", "other")],
    ) else {
        return;
    };
    let at = |name: &str| path.join(name).into_os_string().into_string().unwrap();
    for (command, copies, expected) in [
        (at("cat.sh"), vec![], at("other/cat")),
        (at("cat.sh"), vec!["/usr/bin/cat"], "/usr/bin/cat".into()),
        ("cat".into(), vec![&at("cat.sh"), "/usr/bin/cat"], "/usr/bin/cat".into()),
        (at("alias.sh"), vec!["/usr/bin/cat"], "/usr/bin/cat".into()),
        (at("cat.sh"), vec![&at("aside/cat")], at("aside/cat")),
    ] {
        let tree = Tree::of(&payload(&command, &copies));
        let variables = tree.settings('e');
        let folders = variables.iter().find_map(|it| it.strip_prefix("PATH=")).unwrap();
        let found = folders.split(':').find_map(|folder| tree.read(format!("{folder}/cat")));
        assert!(found == fs::read(&expected).ok(), "{command} with {copies:?}");
    }
}
