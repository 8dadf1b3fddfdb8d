//! Compiled BPF programs and trampolines, from the list `bpf_kallsyms` (kernel/bpf/core.c).

use std::ops::Range;

use arrayvec::ArrayVec;
use serde::{Deserialize, Serialize};

use super::types::Types;
use super::{list, pointer, read_name};
use crate::memory::{VirtAddr, VirtualMemory};

/// One function of machine code that the kernel made from BPF.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Bpf {
    /// Its name in /proc/kallsyms, as bytes from the guest.
    pub name: ArrayVec<u8, 128>,
    /// Its addresses.
    pub range: Range<u64>,
}

/// The list, and offsets in `struct bpf_ksym`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Programs {
    pub head: VirtAddr,
    node: u64,
    start: u64,
    end: u64,
    name: u64,
}

impl Programs {
    pub fn new(head: VirtAddr, types: &Types) -> Option<Self> {
        let at = |member| types.get("bpf_ksym", member);
        let (node, start, end, name) = (at("lnode")?, at("start")?, at("end")?, at("name")?);
        Some(Self { head, node, start, end, name })
    }

    /// The program with the list node `node`, if it holds `address`.
    pub fn holding(
        &self,
        memory: &impl VirtualMemory,
        node: VirtAddr,
        address: VirtAddr,
    ) -> Option<Bpf> {
        let symbol = list::container(node, self.node);
        let start = pointer(memory, symbol + self.start).filter(|&start| start <= address)?;
        let end = pointer(memory, symbol + self.end).filter(|&end| address < end)?;
        Some(Bpf { name: read_name(memory, symbol + self.name)?, range: start.0..end.0 })
    }
}
