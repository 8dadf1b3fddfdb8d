//! Outputs that replace a file.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{PermissionsExt, symlink};

use tprof_files::{Log, Replacement};

#[test]
fn a_replacement_has_no_name_until_it_is_committed() {
    let folder = tempfile::tempdir().unwrap();
    let (file, link) = (folder.path().join("file"), folder.path().join("link"));
    fs::write(&file, "old").unwrap();
    fs::set_permissions(&file, Permissions::from_mode(0o662)).unwrap();
    symlink("file", &link).unwrap();

    let mut new = Replacement::open(&link).unwrap();
    new.write_all(b"new").unwrap();
    assert_eq!(fs::read(&file).unwrap(), b"old");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
    new.commit().unwrap();
    new.write_all(b" and more").unwrap();
    assert_eq!(fs::read(&file).unwrap(), b"new and more");
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o662);
    assert!(link.is_symlink() && fs::read_dir(&folder).unwrap().count() == 2);
}

#[test]
fn a_file_that_cannot_be_renamed_over_is_overwritten_when_the_new_one_is_whole() {
    let mut nameless: File = tempfile::tempfile().unwrap();
    nameless.write_all(b"old and long").unwrap();
    let path = format!("/proc/self/fd/{}", nameless.as_raw_fd());
    let mut new = Replacement::open(path.as_ref()).unwrap();
    new.write_all(b"new").unwrap();
    assert_eq!(fs::read(&path).unwrap(), b"old and long");
    new.commit().unwrap();
    new.write_all(b"er").unwrap();
    assert_eq!(fs::read(&path).unwrap(), b"newer");
}

#[test]
fn a_log_keeps_its_content_until_it_is_begun() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "old and long").unwrap();
    let mut log = Log::open(file.path()).unwrap();
    assert_eq!(fs::read(&file).unwrap(), b"old and long");
    log.write_all(b"new").unwrap();
    log.begin().unwrap();
    assert_eq!(fs::read(&file).unwrap(), b"new");
}
