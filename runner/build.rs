//! Takes a fingerprint of the source that goes into the aarch64 build, which cargo does not keep
//! up to date with the program. A packaged crate has no neighbours to read, and gets none.

use std::path::Path;
use std::{fs, io};

const SOURCES: [&str; 11] = [
    "../emulated-host/src",
    "../files/src",
    "../guest-images/init",
    "../guest-images/src",
    "../introspect/src",
    "../profile/src",
    "../runner/src",
    "../sampler/src",
    "../sys/src",
    "../vmm/src",
    "../vpmu/src",
];

/// 64-bit FNV-1a. The two builds may come from different compilers, whose own hashers may differ.
const FNV_BASIS: u64 = 0xcbf2_9ce4_8422_2325;
const FNV_PRIME: u64 = 0x0100_0000_01b3;

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    let mut fingerprint = String::new();
    if SOURCES.iter().all(|folder| Path::new(folder).is_dir()) {
        let mut hash = FNV_BASIS;
        for folder in SOURCES {
            println!("cargo::rerun-if-changed={folder}");
            hash = add(hash, Path::new(folder))?;
        }
        fingerprint = format!("{hash:016x})");
    }
    // Without a fingerprint this is the start of every build's mark, and so is found in any.
    println!("cargo::rustc-env=TPROF_SOURCE_MARK=(source of tprof-vmm {fingerprint}");
    Ok(())
}

fn add(hash: u64, path: &Path) -> io::Result<u64> {
    if path.is_dir() {
        let entries = fs::read_dir(path)?.map(|entry| Ok(entry?.path()));
        let mut entries = entries.collect::<io::Result<Vec<_>>>()?;
        entries.sort();
        return entries.iter().try_fold(hash, |hash, entry| add(hash, entry));
    }
    // An editor's backups and locks are no source.
    let is_source =
        path.extension().is_some_and(|it| ["rs", "c", "h"].map(Some).contains(&it.to_str()));
    let bytes = if is_source && path.is_file() { fs::read(path)? } else { Vec::new() };
    Ok(bytes.iter().fold(hash, |hash, &byte| (hash ^ u64::from(byte)).wrapping_mul(FNV_PRIME)))
}
