//! Passes a vCPU's exits to its sampler and its PMU journal, and takes backtraces on request.

use std::sync::atomic::Ordering::SeqCst;

use tprof_introspect::memory::VirtAddr;
use tprof_machine::{Block, Counts, Cpu, Diversion, Exit, Interest, LazyCpu, Observer, Site};
use tprof_sampler::{Backtrace, Trigger, VcpuSampler};
use tprof_sys::{Kick, Kicks};
use tprof_vpmu::Entry;

use super::client::Client;
use super::pmu_journal::PmuJournalSender;
use crate::link::window::WindowEvent;
use crate::link::{RawBacktrace, Report};

pub(super) struct VcpuObserver<'a> {
    index: u8,
    client: &'a Client,
    sampler: Option<VcpuSampler<'a>>,
    journal: PmuJournalSender<'a>,
    /// How many requests for the stack it has answered.
    answered: u32,
    /// How many for the waiting tasks it has seen.
    task_requests: u32,
}

impl<'a> VcpuObserver<'a> {
    /// Call it on the vCPU's thread.
    pub(super) fn new(index: u8, cpu: &Cpu, client: &'a Client) -> std::io::Result<Self> {
        let sampler = client.sampler.as_ref().map(|it| it.for_vcpu(index, cpu)).transpose()?;
        Ok(Self {
            index,
            client,
            sampler,
            journal: PmuJournalSender::new(index, client),
            answered: 0,
            task_requests: 0,
        })
    }

    fn list_tasks_if_asked(&mut self, cpu: &mut Cpu) {
        let asked = self.client.task_requests.load(SeqCst);
        if std::mem::replace(&mut self.task_requests, asked) != asked {
            self.client.list_tasks(asked, cpu);
        }
    }

    fn backtrace(&self, cpu: &mut Cpu) -> RawBacktrace {
        let backtrace = Backtrace::of(self.client.guest_info.guest(), cpu);
        RawBacktrace { cpu: self.index, snapshot: cpu.snapshot(), backtrace }
    }
}

impl Observer for VcpuObserver<'_> {
    fn kicked(&mut self, kicks: Kicks, site: Site, cpu: &mut Cpu) {
        if let Some(sampler) = &mut self.sampler {
            sampler.kicked(kicks, site, cpu);
        }
        if kicks.contains(Kick::CONTROL) {
            self.journal.flush();
        }
        let asked = self.client.stack_requests.load(SeqCst);
        if std::mem::replace(&mut self.answered, asked) != asked {
            self.client.reporter.send(&Report::Backtrace(self.backtrace(cpu)));
        }
        self.list_tasks_if_asked(cpu);
    }

    fn exited(&mut self, exit: Exit, cpu: &mut Cpu) {
        if let Some(sampler) = &mut self.sampler {
            sampler.exited(exit, cpu);
        }
    }

    fn wants_steps(&self) -> bool {
        self.sampler.as_ref().is_some_and(VcpuSampler::wants_steps)
    }

    fn before_steps(&mut self, cpu: &mut Cpu) -> Interest {
        self.sampler.as_mut().map(|sampler| sampler.before_steps(cpu)).unwrap_or_default()
    }

    fn ran(&mut self, block: &Block, cpu: &mut LazyCpu<'_>) -> bool {
        self.sampler.as_mut().is_none_or(|sampler| sampler.ran(block, cpu))
    }

    fn counted(&mut self, counts: &Counts) {
        if let Some(sampler) = &mut self.sampler {
            sampler.counted(counts);
        }
    }

    fn diverted(&mut self, why: Diversion, cpu: &mut Cpu) {
        if let Some(sampler) = &mut self.sampler {
            sampler.diverted(why, cpu);
        }
    }

    fn breakpoints(&mut self, cpu: &mut Cpu) -> &[VirtAddr] {
        self.sampler.as_mut().map_or(&[], |sampler| sampler.breakpoints(cpu))
    }

    fn reached(&mut self, address: VirtAddr, cpu: &mut Cpu) {
        let Some(sampler) = &mut self.sampler else { return };
        sampler.reached(address, cpu);
        while let Some(trigger) = sampler.take_trigger() {
            let event =
                if trigger == Trigger::Start { WindowEvent::Start } else { WindowEvent::Stop };
            self.client.update_window(event);
            self.client.reporter.send(&Report::Reached(event));
        }
    }

    fn lost_breakpoint(&mut self, address: VirtAddr, why: &'static str) {
        if let Some(sampler) = &mut self.sampler {
            sampler.lost_breakpoint(address, why);
        }
    }

    fn pmu_entry(&mut self, entry: &Entry, cpu: &mut Cpu) {
        self.journal.record(entry, cpu);
    }

    fn stopped(&mut self, cpu: &mut Cpu) {
        self.journal.flush();
        if let Some(sampler) = &mut self.sampler {
            sampler.stopped(cpu);
        }
        self.list_tasks_if_asked(cpu);
        if !self.client.progress().finished {
            self.client.reporter.send(&Report::FinalBacktrace(self.backtrace(cpu)));
        }
    }
}
