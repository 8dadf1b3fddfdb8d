//! The benchmarks' way into a ring: samples that no vCPU took, sent as a probe sends them.

use std::io;

use tprof_introspect::memory::{VirtAddr, VirtualMemory};
use tprof_introspect::unwind::Frame;

use crate::Sampler;
use crate::ring::{Code, RawTask, Writer};

/// Stands in for one vCPU's [`Probe`](crate::Probe). It is no part of the stable interface.
pub struct Feed(Writer);

struct Unmapped;

impl VirtualMemory for Unmapped {
    fn read(&self, _: VirtAddr, _: &mut [u8]) -> Option<()> {
        None
    }
}

impl Feed {
    /// Takes the ring of vCPU `index`.
    pub fn new(sampler: &Sampler, index: u8) -> io::Result<Self> {
        sampler.take_ring(index).map(Self)
    }

    /// Sends a sample of the first event, with a `stack` in the kernel's image, innermost first.
    /// False if it is lost for lack of room.
    pub fn send(&mut self, time_ns: u64, pid: u32, comm: [u8; 16], stack: &[u64]) -> bool {
        self.0.begin(time_ns, 0);
        self.0.draft.task = Some(RawTask { pid, tid: pid, comm });
        for (depth, &address) in stack.iter().enumerate() {
            let frame = Frame { address: VirtAddr(address), is_return: depth > 0 };
            self.0.frame(frame, false, Some(Code::Image(0)), &Unmapped);
        }
        self.0.send()
    }
}
