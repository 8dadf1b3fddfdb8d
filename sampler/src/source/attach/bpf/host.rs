//! Reads KVM's own records of a VM, through a program that copies one word of the host's kernel.
//!
//! That program can read anything, so it is dropped before the first sample.

use std::os::fd::{AsRawFd, OwnedFd};
use std::{fs, io};

use tprof_introspect::os::linux::Types;
use tprof_sys::bpf::{Map, Program, ProgramKind};
use zerocopy::FromBytes;

use super::arch;
use super::assembler::Register::{R0, R1, R2, R3, R6, R7};
use super::assembler::{Assembler, Helper};
use crate::source::attach::AttachError;
use crate::source::attach::ram::Slot;

/// Smaller slots hold firmware and devices.
const LEAST_SLOT: u64 = 1 << 20;
/// The program compares an address with each. The largest are kept.
const MAX_SLOTS: usize = 32;
/// `KVM_USER_MEM_SLOTS`.
const MAX_NODES: usize = 1 << 15;
/// `KVM_MEM_READONLY`.
const READ_ONLY: u64 = 1 << 1;

/// A member of a struct, by the struct's tag and its own name.
pub(super) type Member = (&'static str, &'static str);

pub(in crate::source::attach) struct HostKernel {
    pub(super) types: Types,
    program: Program,
    /// The word that was read, and the address of the task that has read it.
    results: Map,
}

/// For `map_err`, on what BPF or perf refuses.
pub(super) fn refusal(cause: io::Error) -> AttachError {
    AttachError::NoBpf(match cause.kind() {
        io::ErrorKind::PermissionDenied => "it is not permitted (run this with sudo)".to_owned(),
        _ => cause.to_string(),
    })
}

impl HostKernel {
    pub(super) fn open() -> Result<Self, AttachError> {
        let results = Map::array(1, 2 * size_of::<u64>()).map_err(refusal)?;
        let mut code = Assembler::default();
        code.load(R6, R1, 0).set_to_value(R7, &results);
        code.call_helper(Helper::CurrentTask).store(R7, 8, R0);
        code.set(R1, R7).set(R2, 8).set(R3, R6).call_helper(Helper::ReadKernel).exit_with(0);
        let program = Program::load(ProgramKind::OnRequest, &code.finish()).map_err(refusal)?;

        let read = |name: &str| fs::read(format!("/sys/kernel/btf/{name}")).ok();
        let modules: Vec<_> =
            ["kvm", "kvm_amd", "kvm_intel"].into_iter().filter_map(read).collect();
        let types =
            read("vmlinux").and_then(|it| Types::of_running_kernel(arch::TYPES, &it, &modules));
        let types = types.ok_or(AttachError::NoBpf("the host's kernel has no BTF".to_owned()))?;
        Ok(Self { types, program, results })
    }

    /// The offset of the last of `members`, each of which lies in the one before.
    pub(super) fn offset(&self, members: &[Member]) -> Result<u64, AttachError> {
        let lacks = |(tag, name)| {
            AttachError::NoBpf(format!(
                "the host's BTF lacks {tag}.{name} (it takes Linux 5.17 or later)"
            ))
        };
        members.iter().map(|&it| self.types.get(it.0, it.1).ok_or_else(|| lacks(it))).sum()
    }

    fn run(&self, address: u64) -> Result<[u64; 2], AttachError> {
        let bytes =
            self.program.run(address).and_then(|()| self.results.get(0)).map_err(refusal)?;
        Ok(FromBytes::read_from_bytes(&bytes).unwrap_or_default())
    }

    /// Zero if it cannot be read.
    pub(super) fn word(&self, address: u64) -> Result<u64, AttachError> {
        Ok(self.run(address)?[0])
    }

    /// The word at `members` of the struct at `base`.
    pub(super) fn read(&self, base: u64, members: &[Member]) -> Result<u64, AttachError> {
        self.word(base.wrapping_add(self.offset(members)?))
    }

    /// Follows a chain of pointers from our own task.
    fn follow(&self, pointers: &[Member]) -> Result<u64, AttachError> {
        pointers.iter().try_fold(self.run(0)?[1], |base, &it| self.read(base, &[it]))
    }

    /// The `kvm_vcpu` behind one of our descriptors.
    pub(super) fn vcpu(&self, descriptor: &OwnedFd) -> Result<u64, AttachError> {
        let files =
            self.follow(&[("task_struct", "files"), ("files_struct", "fdt"), ("fdtable", "fd")])?;
        let file =
            self.word(files.wrapping_add(8 * u64::from(descriptor.as_raw_fd().unsigned_abs())))?;
        self.read(file, &[("file", "private_data")])
    }

    /// The id, in our namespace, of the thread that last ran `vcpu`. Zero if none has.
    pub(super) fn thread(&self, vcpu: u64) -> Result<u32, AttachError> {
        let level = low_half(self.follow(&[("task_struct", "thread_pid"), ("pid", "level")])?);
        let ours = self.types.size("upid").unwrap_or(0) * u64::from(level);
        let ids = self.read(vcpu, &[("kvm_vcpu", "pid")])?;
        self.read(ids.wrapping_add(ours), &[("pid", "numbers"), ("upid", "nr")]).map(low_half)
    }

    /// The RAM of the VM that `vcpu` is in, largest first.
    pub(super) fn slots(&self, vcpu: u64) -> Result<Vec<Slot>, AttachError> {
        let set = self.read(self.read(vcpu, &[("kvm_vcpu", "kvm")])?, &[("kvm", "memslots")])?;
        // KVM has two sets that take turns, and each slot has a node in the tree of either.
        let turn = u64::from(low_half(self.read(set, &[("kvm_memslots", "node_idx")])?));
        let node_at = self.offset(&[("kvm_memory_slot", "gfn_node")])?
            + turn * self.types.size("rb_node").unwrap_or(0);
        let (mut nodes, mut slots) =
            (vec![self.read(set, &[("kvm_memslots", "gfn_tree")])?], Vec::new());
        for _ in 0..2 * MAX_NODES {
            let node = match nodes.pop() {
                None => break,
                Some(0) => continue,
                Some(node) => node,
            };
            nodes.extend([
                self.read(node, &[("rb_node", "rb_left")])?,
                self.read(node, &[("rb_node", "rb_right")])?,
            ]);
            let field = |name| self.read(node.wrapping_sub(node_at), &[("kvm_memory_slot", name)]);
            let bytes =
                |name| field(name).map(|it| it.saturating_mul(tprof_sys::Process::page_size()));
            let (start, size) = (bytes("base_gfn")?, bytes("npages")?);
            if size >= LEAST_SLOT && field("flags")? & READ_ONLY == 0 {
                slots.push(Slot {
                    guest: start..start.saturating_add(size),
                    host: field("userspace_addr")?,
                });
            }
        }
        slots.sort_by_key(|it| std::cmp::Reverse(it.guest.end - it.guest.start));
        slots.truncate(MAX_SLOTS);
        Ok(slots)
    }
}

fn low_half(word: u64) -> u32 {
    u32::try_from(word & u64::from(u32::MAX)).unwrap_or_default()
}
