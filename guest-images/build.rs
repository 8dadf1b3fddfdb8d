//! Compiles the guests with the C compiler that Rust links with.

use std::env;
use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=bare");
    println!("cargo::rerun-if-changed=init");
    let init = ["main", "command", "copy_out", "disk", "graft", "root", "vmm"];
    compile("init", &init.map(|name| format!("init/{name}.c")));
    compile("demo", &["-T", "bare/link.ld", "bare/entry.S", "bare/runtime.c", "bare/demo.c"]);
}

fn compile(name: &str, arguments: &[impl AsRef<OsStr>]) {
    let output = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR")).join(name);
    // Only the compiler is taken from `cc`: its flags and CFLAGS are meant for hosted code.
    let compiler = cc::Build::new().get_compiler();
    let mut command = Command::new(compiler.path());
    command.arg("@bare/flags").args(arguments).arg("-o").arg(output);
    let status = command.status().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    assert!(status.success(), "{command:?} failed");
}
