//! Compiles the guests with the C compiler that Rust links with.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

fn main() {
    println!("cargo::rerun-if-changed=bare");
    println!("cargo::rerun-if-changed=init");
    println!("cargo::rerun-if-changed=drivers");
    let files = fs::read_dir("init").expect("init's source is in the package").flatten();
    let paths = files.map(|file| file.path().display().to_string());
    let mut init: Vec<_> = paths.filter(|path| path.ends_with(".c")).collect();
    init.sort();
    let (folder, width, backends): (_, _, &[&str]) =
        match env::var("CARGO_CFG_TARGET_ARCH").as_deref() {
            Ok("aarch64") => ("bare/arm", "64", &["drivers/arm/arm.c"]),
            _ => ("bare", "", &["drivers/x86.c", "drivers/intel.c", "drivers/amd.c"]),
        };
    let flags = format!("@{folder}/flags{width}");
    compile("init", &flags, &init);
    let bare_metal = |name: &str, own: &[&str]| {
        let runtime = [
            format!("-I{folder}"),
            format!("-T{folder}/link.ld"),
            format!("{folder}/entry{width}.S"),
            format!("{folder}/runtime.c"),
        ];
        let own = own.iter().map(|&it| it.to_owned());
        compile(name, &flags, &runtime.into_iter().chain(own).collect::<Vec<_>>());
    };
    bare_metal("demo", &["bare/demo.c"]);
    bare_metal("short_loop", &["bare/known_loop.c", "-DTURNS=1000"]);
    bare_metal("long_loop", &["bare/known_loop.c", "-DTURNS=500000000"]);
    bare_metal("driver", &[&["drivers/main.c", "drivers/core.c"], backends].concat());
}

fn compile(name: &str, flags: &str, arguments: &[String]) {
    let output = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR")).join(name);
    // Only the compiler is taken from `cc`: its flags and CFLAGS are meant for hosted code.
    let compiler = cc::Build::new().get_compiler();
    let mut command = Command::new(compiler.path());
    command.arg(flags).args(arguments).arg("-o").arg(output);
    let status = command.status().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    assert!(status.success(), "{command:?} failed");
}
