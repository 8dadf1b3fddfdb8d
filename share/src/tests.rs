//! A made-up guest kernel. Its numbers and layouts are those of Linux's `fuse.h`.

use std::ffi::{OsStr, OsString};
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use fastrand::Rng;
use rustix::io::Errno;
use tempfile::TempDir;
use zerocopy::{FromBytes, IntoBytes};

use super::*;

const LOOKUP: u32 = 1;
const FORGET: u32 = 2;
const SETATTR: u32 = 4;
const SYMLINK: u32 = 6;
const MKNOD: u32 = 8;
const MKDIR: u32 = 9;
const UNLINK: u32 = 10;
const RMDIR: u32 = 11;
const LINK: u32 = 13;
const READ: u32 = 15;
const WRITE: u32 = 16;
const READDIR: u32 = 28;
const CREATE: u32 = 35;
const READDIRPLUS: u32 = 44;
const RENAME2: u32 = 45;

type Answer<T> = Result<T, Errno>;

struct Greeter;

impl Host for Greeter {
    fn generate(&mut self, name: &OsStr) -> Option<Vec<u8>> {
        (name == "greeting").then(|| b"hello".to_vec())
    }
}

struct Guest(FileServer);

fn names(names: &[&str]) -> Vec<u8> {
    names.iter().flat_map(|it| it.bytes().chain([0])).collect()
}

impl Guest {
    fn new(exports: Vec<Export>, protected: &[PathBuf]) -> Self {
        let id = |path| fs::metadata(path).map(|it| FileId(it.dev(), it.ino())).unwrap();
        Self(
            FileServer::new(exports, protected.iter().map(id).collect(), Box::new(Greeter))
                .unwrap(),
        )
    }

    fn of(folder: &Path, access: Access) -> Self {
        Self::new(vec![Export::new(folder, "/x".into(), access).unwrap()], &[])
    }

    fn ask(&mut self, opcode: u32, node: u64, fixed: &[u8], rest: &[u8]) -> Answer<Vec<u8>> {
        let length = (40 + fixed.len() + rest.len()) as u64;
        let header = [length | u64::from(opcode) << 32, 7, node, 0, 0];
        let reply = self.0.serve(&mut [header.as_bytes(), fixed, rest].concat(), 8192);
        let Ok(([length, error], _)) = <[i32; 2]>::read_from_prefix(reply) else {
            return Ok(vec![]);
        };
        assert_eq!(usize::try_from(length), Ok(reply.len()));
        if error == 0 { Ok(reply[16..].to_vec()) } else { Err(Errno::from_raw_os_error(-error)) }
    }

    /// For the requests whose reply starts with a node.
    fn entry(&mut self, opcode: u32, parent: u64, fixed: &[u8], text: &[&str]) -> Answer<u64> {
        let reply = self.ask(opcode, parent, fixed, &names(text))?;
        u64::read_from_prefix(&reply).ok().map(|it| it.0).filter(|&it| it != 0).ok_or(Errno::NOENT)
    }

    fn find(&mut self, path: &str) -> Answer<u64> {
        path.split('/').try_fold(1, |parent, name| self.entry(LOOKUP, parent, &[], &[name]))
    }

    fn read_node(&mut self, node: u64) -> Answer<String> {
        Ok(String::from_utf8(self.ask(READ, node, [0_u64, 0, 4096, 0, 0].as_bytes(), &[])?)
            .unwrap())
    }

    fn read(&mut self, path: &str) -> Answer<String> {
        self.find(path).and_then(|node| self.read_node(node))
    }

    fn write(&mut self, node: u64, text: &str) -> Answer<()> {
        self.ask(WRITE, node, [0, 0, text.len() as u64, 0, 0].as_bytes(), text.as_bytes()).map(drop)
    }

    fn create(&mut self, parent: u64, name: &str, mode: u32) -> Answer<u64> {
        self.entry(CREATE, parent, [1, 0o100_000 | mode, 0, 0].as_bytes(), &[name])
    }

    fn chmod(&mut self, node: u64, mode: u32) -> Answer<()> {
        let mut fields = [0; 22];
        (fields[0], fields[17]) = (1, mode);
        self.ask(SETATTR, node, fields.as_bytes(), &[]).map(drop)
    }

    fn rename(&mut self, old: (u64, &str), new: (u64, &str), flags: u64) -> Answer<()> {
        self.ask(RENAME2, old.0, [new.0, flags].as_bytes(), &names(&[old.1, new.1])).map(drop)
    }

    fn list(&mut self, path: &str) -> Answer<Vec<String>> {
        let (node, mut offset, mut found) = (self.find(path)?, 0, Vec::new());
        // There is room for one entry in each reply.
        while let Ok(([_, next, length], name)) = <[u64; 3]>::read_from_prefix(&self.ask(
            READDIR,
            node,
            [0, offset, 48, 0, 0].as_bytes(),
            &[],
        )?) {
            found.push(
                String::from_utf8(name[..usize::from(length.to_le_bytes()[0])].into()).unwrap(),
            );
            offset = next;
        }
        found.retain(|it| it != "." && it != "..");
        found.sort();
        Ok(found)
    }
}

/// A folder with these files, each holding its own path.
fn folder_with(files: &[(&str, u32)]) -> TempDir {
    let top = tempfile::tempdir().unwrap();
    for (name, mode) in files {
        let path = top.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, name).unwrap();
        fs::set_permissions(&path, Permissions::from_mode(*mode)).unwrap();
        for folder in path.ancestors().skip(1).take_while(|it| it.starts_with(&top)) {
            fs::set_permissions(folder, Permissions::from_mode(0o755)).unwrap();
        }
    }
    top
}

fn mode_of(path: PathBuf) -> u32 {
    path.symlink_metadata().unwrap().mode() & 0o7777
}

#[test]
fn files_are_read_and_listed() {
    let top = folder_with(&[("a/b/c", 0o644), ("a/d", 0o600)]);
    let mut guest = Guest::of(top.path(), Access::Read);
    assert_eq!(
        [guest.read("0/a/b/c"), guest.read("0/a/d")],
        ["a/b/c", "a/d"].map(|it| Ok(it.into()))
    );
    assert_eq!(guest.list("0/a").unwrap(), ["b", "d"]);
    assert_eq!(guest.read("generated/greeting").unwrap(), "hello");
    for absent in ["0/a/e", "1", "generated/other"] {
        assert_eq!(guest.find(absent), Err(Errno::NOENT));
    }
}

#[test]
fn no_name_or_link_leads_out() {
    let top = folder_with(&[("secret", 0o644), ("in/folder/secret", 0o644)]);
    let inside = top.path().join("in");
    symlink(top.path(), inside.join("up")).unwrap();
    symlink("../secret", inside.join("link")).unwrap();
    let mut guest = Guest::of(&inside, Access::ReadWrite);
    let root = guest.find("0").unwrap();
    for name in ["..", ".", "", "../secret", "up/secret", "/etc"] {
        assert_eq!(guest.entry(LOOKUP, root, &[], &[name]), Err(Errno::INVAL), "{name}");
        assert_eq!(guest.create(root, name, 0o644), Err(Errno::INVAL), "{name}");
    }
    assert_eq!(guest.find("0/up/secret"), Err(Errno::NOTDIR));
    assert_eq!(guest.read("0/link"), Err(Errno::INVAL));
    assert_eq!(guest.create(root, "link", 0o644), Err(Errno::EXIST));
    let link = guest.find("0/link").unwrap();
    assert_eq!(guest.write(link, "x"), Err(Errno::INVAL));
    let _ = guest.chmod(link, 0o777);
    assert_eq!(mode_of(top.path().join("secret")), 0o644);

    // A folder becomes a link between its lookup and its use.
    let folder = guest.find("0/folder").unwrap();
    fs::remove_dir_all(inside.join("folder")).unwrap();
    symlink("..", inside.join("folder")).unwrap();
    assert_eq!(guest.entry(LOOKUP, folder, &[], &["secret"]), Err(Errno::STALE));
}

#[test]
fn the_hosts_proc_is_never_shared() {
    assert!(Export::new("/proc/self".as_ref(), "/x".into(), Access::Read).is_err());
    assert_eq!(Guest::of("/".as_ref(), Access::Read).find("0/proc/version"), Err(Errno::ACCESS));
}

#[test]
fn software_is_limited_to_what_everyone_may_read() {
    let files = [("usr/open", 0o644), ("usr/own", 0o640), ("usr/closed/file", 0o644)];
    let settings = [("etc/python3.11/site.py", 0o644), ("etc/hostname", 0o644)];
    let top = folder_with(&[&files[..], &settings].concat());
    fs::set_permissions(top.path().join("usr/closed"), Permissions::from_mode(0o750)).unwrap();
    symlink("usr/bin", top.path().join("bin")).unwrap();
    let software = software(top.path());
    assert_eq!(software.links, [("/bin".into(), "usr/bin".into())]);
    let mut guest = Guest::new(software.exports, &[]);
    assert!(guest.read("0/open").is_ok() && guest.read("1/python3.11/site.py").is_ok());
    assert_eq!(guest.read("0/own"), Err(Errno::ACCESS));
    assert_eq!(guest.find("0/closed/file"), Err(Errno::ACCESS));
    assert_eq!(guest.list("0/closed"), Err(Errno::ACCESS));
    assert_eq!(guest.find("1/hostname"), Err(Errno::NOENT));
    assert_eq!(guest.list("1").unwrap(), ["python3.11"]);
}

#[test]
fn arguments_share_only_what_they_name_in_the_working_directory() {
    let files = ["outside", "w/s.py", "w/proj/x", "w/d/in", "w/d/other", "w/real", "w/secret"];
    let top = folder_with(&files.map(|it| (it, 0o600)));
    let here = top.path().canonicalize().unwrap().join("w");
    symlink("real", here.join("link")).unwrap();
    symlink("../outside", here.join("out")).unwrap();
    let words = ["./s.py", "proj/", "if=d/in", "link", "out", ".", "", "../outside", "cat secret"];
    let mut arguments = Vec::from(words.map(OsString::from));
    arguments.push(here.join("secret").into());
    let mut guest = Guest::new(named_by(&arguments, (&here, &here), &[], &[]), &[]);
    assert_eq!(guest.list("0").unwrap(), ["d", "link", "proj", "real", "s.py"]);
    assert_eq!([guest.list("0/d").unwrap(), guest.list("0/proj").unwrap()], [["in"], ["x"]]);
    assert_eq!(guest.find("0/d/other"), Err(Errno::NOENT));

    let apart = named_by(&arguments[..2], (&here, "/".as_ref()), &[], &[]);
    assert_eq!(Vec::from_iter(apart.iter().map(|it| &it.guest)), ["/proj", "/s.py"].map(Path::new));
    assert!(named_by(&arguments[1..2], (&here, &here), &[], &[here.join("proj")]).is_empty());
    let root = Path::new("/");
    assert!(named_by(&["dev", "etc"].map(OsString::from), (root, root), &[], &[]).is_empty());
}

#[test]
fn nothing_changes_without_rw_or_where_it_is_protected() {
    let top = folder_with(&[("kept/file", 0o644), ("profile", 0o644), ("free", 0o644)]);
    let export = |name, access| Export::new(&top.path().join(name), "/x".into(), access).unwrap();
    let exports = vec![export("", Access::ReadWrite), export("kept", Access::Read)];
    let mut guest = Guest::new(exports, &[top.path().join("profile")]);
    let root = guest.find("0").unwrap();
    for (folder, name) in [("1", "file"), ("0/kept", "file"), ("0", "profile")] {
        let parent = guest.find(folder).unwrap();
        let file = guest.find(&format!("{folder}/{name}")).unwrap();
        let answers = [
            guest.write(file, "x"),
            guest.chmod(file, 0o777),
            guest.ask(UNLINK, parent, &[], &names(&[name])).map(drop),
            guest.rename((parent, name), (root, "moved"), 0),
            guest.rename((root, "free"), (parent, name), 0),
            guest.entry(LINK, root, file.as_bytes(), &["alias"]).map(drop),
        ];
        assert_eq!(answers, [Err(Errno::ROFS); 6], "{folder}/{name}");
    }
    let kept = guest.find("1").unwrap();
    assert_eq!(guest.create(kept, "new", 0o644), Err(Errno::ROFS));
    assert_eq!(guest.chmod(kept, 0o777), Err(Errno::ROFS));
    assert!(guest.create(root, "new", 0o644).is_ok());
}

#[test]
fn no_device_or_set_id_file_is_made() {
    let top = folder_with(&[("program", 0o4755)]);
    let mut guest = Guest::of(top.path(), Access::ReadWrite);
    let (root, program) = (guest.find("0").unwrap(), guest.find("0/program").unwrap());
    for kind in [0o020_000_u32, 0o060_000, 0o010_000] {
        let device = [kind | 0o666, 0x101, 0, 0];
        assert_eq!(guest.entry(MKNOD, root, device.as_bytes(), &["device"]), Err(Errno::PERM));
    }
    let new = guest.create(root, "new", 0o6700).unwrap();
    assert_eq!(mode_of(top.path().join("new")), 0o700);
    guest.chmod(new, 0o6755).unwrap();
    assert_eq!(mode_of(top.path().join("new")), 0o755);
    assert_eq!(guest.rename((root, "new"), (root, "other"), 4), Err(Errno::INVAL));
    assert_eq!(guest.entry(LINK, root, program.as_bytes(), &["alias"]), Err(Errno::PERM));
    guest.write(program, "x").unwrap();
    assert_eq!(mode_of(top.path().join("program")), 0o755);
}

#[test]
fn a_node_follows_its_file_through_rename_and_unlink() {
    let top = folder_with(&[("a/file", 0o644), ("old", 0o644), ("new", 0o644)]);
    let mut guest = Guest::of(top.path(), Access::ReadWrite);
    let [root, file, old, new] =
        ["0", "0/a/file", "0/old", "0/new"].map(|it| guest.find(it).unwrap());
    guest.rename((root, "a"), (root, "b"), 0).unwrap();
    guest.rename((root, "new"), (root, "old"), 0).unwrap();
    assert_eq!([file, old, new].map(|it| guest.read_node(it).unwrap()), ["a/file", "old", "new"]);
    assert_eq!(guest.find("0/old"), Ok(new));
    guest.write(old, "OLD").unwrap();
    assert_eq!(guest.read_node(old).unwrap(), "OLD");
    guest.ask(FORGET, old, 1_u64.as_bytes(), &[]).unwrap();
    assert_eq!(guest.read_node(old), Err(Errno::STALE));
}

#[test]
fn descriptors_are_bounded() {
    let top = tempfile::tempdir().unwrap();
    let mut guest = Guest::of(top.path(), Access::ReadWrite);
    let root = guest.find("0").unwrap();
    let mut files = Vec::new();
    for index in 0..1000 {
        let folder =
            guest.entry(MKDIR, root, [0o755, 0].as_bytes(), &[&index.to_string()]).unwrap();
        files.push(guest.create(folder, "kept", 0o444).unwrap());
        guest.create(folder, "removed", 0o644).unwrap();
        guest.ask(UNLINK, folder, &[], &names(&["removed"])).unwrap();
    }
    let real = top.path().canonicalize().unwrap();
    let open = fs::read_dir("/proc/self/fd").unwrap().flatten();
    let ours = open.filter(|it| it.path().read_link().is_ok_and(|it| it.starts_with(&real)));
    assert!((256..=449).contains(&ours.count()));
    guest.write(files[0], "still there").unwrap();
    assert_eq!(fs::read(top.path().join("0/kept")).unwrap(), b"still there");
}

#[test]
fn random_requests_reach_nothing_outside() {
    let top = folder_with(&[("outside/a", 0o644), ("in/a/b", 0o644)]);
    let mut guest = Guest::of(&top.path().join("in"), Access::ReadWrite);
    let (mut rng, mut nodes) = (Rng::with_seed(1), vec![guest.find("0").unwrap()]);
    let mut changes = 0;
    for _ in 0..20_000 {
        let mut name = || rng.choice(["a", "b", "c", "..", "../outside", "outside"]).unwrap();
        let (one, two) = (name(), name());
        let mut pick = || if rng.bool() { nodes[0] } else { nodes[rng.usize(..nodes.len())] };
        let (node, other) = (pick(), pick());
        let made = match rng.u8(..10) {
            0 => guest.entry(LOOKUP, node, &[], &[one]),
            1 => guest.entry(MKDIR, node, [0o755, 0].as_bytes(), &[one]),
            2 => guest.entry(SYMLINK, node, &[], &[one, two]),
            3 => guest.entry(LINK, node, other.as_bytes(), &[one]),
            4 => guest.create(node, one, 0o644),
            5 => guest.entry([UNLINK, RMDIR][rng.usize(..2)], node, &[], &[one]),
            6 => guest.rename((node, one), (other, two), rng.u64(..3)).map(|()| node),
            7 => guest.write(node, "x").map(|()| node),
            8 => guest.chmod(node, 0o777).map(|()| node),
            _ => guest.read_node(node).inspect(|it| assert!(!it.contains("outside"))).map(|_| node),
        };
        if let Ok(node) = made {
            changes += 1;
            nodes.push(node);
        }
    }
    assert!(changes > 1000, "{changes}");
    assert_eq!(fs::read_dir(top.path()).unwrap().count(), 2);
    assert_eq!(fs::read_dir(top.path().join("outside")).unwrap().count(), 1);
    assert_eq!(fs::read(top.path().join("outside/a")).unwrap(), b"outside/a");
    assert_eq!(["outside", "outside/a"].map(|it| mode_of(top.path().join(it))), [0o755, 0o644]);
}

#[test]
fn programs_are_the_files_whose_start_the_guest_has_seen_and_follow_their_nodes() {
    let elf = |kind| format!("\x7fELF{}{kind}\0", "\0".repeat(12));
    let top = folder_with(&[("text", 0o644)]);
    for (name, kind) in [("read", '\x03'), ("unread", '\x03'), ("object", '\x01')] {
        fs::write(top.path().join(name), elf(kind)).unwrap();
    }
    let mut guest = Guest::of(top.path(), Access::ReadWrite);
    for path in ["0/text", "0/object", "0/read"] {
        guest.read(path).unwrap();
    }
    let root = guest.find("0").unwrap();
    let made = guest.create(root, "made", 0o755).unwrap();
    guest.write(made, &elf('\x02')).unwrap();
    let inodes = ["made", "read"].map(|it| top.path().join(it).metadata().unwrap().ino());
    guest.rename((root, "made"), (root, "moved"), 0).unwrap();
    guest.rename((root, "unread"), (root, "read"), 0).unwrap();

    let describe = |it: &SharedProgram| {
        (it.guest.clone(), guest.0.open(it).unwrap().metadata().unwrap().ino())
    };
    let found: Vec<_> = guest.0.programs().iter().map(describe).collect();
    assert_eq!(found, [("/x/moved".into(), inodes[0]), ("/x/read".into(), inodes[1])]);
    guest.ask(FORGET, made, 1_u64.as_bytes(), &[]).unwrap();
    assert_eq!(guest.0.programs().len(), 1);
}

#[test]
fn a_listing_looks_up_only_the_entries_that_it_gives() {
    let top = folder_with(&[("a", 0o644), ("b", 0o644), ("c", 0o644)]);
    let mut guest = Guest::of(top.path(), Access::Read);
    let (folder, mut offset, mut found) = (guest.find("0").unwrap(), 0, Vec::new());
    // Each reply has room for one entry: a `fuse_entry_out` of 16 words, and then a `fuse_dirent`.
    while let Ok((words, name)) = <[u64; 19]>::read_from_prefix(
        &guest.ask(READDIRPLUS, folder, [0, offset, 200, 0, 0].as_bytes(), &[]).unwrap(),
    ) {
        found.push((char::from(name[0]), words[0]));
        offset = words[17];
    }
    found.sort_unstable();
    assert!(found.len() == 5 && found[..2] == [('.', 0); 2], "{found:?}");
    for (name, node) in &found[2..] {
        assert_eq!(guest.read_node(*node), Ok(name.to_string()));
        guest.ask(FORGET, *node, 1_u64.as_bytes(), &[]).unwrap();
        assert_eq!(guest.read_node(*node), Err(Errno::STALE));
    }
}
