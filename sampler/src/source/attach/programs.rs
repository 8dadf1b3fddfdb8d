//! Takes the programs that stacks pass through from the guest's page cache.

use std::hash::BuildHasher;

use parking_lot::Mutex;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use tprof_introspect::memory::{VirtAddr, VirtualMemory};
use tprof_introspect::paging::AddressSpace;
use tprof_introspect::unwind::Frame;
use tprof_introspect::user::mapping::{GuestPath, Mappings};
use tprof_introspect::user::{MAX_ADDED_PROGRAMS, Program};

use super::ram::Ram;
use super::{AttachedOutput, Shared};
use crate::capture::{Code, FrameSink, RawTask, guest_string};
use crate::ring::{MapFile, Writer};

const MAX_FILE_BYTES: u64 = 256 << 20;
/// Of all files together.
const MAX_BYTES: u64 = 1 << 30;

/// Where a process has a file that no known program is.
pub(super) struct MissingProgram {
    pub(super) mm: VirtAddr,
    pub(super) file: UnknownFile,
}

/// A file as a frame shows it.
pub(super) struct UnknownFile {
    address: VirtAddr,
    path: GuestPath,
    key: u64,
}

/// The unknown files that one vCPU has had frames in.
#[derive(Default)]
pub(super) struct Unknown(FxHashSet<u64>);

impl Unknown {
    /// Says whether the file is known now. If the process no longer has it, the next frame in it is
    /// noted again.
    pub(super) fn load(
        &mut self,
        missing: MissingProgram,
        shared: &Shared,
        ram: &Ram<'_>,
        emit: &dyn Fn(AttachedOutput),
    ) -> bool {
        // The programs of our own guest come from the host's files.
        if shared.own_ram.is_some() {
            return false;
        }
        let is_known = shared.programs.load(shared, &missing, ram, emit);
        if is_known.is_none() {
            self.0.remove(&missing.file.key);
        }
        is_known == Some(true)
    }

    pub(super) fn watch<'a>(&'a mut self, ring: &'a mut Writer) -> Watch<'a> {
        Watch { ring, seen: &mut self.0, found: None }
    }
}

/// Passes a sample on, and notes its first frame in an unknown file that is new.
pub(super) struct Watch<'a> {
    ring: &'a mut Writer,
    seen: &'a mut FxHashSet<u64>,
    pub(super) found: Option<UnknownFile>,
}

impl FrameSink for Watch<'_> {
    fn push(
        &mut self,
        frame: Frame,
        is_user: bool,
        code: Option<Code>,
        memory: &impl VirtualMemory,
    ) {
        if let (None, Some(Code::User(file))) = (&self.found, &code)
            && file.program.is_none()
            && self.seen.len() < MAX_ADDED_PROGRAMS
            && let key = FxBuildHasher.hash_one((&file.path, &file.build_id))
            && self.seen.insert(key)
        {
            self.found =
                Some(UnknownFile { address: frame.instruction(), path: file.path.clone(), key });
        }
        self.ring.push(frame, is_user, code, memory);
    }

    fn push_in_same_code(&mut self, address: VirtAddr) -> bool {
        self.ring.push_in_same_code(address)
    }

    fn keep_perf_map(&mut self, file: &MapFile<'_>) -> bool {
        self.ring.keep_perf_map(file)
    }

    fn set_task(&mut self, task: Option<RawTask>) {
        self.ring.set_task(task);
    }

    fn set_cut(&mut self, is_cut: bool) {
        self.ring.set_cut(is_cut);
    }

    fn set_narrow_bits(&mut self, bits: u32) {
        self.ring.set_narrow_bits(bits);
    }
}

/// Reads each file once, for all vCPUs.
#[derive(Default)]
pub(super) struct ProgramLoader(Mutex<Tried>);

#[derive(Default)]
struct Tried {
    /// Whether the file with this inode and path was a program.
    files: FxHashMap<(VirtAddr, String), bool>,
    bytes: u64,
}

impl ProgramLoader {
    /// Says whether the file is known from now on. `None` if the process no longer has it.
    fn load(
        &self,
        shared: &Shared,
        MissingProgram { mm, file: seen }: &MissingProgram,
        ram: &Ram<'_>,
        emit: &dyn Fn(AttachedOutput),
    ) -> Option<bool> {
        let (guest, memory) =
            (&shared.collector.guest, AddressSpace::new(ram, shared.found.paging));
        let reader = guest.os.reader()?;
        let mappings = reader.mappings(&memory, *mm)?;
        (mappings.path(&mappings.find(seen.address)?.file?) == seen.path).then_some(())?;
        let (file, path) = (
            reader.mapped_file(&memory, shared.bias, *mm, seen.address)?,
            guest_string(&seen.path),
        );
        let Tried { files, bytes } = &mut *self.0.lock();
        let mut read = || {
            (file.size <= MAX_FILE_BYTES && *bytes + file.size <= MAX_BYTES).then_some(())?;
            *bytes += file.size;
            let page = |offset, into: &mut [u8]| file.read(&memory, offset, into);
            let program = Program::from_pages(path.clone(), file.size, page)?;
            let tables = program.unwind_info();
            // Its names must be there before any vCPU has a frame in it.
            emit(AttachedOutput::Program(program.into()));
            guest.add_program(tables);
            Some(())
        };
        Some(*files.entry((file.inode, path.clone())).or_insert_with(|| read().is_some()))
    }
}
