//! Compiles the guests with the C compiler that Rust links with.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=bare");
    println!("cargo::rerun-if-changed=init");
    compile(
        "init",
        &["init/main.c", "init/command.c", "init/copy_out.c", "init/root.c", "init/vmm.c"],
    );
    compile("demo", &["-T", "bare/link.ld", "bare/entry.S", "bare/runtime.c", "bare/demo.c"]);
}

fn compile(name: &str, arguments: &[&str]) {
    let output = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR")).join(name);
    // Only the compiler is taken from `cc`: its flags and CFLAGS are meant for hosted code.
    let compiler = cc::Build::new().get_compiler();
    let mut command = Command::new(compiler.path());
    command.arg("@bare/flags").args(arguments).arg("-o").arg(output);
    let status = command.status().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    assert!(status.success(), "{command:?} failed");
}
