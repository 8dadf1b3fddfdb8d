//! Passes a vCPU's exits to its sampler and its PMU journal, and takes backtraces on request.

use std::sync::atomic::Ordering::SeqCst;

use tprof_introspect::memory::VirtAddr;
use tprof_machine::{Cpu, Exit, Observer, Site, Step};
use tprof_sampler::{Moment, Probe, glance};
use tprof_sys::{Kick, Kicks};
use tprof_vpmu::Entry;

use super::client::Client;
use super::pmu_journal::PmuJournalSender;
use crate::link::window::WindowEvent;
use crate::link::{Glance, Report};

pub(super) struct VcpuObserver<'a> {
    index: u8,
    client: &'a Client,
    probe: Option<Probe<'a>>,
    journal: PmuJournalSender<'a>,
    /// How many requests for the stack it has answered.
    answered: u32,
}

impl<'a> VcpuObserver<'a> {
    /// Call it on the vCPU's thread.
    pub(super) fn new(index: u8, cpu: &Cpu, client: &'a Client) -> std::io::Result<Self> {
        let probe = client.sampler.as_ref().map(|sampler| sampler.probe(index, cpu)).transpose()?;
        Ok(Self {
            index,
            client,
            probe,
            journal: PmuJournalSender::new(index, client),
            answered: 0,
        })
    }

    fn look(&self, cpu: &mut Cpu) -> Glance {
        let batch = glance(self.client.guest_info.guest(), cpu).to_bytes().into();
        Glance { cpu: self.index, snapshot: cpu.snapshot(), batch }
    }
}

impl Observer for VcpuObserver<'_> {
    fn kicked(&mut self, kicks: Kicks, site: Site, cpu: &mut Cpu) {
        if let Some(probe) = &mut self.probe {
            probe.kicked(kicks, site, cpu);
        }
        if kicks.contains(Kick::CONTROL) {
            self.journal.flush();
        }
        let asked = self.client.stack_requests.load(SeqCst);
        if std::mem::replace(&mut self.answered, asked) != asked {
            self.client.reporter.send(&Report::Glance(self.look(cpu)));
        }
    }

    fn exited(&mut self, exit: Exit, cpu: &mut Cpu) {
        if let Some(probe) = &mut self.probe {
            probe.exited(exit, cpu);
        }
    }

    fn wants_steps(&self) -> bool {
        self.probe.as_ref().is_some_and(Probe::wants_steps)
    }

    fn stepped(&mut self, step: &Step, cpu: &mut Cpu) {
        if let Some(probe) = &mut self.probe {
            probe.stepped(step, cpu);
        }
    }

    fn diverted(&mut self, cpu: &mut Cpu) {
        if let Some(probe) = &mut self.probe {
            probe.diverted(cpu);
        }
    }

    fn breakpoints(&mut self, cpu: &mut Cpu) -> &[VirtAddr] {
        self.probe.as_mut().map_or(&[], |probe| probe.breakpoints(cpu))
    }

    fn reached(&mut self, address: VirtAddr, cpu: &mut Cpu) {
        let Some(probe) = &mut self.probe else { return };
        probe.reached(address, cpu);
        while let Some(moment) = probe.take_moment() {
            let event =
                if moment == Moment::Start { WindowEvent::Start } else { WindowEvent::Stop };
            self.client.update_window(event);
            self.client.reporter.send(&Report::Reached(event));
        }
    }

    fn lost_breakpoint(&mut self, address: VirtAddr, why: &'static str) {
        if let Some(probe) = &mut self.probe {
            probe.lost_breakpoint(address, why);
        }
    }

    fn pmu_entry(&mut self, entry: &Entry, cpu: &mut Cpu) {
        self.journal.record(entry, cpu);
    }

    fn stopped(&mut self, cpu: &mut Cpu) {
        self.journal.flush();
        if let Some(probe) = &mut self.probe {
            probe.stopped(cpu);
        }
        if !self.client.progress().finished {
            self.client.reporter.send(&Report::LastGlance(self.look(cpu)));
        }
    }
}
