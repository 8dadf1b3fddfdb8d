//! A running `stepped.c`, standing in for a process in a guest.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

use crate::bytes::u64_at;
use crate::memory::{VirtAddr, VirtualMemory};
use crate::unwind::MAX_FRAMES;
use crate::unwind::x86_64::Registers;
use crate::user::mapping::{FileId, GuestPath, Mapped, Mappings};
use crate::user::{PAGE, Program, Programs, UserWalker};

pub struct Process {
    child: Child,
    memory: File,
    pub maps: Vec<(Mapped, String)>,
    /// Addresses that are not in the page tables.
    pub absent: Vec<Range<u64>>,
    pub interrupted: Registers,
    pub handler: Registers,
    _folder: TempDir,
}

impl Process {
    /// Stops in `main`.
    pub fn start(flags: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        super::compile(folder.path(), "stepped", flags);
        let mut command = Command::new(folder.path().join("stepped"));
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let [interrupted, handler] = wait(&mut child);
        let memory = File::open(format!("/proc/{}/mem", child.id())).unwrap();
        let maps = fs::read_to_string(format!("/proc/{}/maps", child.id())).unwrap();
        let maps = maps.lines().map(mapping).collect();
        Self { child, memory, maps, absent: Vec::new(), interrupted, handler, _folder: folder }
    }

    pub fn step(&mut self) {
        self.child.stdin.as_ref().unwrap().write_all(b".").unwrap();
        [self.interrupted, self.handler] = wait(&mut self.child);
    }

    /// Changes its memory, whatever the protection.
    pub fn write(&self, address: u64, bytes: &[u8]) {
        let memory = File::options().write(true).open(format!("/proc/{}/mem", self.child.id()));
        memory.unwrap().write_all_at(bytes, address).unwrap();
    }

    /// Takes the first page of every file away, as a forked child lacks it.
    pub fn hide_headers(&mut self) {
        let first = self.maps.iter().filter(|(it, _)| it.file.is_some() && it.offset == 0);
        self.absent = first.map(|(it, _)| it.range.start..it.range.start + PAGE).collect();
    }

    /// The executable, then its libraries.
    pub fn files(&self) -> Known {
        let first = self.maps.iter().filter(|(it, _)| it.file.is_some() && it.offset == 0);
        let mut files: Vec<_> =
            first.filter_map(|(_, path)| Program::parse(path, fs::read(path).ok()?)).collect();
        files.sort_by_key(|file| !file.path().ends_with("/stepped"));
        Known::new(files)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // This closes its input, at which it exits.
        self.child.wait().unwrap();
    }
}

fn wait(child: &mut Child) -> [Registers; 2] {
    [(); 2].map(|()| {
        let mut bytes = [0; 17 * 8];
        child.stdout.as_mut().unwrap().read_exact(&mut bytes).unwrap();
        let word = |index: usize| u64_at(&bytes, 8 * index).unwrap();
        let general = std::array::from_fn(|index| word(index + 1));
        Registers { ip: word(0), general, is_32_bit: false }
    })
}

fn mapping(line: &str) -> (Mapped, String) {
    let fields: Vec<_> = line.split_whitespace().collect();
    let hex = |text| u64::from_str_radix(text, 16).unwrap();
    let (start, end) = fields[0].split_once('-').unwrap();
    let path = fields.get(5).copied().unwrap_or_default();
    let file = fs::metadata(path).ok().map(|about| {
        let inode = fields[4].parse().unwrap();
        FileId { dentry: VirtAddr(inode), mount: VirtAddr(0), inode, size: about.len() }
    });
    (Mapped { range: hex(start)..hex(end), offset: hex(fields[2]), file }, path.to_owned())
}

impl VirtualMemory for Process {
    fn read(&self, at: VirtAddr, into: &mut [u8]) -> Option<()> {
        let present = !self.absent.iter().any(|range| range.contains(&at.0));
        self.memory.read_exact_at(into, at.0).ok().filter(|()| present)
    }
}

impl Mappings for Process {
    fn find(&self, address: VirtAddr) -> Option<Mapped> {
        self.maps.iter().map(|it| &it.0).find(|it| it.range.contains(&address.0)).cloned()
    }

    fn path(&self, file: &FileId) -> GuestPath {
        let (_, path) = self.maps.iter().find(|it| it.0.file == Some(*file)).unwrap();
        path.as_bytes().try_into().unwrap()
    }
}

/// Some files, and a walker that knows them.
pub struct Known {
    pub files: Vec<Program>,
    pub programs: Programs,
    pub walker: UserWalker,
}

impl Known {
    pub fn new(files: Vec<Program>) -> Self {
        let programs = Programs::new(files.iter().map(Program::unwind_info).collect());
        Self { files, programs, walker: UserWalker::new::<Registers>() }
    }

    /// The names of a stack's frames in the first file, with `?` for a frame in no known file, and
    /// `cut` at the end of an incomplete one. The C library's own functions are left out.
    pub fn stack(&mut self, process: &Process, use_maps: bool, registers: &Registers) -> String {
        let mut names = Vec::new();
        let maps = use_maps.then_some(process);
        let complete = self.walker.walk(
            &self.programs,
            process,
            maps,
            registers,
            MAX_FRAMES,
            |frame, placed| match placed.and_then(|it| Some((it.program?, it.bias))) {
                Some((0, bias)) => {
                    let symbol = self.files[0].symbols().lookup(frame.instruction().0 - bias);
                    names.extend(symbol.map(|it| it.name).filter(|it| !it.starts_with("__")));
                }
                Some(_) => {}
                None => names.push("?"),
            },
        );
        names.extend((!complete).then_some("cut"));
        names.retain(|name| !name.starts_with("getppid"));
        names.join(" ")
    }
}
