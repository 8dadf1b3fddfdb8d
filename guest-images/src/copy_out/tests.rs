use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tempfile::tempdir;
use tprof_files::Usage;

use super::*;

fn record(kind: u32, number: u32, body: impl AsRef<[u8]>) -> Vec<u8> {
    let header = [kind, number, body.as_ref().len().try_into().unwrap()].map(u32::to_le_bytes);
    [header.as_flattened(), body.as_ref()].concat()
}

fn file(name: &str, mode: u32, contents: &str) -> Vec<u8> {
    [record(2, mode, name), record(3, 0, contents), record(4, 0, "")].concat()
}

fn folder(name: &str, entries: &[Vec<u8>]) -> Vec<u8> {
    [record(1, 0o755, name), entries.concat(), record(4, 0, "")].concat()
}

fn link(name: &str, target: &str) -> Vec<u8> {
    record(5, name.len().try_into().unwrap(), [name, target].concat())
}

fn to(host: &Path) -> CopyOut {
    CopyOut { guest: "/results".into(), host: Some(host.into()) }
}

fn receive(host: &Path, stream: &[u8], piece: usize) -> Result<(), CopyOutError> {
    let mut receiver = Receiver::new(&[to(host)], FileSet::default(), SystemTime::now())?;
    stream.chunks(piece).try_for_each(|piece| receiver.feed(piece))?;
    receiver.finish()
}

fn names(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    let mut names: Vec<_> =
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn a_copy_with_no_destination_stays_in_the_working_directory() {
    for (text, destination) in [
        ("out/a.txt", "out/a.txt"),
        ("/etc/passwd", "passwd"),
        ("../up", "up"),
        ("/a:/b:c", "/b:c"),
        (r"/a\:b\c", r"a:b\c"),
        (r"a\:b:c\:d", r"c\:d"),
    ] {
        assert_eq!(CopyOut::parse(text.as_ref()).unwrap().destination(), Path::new(destination));
    }
    for text in ["", ":host", "guest:"] {
        assert!(CopyOut::parse(text.as_ref()).is_err(), "{text:?}");
    }
}

#[test]
fn a_tree_arrives_however_the_stream_is_cut() {
    let inner = folder("sub", &[link("up", "../tool")]);
    let stream = folder("ignored", &[file("tool", 0o6755, "binary"), inner]);
    for piece in [1, 5, 13, stream.len()] {
        let host = tempdir().unwrap();
        let copy = host.path().join("copy");
        receive(&copy, &stream, piece).unwrap();
        assert_eq!(names(&copy), ["sub", "tool"]);
        assert_eq!(fs::read(copy.join("sub/up")).unwrap(), b"binary");
        assert_eq!(copy.join("tool").metadata().unwrap().permissions().mode() & 0o7700, 0o700);
    }
}

#[test]
fn a_file_goes_into_an_existing_folder_under_the_name_that_was_asked_for() {
    let host = tempdir().unwrap();
    receive(host.path(), &file(".profile", 0o644, "x"), 100).unwrap();
    assert_eq!(names(host.path()), ["results"]);
}

#[test]
fn only_a_complete_file_replaces_an_old_one() {
    let host = tempdir().unwrap();
    let path = host.path().join("file");
    fs::write(&path, "old").unwrap();
    let whole = file("", 0o644, "new");
    let failed = [record(2, 0o644, ""), record(3, 0, "ne"), record(4, 5, "")].concat();
    let missing = record(6, 2, "");
    for stream in (0..whole.len()).map(|end| &whole[..end]).chain([&failed[..], &missing]) {
        let error = receive(&path, stream, 100).unwrap_err().to_string();
        assert!(error.contains("/results"), "{error}");
        assert_eq!(fs::read(&path).unwrap(), b"old");
        assert_eq!(names(host.path()), ["file"]);
    }
    receive(&path, &whole, 100).unwrap();
    assert_eq!(fs::read(&path).unwrap(), b"new");
}

/// Each name in `folder`, with its content.
fn contents(folder: &Path) -> String {
    let read = |name| format!("{name}={}", fs::read_to_string(folder.join(&name)).unwrap());
    names(folder).into_iter().map(|name: String| read(name)).collect::<Vec<_>>().join(" ")
}

#[test]
fn a_merge_keeps_a_file_that_the_guest_never_had() {
    let host = tempdir().unwrap();
    let merge = |text| receive(host.path(), &folder("", &[file("a", 0o644, text)]), 100).unwrap();
    fs::write(host.path().join("a"), "mine").unwrap();
    fs::set_permissions(host.path().join("a"), fs::Permissions::from_mode(0o600)).unwrap();
    merge("first");
    assert_eq!(contents(host.path()), "a=first a.~1~=mine");
    assert_eq!(host.path().join("a").metadata().unwrap().mode() & 0o777, 0o600);

    let flags = rustix::fs::XattrFlags::empty();
    let has_attributes = rustix::fs::setxattr(host.path(), "user.test", b"", flags).is_ok();
    merge("second");
    let rest = if has_attributes { "" } else { " a.~2~=first" };
    assert_eq!(contents(host.path()), format!("a=second a.~1~=mine{rest}"));

    fs::write(host.path().join("a"), "edited since").unwrap();
    merge("third");
    assert!(contents(host.path()).ends_with("~=edited since"));
}

#[test]
fn a_merge_spares_the_runs_own_files_and_those_changed_meanwhile() {
    let host = tempdir().unwrap();
    let at = |name| host.path().join(name);
    let began = SystemTime::now() - std::time::Duration::from_secs(60);
    for name in ["given", "kernel", "profile", "same"] {
        fs::write(at(name), "host").unwrap();
        let before = began - std::time::Duration::from_secs(60);
        fs::File::open(at(name)).unwrap().set_modified(before).unwrap();
    }
    fs::write(at("edited"), "host").unwrap();
    let inode = at("same").metadata().unwrap().ino();
    let mut files = FileSet::default();
    files.add(Usage::CopyIn, "", [host.path()]).add(Usage::Input, "", [at("kernel")]);
    files.add(Usage::Output, "", [at("profile")]);

    let changed = ["edited", "given", "kernel", "profile"].map(|name| file(name, 0o644, "guest"));
    let mut receiver = Receiver::new(&[to(host.path())], files, began).unwrap();
    receiver.feed(&folder("", &[changed.concat(), file("same", 0o644, "host")])).unwrap();
    assert_eq!(
        contents(host.path()),
        "edited=host edited.~1~=guest given=guest kernel=host kernel.~1~=guest profile=host \
         same=host"
    );
    assert_eq!(at("same").metadata().unwrap().ino(), inode);
    assert_eq!(receiver.notices().count(), 2);
}

#[test]
fn a_file_that_is_still_arriving_has_no_name_to_leave_behind() {
    let host = tempdir().unwrap();
    let copies = [to(&host.path().join("file"))];
    let mut receiver = Receiver::new(&copies, FileSet::default(), SystemTime::now()).unwrap();
    receiver.feed(&[record(2, 0o644, ""), record(3, 0, "part")].concat()).unwrap();
    assert!(names(host.path()).is_empty());
}

#[test]
fn a_bad_destination_is_refused_at_once() {
    let host = tempdir().unwrap();
    symlink("elsewhere", host.path().join("link")).unwrap();
    for name in ["absent/file", "link"] {
        let result = receive(&host.path().join(name), &[], 1);
        assert!(matches!(result, Err(CopyOutError::Write { .. })), "{name}");
    }
}

#[test]
fn links_that_point_out_of_the_copy_are_left_out_and_named() {
    for target in ["/etc", "..", "here/..", "./../x"] {
        let host = tempdir().unwrap();
        let stream = folder("", &[link("here", "."), link("out", target), file("rest", 0o644, "")]);
        let error = receive(host.path(), &stream, 100).unwrap_err();
        assert!(matches!(error, CopyOutError::EscapingLink(path) if path.ends_with("results/out")));
        assert_eq!(names(host.path()), ["here", "rest"]);
    }
}

#[test]
fn endless_nesting_and_huge_records_are_refused() {
    let host = tempdir().unwrap();
    let deep = record(1, 0o755, "d").repeat(129);
    assert!(matches!(receive(host.path(), &deep, 100), Err(CopyOutError::TooLarge)));
    let huge = [3, 0, u32::MAX].map(u32::to_le_bytes);
    assert!(matches!(receive(host.path(), huge.as_flattened(), 100), Err(CopyOutError::Malformed)));
}

#[test]
fn a_name_is_never_a_path() {
    let host = tempdir().unwrap();
    let (copy, absolute) = (host.path().join("copy"), host.path().join("absolute"));
    for name in ["..", ".", "", "../up", "a/b", absolute.to_str().unwrap()] {
        for entry in [file(name, 0o644, ""), folder(name, &[]), link(name, "x")] {
            let result = receive(&copy, &folder("", &[entry]), 100);
            assert!(matches!(result, Err(CopyOutError::Malformed)), "{name}");
        }
    }
    assert_eq!(names(host.path()), ["copy"]);
    assert!(names(&copy).is_empty());
}

#[test]
fn nothing_is_written_through_a_link_of_the_guests() {
    let host = tempdir().unwrap();
    let (real, through) = (folder("real", &[]), folder("door", &[file("x", 0o644, "")]));
    let window = [link("window", "real/x"), file("window", 0o644, "")].concat();
    let stream = folder("", &[real, window, link("door", "real"), through]);
    assert!(matches!(receive(host.path(), &stream, 100), Err(CopyOutError::Write { .. })));
    assert!(names(&host.path().join("real")).is_empty());
    assert!(host.path().join("window").symlink_metadata().unwrap().is_file());
}

#[test]
fn a_link_or_fifo_at_the_destination_is_replaced_and_never_opened() {
    let host = tempdir().unwrap();
    let (copy, secret) = (host.path().join("copy"), host.path().join("secret"));
    fs::create_dir(&copy).unwrap();
    fs::write(&secret, "safe").unwrap();
    fs::hard_link(&secret, copy.join("hard")).unwrap();
    symlink(&secret, copy.join("soft")).unwrap();
    symlink("../absent", copy.join("dangling")).unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, copy.join("fifo"), rustix::fs::Mode::RWXU).unwrap();

    let old = names(&copy);
    let files: Vec<_> = old.iter().map(|name| file(name, 0o644, "new")).collect();
    receive(&copy, &folder("", &files), 100).unwrap();
    for path in old.iter().map(|name| copy.join(name)) {
        assert!(path.symlink_metadata().unwrap().is_file());
        assert_eq!(fs::read(path).unwrap(), b"new");
    }
    assert_eq!(fs::read(&secret).unwrap(), b"safe");
    assert_eq!(names(host.path()), ["copy", "secret"]);
}

#[test]
fn a_mode_gives_no_file_type_and_no_special_bit() {
    let host = tempdir().unwrap();
    // S_IFBLK with set-uid, set-gid and sticky.
    let entries = [file("file", 0o067_777, ""), record(1, 0o067_777, "folder"), record(4, 0, "")];
    receive(host.path(), &folder("", &entries), 100).unwrap();
    let kind = |name| host.path().join(name).metadata().unwrap().mode() & !0o777;
    assert_eq!([kind("file"), kind("folder")], [0o100_000, 0o040_000]);
}

#[test]
fn nothing_is_taken_that_was_not_asked_for() {
    let host = tempdir().unwrap();
    let twice = [file("", 0o644, ""), file("extra", 0o644, "")].concat();
    let beyond_the_top = [folder("", &[]), record(4, 0, ""), file("extra", 0o644, "")].concat();
    for stream in [twice, beyond_the_top, link("results", "x")] {
        assert!(matches!(receive(host.path(), &stream, 100), Err(CopyOutError::Malformed)));
        assert_eq!(names(host.path()), ["results"]);
    }
}

#[test]
fn endless_entries_are_refused() {
    let host = tempdir().unwrap();
    let stream = folder("", &[record(6, 13, "unreadable").repeat(1_000_000)]);
    assert!(matches!(receive(host.path(), &stream, 65536), Err(CopyOutError::TooLarge)));
}

fn hostile_entry() -> impl Strategy<Value = Vec<u8>> {
    let name = || {
        let names =
            &["a", "b", "door", "window", "..", ".", "", "../outside", "door/secret", "a\0"];
        prop::sample::select(names)
    };
    prop_oneof![
        4 => name().prop_map(|name| record(1, 0o7777, name)),
        4 => name().prop_map(|name| file(name, 0o7777, "evil")),
        4 => (name(), name()).prop_map(|(name, target)| link(name, target)),
        1 => (0..8u32, any::<u32>(), name()).prop_map(|(kind, n, body)| record(kind, n, body)),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::with_cases(500)
    })]

    #[test]
    fn nothing_outside_the_destination_changes(entries in prop::collection::vec(hostile_entry(), 0..8)) {
        let host = tempdir().unwrap();
        let (copy, outside) = (host.path().join("copy"), host.path().join("outside"));
        fs::create_dir(&copy).unwrap();
        fs::create_dir(&outside).unwrap();
        fs::write(outside.join("secret"), "safe").unwrap();
        symlink("../outside", copy.join("door")).unwrap();
        symlink("../outside/secret", copy.join("window")).unwrap();

        let _ = receive(&copy, &folder("../outside", &entries), 7);

        prop_assert_eq!(names(host.path()), ["copy", "outside"]);
        prop_assert_eq!(names(&outside), ["secret"]);
        prop_assert_eq!(fs::read(outside.join("secret")).unwrap(), b"safe");
    }
}
