//! The slots in which kprobes run the instructions that they have displaced.
//!
//! Every probe is in the hash table `kprobe_table` (kernel/kprobes.c). A slot holds a copy of the
//! probed instruction, and then a trap or a jump back. On x86 a probe may be *optimized*: its code
//! then jumps to a second slot, where a template that calls the handler comes before the copies
//! (arch/x86/kernel/kprobes/opt.c).

use serde::{Deserialize, Serialize};

use super::addresses::Addresses;
use super::types::Types;
use super::{list, pointer};
use crate::memory::{VirtAddr, VirtualMemory};
use crate::unwind::KprobeSlot;

/// `KPROBE_TABLE_SIZE`.
const BUCKETS: u64 = 64;
/// The most probes that are searched.
const MAX_PROBES: usize = 1024;
const ARM64_INSTRUCTION: u64 = 4;
/// An optimized probe displaces the instructions that a jump of five bytes overlaps.
const MAX_DISPLACED: u64 = 4 + 15;

/// Offsets in `struct optimized_kprobe`, which begins with its `struct kprobe`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Optimized {
    slot: u64,
    length: u64,
    template_length: u64,
}

impl Optimized {
    fn new(template_length: u64, types: &Types) -> Option<Self> {
        let outer = types.get("optimized_kprobe", "optinsn")?;
        let at = |member| outer.checked_add(types.get("arch_optimized_insn", member)?);
        Some(Self { slot: at("insn")?, length: at("size")?, template_length })
    }
}

/// The table, and offsets in `struct kprobe`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Kprobes {
    table: VirtAddr,
    node: u64,
    probed: u64,
    slot: u64,
    /// Only x86's instructions differ in length.
    length: Option<u64>,
    optimized: Option<Optimized>,
}

impl Kprobes {
    pub fn new(addresses: &Addresses, types: &Types) -> Option<Self> {
        let outer = types.get("kprobe", "ainsn")?;
        let at = |member| outer.checked_add(types.get("arch_specific_insn", member)?);
        // arm64's `api` begins with the pointer, unless that has a member of its own.
        let (slot, length) = match at("xol_insn").or_else(|| at("api")) {
            Some(slot) => (slot, None),
            None => (at("insn")?, Some(at("size")?)),
        };
        Some(Self {
            table: addresses.kprobe_table?,
            node: types.get("kprobe", "hlist")?,
            probed: types.get("kprobe", "addr")?,
            slot,
            length,
            optimized: match addresses.optprobe_template_length {
                Some(length) => Some(Optimized::new(length, types)?),
                None => None,
            },
        })
    }

    /// The slot that holds `address`.
    pub fn holding(
        &self,
        memory: &impl VirtualMemory,
        bias: u64,
        address: VirtAddr,
    ) -> Option<KprobeSlot> {
        let heads = (0..BUCKETS).map(|bucket| self.table + bias + 8 * bucket);
        let mut nodes = heads.flat_map(|head| list::chain(memory, head)).take(MAX_PROBES);
        nodes.find_map(|node| {
            let probe = list::container(node, self.node);
            let (template_left, offset) = (self.in_plain_slot(memory, probe, address))
                .or_else(|| self.in_optimized_slot(memory, probe, address))?;
            let original = pointer(memory, probe + self.probed)? + offset;
            Some(KprobeSlot { template_left, original })
        })
    }

    /// The bytes of the template that are ahead of `address`, and those of the copies behind it.
    fn in_plain_slot(
        &self,
        memory: &impl VirtualMemory,
        probe: VirtAddr,
        address: VirtAddr,
    ) -> Option<(u64, u64)> {
        let offset = address.0.checked_sub(pointer(memory, probe + self.slot)?.0)?;
        let length = match self.length {
            Some(at) => memory.read_u8(probe + at)?.into(),
            None => ARM64_INSTRUCTION,
        };
        // x86 reports its trap one byte on.
        (offset <= length + 1).then_some((0, offset.min(length)))
    }

    /// Likewise. A probe that is not optimized has no pointer to a slot at that offset.
    fn in_optimized_slot(
        &self,
        memory: &impl VirtualMemory,
        probe: VirtAddr,
        address: VirtAddr,
    ) -> Option<(u64, u64)> {
        let Optimized { slot, length, template_length } = self.optimized?;
        let offset = address.0.checked_sub(pointer(memory, probe + slot)?.0)?;
        let length =
            memory.read_u64(probe + length).filter(|it| (1..=MAX_DISPLACED).contains(it))?;
        let copied = offset.saturating_sub(template_length);
        (copied <= length).then_some((template_length.saturating_sub(offset), copied))
    }
}
