//! The engine's observer of a vCPU: its probe, and a look at its stack on demand.

use std::sync::atomic::Ordering::SeqCst;

use tprof_machine::{Cpu, Exit, Kicks, Observer, Site};
use tprof_sampler::{Probe, glance};

use super::client::Client;
use crate::link::{Glance, Report};

pub(super) struct Watch<'a> {
    index: u8,
    client: &'a Client,
    probe: Option<Probe<'a>>,
    /// How many requests for the stack it has answered.
    answered: u32,
}

impl<'a> Watch<'a> {
    /// Call it on the vCPU's thread.
    pub(super) fn new(index: u8, cpu: &Cpu, client: &'a Client) -> std::io::Result<Self> {
        let probe = client.sampler.as_ref().map(|sampler| sampler.probe(index, cpu)).transpose()?;
        Ok(Self { index, client, probe, answered: 0 })
    }

    fn look(&self, cpu: &mut Cpu) -> Glance {
        let batch = glance(&self.client.guest, cpu).to_bytes().into();
        Glance { cpu: self.index, snapshot: cpu.snapshot(), batch }
    }
}

impl Observer for Watch<'_> {
    fn kicked(&mut self, kicks: Kicks, site: Site, cpu: &mut Cpu) {
        self.probe.iter_mut().for_each(|probe| probe.kicked(kicks, site, cpu));
        let asked = self.client.stack_requests.load(SeqCst);
        if std::mem::replace(&mut self.answered, asked) != asked {
            self.client.reporter.send(&Report::Glance(self.look(cpu)));
        }
    }

    fn exited(&mut self, exit: Exit, cpu: &mut Cpu) {
        self.probe.iter_mut().for_each(|probe| probe.exited(exit, cpu));
    }

    fn stopped(&mut self, cpu: &mut Cpu) {
        if !self.client.progress().finished {
            self.client.reporter.send(&Report::LastGlance(self.look(cpu)));
        }
    }
}
