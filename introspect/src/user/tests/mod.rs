//! The programs here are compiled by the tests, so their source says what each stack must be.

mod debug_files;
mod files;
mod image;
mod partial;
mod process;
mod supplied;
mod walks;
mod without_tables;

use std::fs;
use std::path::Path;
use std::process::Command;

use proptest::test_runner::{Config, RngSeed};

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

fn shell(folder: &Path, command: &str) -> Vec<u8> {
    let output = Command::new("sh").args(["-ec", command]).current_dir(folder).output().unwrap();
    assert!(output.status.success(), "{command}: {}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

/// Builds `stepped.c` as `name` in `folder`.
fn compile(folder: &Path, name: &str, flags: &str) -> Vec<u8> {
    fs::write(folder.join("stepped.c"), include_str!("stepped.c")).unwrap();
    shell(
        folder,
        &format!("cc -O1 -w -DINCREMENT=1 -Wl,--build-id,-z,lazy {flags} stepped.c -o {name}"),
    );
    fs::read(folder.join(name)).unwrap()
}
