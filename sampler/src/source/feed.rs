//! A source whose caller supplies each sample, for benchmarks and tests.

use std::io;

use tprof_introspect::memory::{VirtAddr, VirtualMemory};
use tprof_introspect::unwind::Frame;

use super::vmm::Sampler;
use crate::capture::{Capturer, Code, FrameSink, RawTask, Vcpu};
use crate::ring::Writer;

/// Writes to one vCPU's ring, in place of its [`VcpuSampler`](crate::VcpuSampler).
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
        Ok(Self(sampler.collector.take_vcpu(index)?.0))
    }

    /// Sends a sample of the first event, taken from `cpu`. False if it is lost for lack of room.
    pub fn capture<V: Vcpu>(
        &mut self,
        time_ns: u64,
        capturer: &mut Capturer<'_, V::Arch>,
        cpu: &mut V,
    ) -> bool {
        self.0.begin(time_ns, 0);
        capturer.capture(cpu, &mut self.0);
        self.0.send()
    }

    /// Sends a sample of the first event, with a `stack` in the kernel's image, innermost first.
    /// False if it is lost for lack of room.
    pub fn send(&mut self, time_ns: u64, pid: u32, comm: [u8; 16], stack: &[u64]) -> bool {
        self.0.begin(time_ns, 0);
        let comm = std::array::from_fn(|index| comm.get(index).copied().unwrap_or(0));
        self.0.sample.task = Some(RawTask { pid, tid: pid, comm });
        for (depth, &address) in stack.iter().enumerate() {
            let frame = Frame { address: VirtAddr(address), is_return: depth > 0 };
            self.0.push(frame, false, Some(Code::Image(0)), &Unmapped);
        }
        self.0.send()
    }
}
