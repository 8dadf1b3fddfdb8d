//! Copies out the pages of code that samples land in.
//!
//! A vCPU does not know where functions begin and end, so it sends whole pages: the sample's and
//! the one on each side. The supervisor cuts the function out of them.
//!
//! A page may be patched between the first samples of two of its functions. So it is read again
//! for each instruction that is sampled for the first time, and sent again if it has changed. Any
//! other sample costs one table look-up.

use std::hash::BuildHasher;

use rtrb::{Consumer, Producer, RingBuffer};
use rustc_hash::FxBuildHasher;
use tprof_introspect::memory::{VirtAddr, VirtualMemory};

use super::sample::CodeId;
use crate::capture::Code;

const PAGE_BYTES: usize = 4096;
const PAGE: u64 = PAGE_BYTES as u64;
/// 2 MiB in each drain period. A page that finds no room is tried again at the next sample in it.
const QUEUED: usize = 512;
/// The sizes of the tables, as powers of two. An evicted entry is only read or sent again.
const INSTRUCTION_BITS: u32 = 15;
const PAGE_BITS: u32 = 13;

/// A page of some code, as the guest had it.
pub(crate) struct Page {
    pub(crate) code: CodeId,
    pub(crate) address: VirtAddr,
    pub(crate) bytes: [u8; PAGE_BYTES],
}

/// Code whose functions the supervisor can tell apart.
#[derive(Clone, Copy)]
pub(crate) enum PageOwner {
    /// The image, a module or a BPF program.
    Kernel,
    /// All processes share a program's code, wherever they map it.
    Program { index: u32, bias: u64 },
}

impl PageOwner {
    pub(crate) fn of(code: &Code) -> Option<Self> {
        match code {
            Code::Image(_) | Code::Module(_) | Code::Bpf(_) => Some(Self::Kernel),
            Code::User(it) => Some(Self::Program { index: it.program?, bias: it.bias }),
            _ => None,
        }
    }

    /// A hash that identifies the byte at `address`.
    fn key(self, code: CodeId, address: u64) -> u64 {
        match self {
            Self::Kernel => FxBuildHasher.hash_one((code, address)),
            Self::Program { index, bias } => {
                FxBuildHasher.hash_one((index, address.wrapping_sub(bias)))
            }
        }
    }
}

/// The vCPU's end. It never allocates or waits.
pub(crate) struct PageCopier {
    queue: Producer<Page>,
    /// The keys of the instructions whose pages have been sent.
    seen: Vec<u64>,
    /// The key of each page that has been sent, and the hash of what it held.
    sent: Vec<[u64; 2]>,
}

pub(crate) fn new() -> (PageCopier, Consumer<Page>) {
    let (queue, consumer) = RingBuffer::new(QUEUED);
    let (seen, sent) = (vec![0; 1 << INSTRUCTION_BITS], vec![[0; 2]; 1 << PAGE_BITS]);
    (PageCopier { queue, seen, sent }, consumer)
}

fn slot(key: u64, bits: u32) -> usize {
    usize::try_from(key % (1 << bits)).unwrap_or_default()
}

impl PageCopier {
    /// Sends what is new around the sampled instruction at `ip`.
    pub(crate) fn visit(
        &mut self,
        code: CodeId,
        owner: PageOwner,
        ip: VirtAddr,
        memory: &impl VirtualMemory,
    ) {
        let key = owner.key(code, ip.0);
        let seen = slot(key, INSTRUCTION_BITS);
        if self.seen[seen] == key || self.queue.slots() < 3 {
            return;
        }
        self.seen[seen] = key;
        let own = ip.0 & !(PAGE - 1);
        let is_new = self.send(code, owner.key(code, own), own, memory);
        for neighbour in [own.wrapping_sub(PAGE), own.wrapping_add(PAGE)] {
            let key = owner.key(code, neighbour);
            if is_new || self.sent[slot(key, PAGE_BITS)][0] != key {
                self.send(code, key, neighbour, memory);
            }
        }
    }

    /// False if the page is unmapped, or is as it was last sent.
    fn send(&mut self, code: CodeId, key: u64, address: u64, memory: &impl VirtualMemory) -> bool {
        let mut page = Page { code, address: VirtAddr(address), bytes: [0; PAGE_BYTES] };
        if memory.read(page.address, &mut page.bytes).is_none() {
            return false;
        }
        let now = [key, FxBuildHasher.hash_one(page.bytes.as_slice())];
        let before = std::mem::replace(&mut self.sent[slot(key, PAGE_BITS)], now);
        before != now && self.queue.push(page).is_ok()
    }
}
