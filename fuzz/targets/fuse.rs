//! A guest's FUSE requests: none reads or changes what is not shared, or makes a special file.

#![no_main]

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::Path;

use arbitrary::Arbitrary;
use tprof_share::{Access, Export, FileServer, Host};

const SECRET: &[u8] = b"\xf3never shared\x9d";
const NAMES: [&str; 8] = ["a", "b", "c", "up", "0", "1", "..", "../secret"];

#[derive(Arbitrary, Debug)]
enum Field {
    Small(u8),
    Word(u32),
    Name(u8),
    Bytes(Vec<u8>),
}

#[derive(Arbitrary, Debug)]
struct Request {
    opcode: u8,
    node: u8,
    fields: Vec<Field>,
    false_length: Option<u32>,
    room: u16,
}

impl Request {
    /// `fuse_in_header`, and then the fields.
    fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = vec![0; 40];
        for field in &self.fields {
            match field {
                Field::Small(value) => bytes.extend(u64::from(*value).to_le_bytes()),
                Field::Word(value) => bytes.extend(value.to_le_bytes()),
                Field::Name(index) => {
                    bytes.extend(NAMES[usize::from(index % 8)].bytes().chain([0]))
                }
                Field::Bytes(more) => bytes.extend(more),
            }
        }
        let length = self.false_length.unwrap_or(bytes.len() as u32);
        bytes[..4].copy_from_slice(&length.to_le_bytes());
        (bytes[4], bytes[16]) = (self.opcode % 64, self.node % 16);
        bytes
    }
}

struct Echo;

impl Host for Echo {
    fn generate(&mut self, name: &OsStr) -> Option<Vec<u8>> {
        Some(name.as_encoded_bytes().into())
    }
}

/// Also gives the folders their rights back, so that they can be removed.
fn check_made_files(folder: &Path) {
    fs::set_permissions(folder, Permissions::from_mode(0o700)).unwrap();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let status = entry.metadata().unwrap();
        assert!(status.is_file() || status.is_dir() || status.is_symlink());
        assert_eq!(status.mode() & 0o6000, 0);
        if status.is_dir() {
            check_made_files(&entry.path());
        }
    }
}

libfuzzer_sys::fuzz_target!(|requests: Vec<Request>| {
    let top = tempfile::tempdir_in("/dev/shm").unwrap();
    let path = |name| top.path().join(name);
    for folder in ["rw/a", "ro"] {
        fs::create_dir_all(path(folder)).unwrap();
    }
    for (name, bytes) in [("secret", SECRET), ("rw/b", b"b"), ("ro/a", b"a")] {
        fs::write(path(name), bytes).unwrap();
    }
    symlink("..", path("rw/up")).unwrap();
    symlink("../secret", path("ro/b")).unwrap();
    let state = || {
        let status = |name| path(name).metadata().unwrap();
        ["", "secret", "ro", "ro/a"]
            .map(status)
            .map(|it| (it.mode(), it.len(), it.nlink(), it.mtime_nsec()))
    };
    let before = state();

    let export = |(name, access)| Export::new(&path(name), "/x".into(), access).unwrap();
    let exports = [("rw", Access::ReadWrite), ("ro", Access::Read)].map(export).into();
    let mut server = FileServer::new(exports, Vec::new(), Box::new(Echo)).unwrap();
    let mut knows_secret = false;
    let has_secret = |bytes: &[u8]| bytes.windows(SECRET.len()).any(|it| it == SECRET);
    for request in &requests {
        let mut bytes = request.to_bytes();
        // The fuzzer can learn the secret from our own comparisons.
        knows_secret |= has_secret(&bytes);
        let reply = server.serve(&mut bytes, request.room.into());
        assert!(reply.len() <= request.room.into() && (knows_secret || !has_secret(reply)));
    }
    for file in server.programs().iter().filter_map(|it| server.open(it)) {
        assert_ne!(file.metadata().unwrap().ino(), path("secret").metadata().unwrap().ino());
    }
    assert_eq!(state(), before);
    check_made_files(&path("rw"));
});
