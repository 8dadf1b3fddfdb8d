//! What is known of the guest's code before it runs.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};
use tprof_introspect::memory::{VirtAddr, VirtualMemory};
use tprof_introspect::os::GuestOs;
use tprof_introspect::os::linux::ThreadReader;
use tprof_introspect::user::{PerfMap, Program, Programs, Supplier, UnwindInfo};
use tprof_profile::{Object, ObjectKind};

use super::code::{Code, guest_string};

/// The guest, as its files describe it. It holds no names: those are looked up afterwards.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Description {
    text: Range<u64>,
    os: GuestOs,
    programs: Vec<UnwindInfo>,
    load_bias: u64,
}

/// What tells an object from all others: the part of its record that is known without symbols.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct ObjectId {
    kind: i32,
    name: String,
    build_id: Vec<u8>,
    code_digest: Vec<u8>,
}

impl ObjectId {
    fn new(name: impl Into<String>, kind: ObjectKind) -> Self {
        Self { kind: kind.into(), name: name.into(), build_id: Vec::new(), code_digest: Vec::new() }
    }

    pub(crate) fn into_record(self) -> Object {
        let mut it = Object::new(self.name, ObjectKind::Label);
        (it.kind, it.build_id, it.code_digest) = (self.kind, self.build_id, self.code_digest);
        it
    }
}

impl Description {
    /// A kernel that is linked at `text`, and the `programs` that may run on it. If `os` is bare,
    /// the first of them is the kernel itself.
    pub fn new(text: Range<u64>, os: GuestOs, programs: &[Program]) -> Self {
        let programs = programs.iter().map(Program::unwind_info).collect();
        Self { text, os, programs, load_bias: 0 }
    }

    /// Its operating system.
    pub fn os(&self) -> &GuestOs {
        &self.os
    }

    /// The same kernel, loaded this far from where it was linked.
    pub fn loaded_at(self, load_bias: u64) -> Self {
        Self { load_bias, ..self }
    }
}

/// A [`Description`] that is ready for use by all vCPUs.
pub struct Guest {
    pub(crate) text: Range<u64>,
    pub(crate) os: GuestOs,
    pub(crate) programs: Programs,
    bias: OnceLock<u64>,
}

impl Guest {
    /// Indexes the programs' unwind tables.
    pub fn new(description: Description) -> Self {
        let Description { text, os, programs, load_bias } = description;
        let bias = if os.is_relocatable() { OnceLock::new() } else { OnceLock::from(load_bias) };
        Self { text, os, programs: Programs::new(programs), bias }
    }

    /// Has stack walks ask `supplier` for the programs that they do not know.
    pub fn set_supplier(&mut self, supplier: Arc<dyn Supplier>) {
        self.programs.set_supplier(supplier);
    }

    /// Adds a program of the supplier's.
    pub fn add_program(&self, program: UnwindInfo) {
        self.programs.add(program);
    }

    /// Its operating system.
    pub fn os(&self) -> &GuestOs {
        &self.os
    }

    /// How far the kernel's image is from where it was linked. It is searched for in `memory`
    /// until it has been found.
    pub fn bias(&self, memory: &impl VirtualMemory) -> Option<u64> {
        self.known_bias().or_else(|| {
            let bias = self.os.find_bias(memory)?;
            Some(*self.bias.get_or_init(|| bias))
        })
    }

    /// The same, given the address of some of its `code`. An arm64 kernel may be anywhere, and is
    /// found only in this way.
    pub fn bias_around(&self, memory: &impl VirtualMemory, code: VirtAddr) -> Option<u64> {
        self.known_bias().or_else(|| {
            // In the lower half it is still starting.
            if code.0 >> 63 == 0 {
                return None;
            }
            let bias = self.os.find_bias_around(memory, code)?;
            Some(*self.bias.get_or_init(|| bias))
        })
    }

    /// The image, if Linux runs it at the low address `ip`.
    pub(crate) fn early_image(&self, memory: &impl VirtualMemory, ip: VirtAddr) -> Option<Code> {
        self.os.find_bias_around(memory, ip).map(Code::Image)
    }

    /// Whether there is a Linux that we would recognise, and it has yet to reach its own addresses.
    pub(crate) fn is_unpacking(&self, memory: &impl VirtualMemory) -> bool {
        self.bias(memory).is_none()
    }

    /// Whether its kernel keeps to the upper half of the addresses once it has started, and user
    /// code to the lower, as in a 64-bit Linux.
    pub(crate) fn splits_modes_by_address(&self) -> bool {
        !self.os.is_bare() && self.text.start.cast_signed() < 0
    }

    /// `None` unless it is a Linux whose threads can be listed, and which has been found.
    pub(crate) fn threads(&self) -> Option<ThreadReader<'_>> {
        self.os.layout()?.threads(self.known_bias()?)
    }

    pub(crate) fn known_bias(&self) -> Option<u64> {
        self.bias.get().copied()
    }

    /// The object that `code` belongs to, and its bias.
    pub(crate) fn object_of(&self, code: &Code) -> (ObjectId, u64) {
        let label = |name: &str| (ObjectId::new(name, ObjectKind::Label), 0);
        match code {
            Code::Image(bias) => (ObjectId::new("vmlinux", ObjectKind::Kernel), *bias),
            Code::Decompressor => label("[decompressor]"),
            Code::Trampoline => label("[trampoline]"),
            Code::FtraceTrampoline => label("[ftrace]"),
            Code::KprobeSlot => label("[kprobe]"),
            Code::NestedGuest => label("[nested guest]"),
            Code::Gap => label(tprof_profile::GAP),
            Code::Wait(state) => label(tprof_profile::WAIT_STATES[*state as usize]),
            Code::Host(it) => (ObjectId::new(&*it.object, ObjectKind::Host), 0),
            Code::Exit { action, target: None } => label(&format!("[exit: {action}]")),
            Code::Exit { action, target: Some(it) } => label(&format!("[exit: {action} {it:#x}]")),
            Code::Module(it) => {
                let object = ObjectId::new(guest_string(&it.name), ObjectKind::Module);
                let build_id = it.build_id.map(Vec::from).unwrap_or_default();
                (ObjectId { build_id, ..object }, it.range.start)
            }
            Code::Bpf(it) => (ObjectId::new("[bpf]", ObjectKind::Bpf), it.range.start),
            Code::Anonymous { .. } => (ObjectId::new(PerfMap::OTHER_CODE, ObjectKind::User), 0),
            Code::Jit(bias) => (ObjectId::new(PerfMap::NAMED_CODE, ObjectKind::User), *bias),
            Code::User(it) => {
                let (name, build_id, code_digest) =
                    match it.program.and_then(|index| self.programs.identity(index)) {
                        Some((path, id, digest)) => (path.into(), id.into(), digest.into()),
                        None => (guest_string(&it.path), it.build_id.to_vec(), Vec::new()),
                    };
                (ObjectId { kind: ObjectKind::User.into(), name, build_id, code_digest }, it.bias)
            }
        }
    }
}
