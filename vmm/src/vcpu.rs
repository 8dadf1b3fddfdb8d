//! The vCPU loop.

use std::sync::atomic::Ordering::SeqCst;

use kvm_ioctls::{VcpuExit, VcpuFd};

use crate::arch::StepOver;
use crate::arch::pmu::{EmulatedPmu, Trapped};
use crate::control::{Shared, VcpuStatus};
use crate::devices::{Effect, mailbox};
use crate::error::Doing;
use crate::sys::ioctl::Vm;
use crate::{Client, Cpu, Error, Exit, Kick, Kicks, Observer, PmuUse, Site, Snapshot, Stop};

pub(crate) struct Vcpu<'a> {
    index: u8,
    cpu: Cpu,
    pmu: Option<EmulatedPmu<'a>>,
    /// While it runs the instruction that one of our traps replaces.
    step_over: Option<StepOver<'a>>,
    vm: &'a Vm,
    status: &'a VcpuStatus,
    shared: &'a Shared,
    client: &'a dyn Client,
}

impl<'a> Vcpu<'a> {
    /// Ties the vCPU to the calling thread.
    pub(crate) fn new(
        index: u8,
        fd: VcpuFd,
        pmu: Option<EmulatedPmu<'a>>,
        vm: &'a Vm,
        shared: &'a Shared,
        client: &'a dyn Client,
    ) -> Self {
        let cpu = Cpu::new(fd, vm.ram().clone());
        let status = &shared.vcpus[usize::from(index)];
        status.thread.store(rustix::thread::gettid().as_raw_pid(), SeqCst);
        Self { index, cpu, pmu, step_over: None, vm, status, shared, client }
    }

    pub(crate) fn cpu(&self) -> &Cpu {
        &self.cpu
    }

    /// Runs until the machine stops, and says where this vCPU was by then.
    pub(crate) fn run(
        mut self,
        mut observer: impl Observer,
    ) -> Result<(Snapshot, Option<PmuUse>), Error> {
        let mut kicks = Kicks::default();
        while self.shared.why_stopped().is_none() {
            let dry_run = match (&mut self.pmu, &self.step_over) {
                (Some(pmu), None) => pmu.interrupt(&mut self.cpu, kicks, self.vm, self.shared)?,
                _ => None,
            };
            let (exit, effect) = self.enter()?;
            drop(dry_run);
            exit.into_iter().for_each(|exit| observer.exited(exit, &mut self.cpu));
            let site = if exit.is_some() { Site::Vmm } else { Site::Guest };
            self.serve(site, effect)?;
            kicks = Kicks::take();
            if kicks.contains(Kick::CONTROL) {
                self.report_liveness(site);
            }
            if !kicks.is_empty() {
                observer.kicked(kicks, site, &mut self.cpu);
            }
        }
        observer.stopped(&mut self.cpu);
        Ok((self.cpu.snapshot(), self.pmu.map(|pmu| pmu.used())))
    }

    /// Runs the guest until it is kicked or exits, and lets a device answer.
    fn enter(&mut self) -> Result<(Option<Exit>, Effect), Error> {
        if self.step_over.is_none() {
            self.shared.turnstile.enter(self.status);
        }
        self.pmu.iter_mut().for_each(EmulatedPmu::start_clock);
        let exit = self.cpu.run();
        self.pmu.iter_mut().for_each(EmulatedPmu::stop_clock);
        self.status.in_guest.store(false, SeqCst);

        let devices = &self.shared.devices;
        let exit = match exit {
            // EAGAIN: a vCPU that was waiting to be started has been woken.
            Err(error) if matches!(error.errno(), libc::EINTR | libc::EAGAIN) => {
                return Ok((None, Effect::None));
            }
            exit => exit.doing("run a vCPU")?,
        };
        let reason = Exit::of(&exit);
        let effect = match exit {
            VcpuExit::IoIn(port, data) => devices.port_read(port, data, self.client),
            VcpuExit::IoOut(port, data) => devices.port_write(port, data, self.client),
            VcpuExit::MmioRead(address, data) => devices.mmio_read(address, data),
            VcpuExit::MmioWrite(address, data) => devices.mmio_write(address, data),
            VcpuExit::Debug(_) => Effect::None,
            VcpuExit::X86Rdmsr(access) => Effect::Msr(access.index, None),
            VcpuExit::X86Wrmsr(access) => Effect::Msr(access.index, Some(access.data)),
            VcpuExit::Shutdown => Effect::Stop(Stop::TripleFault(self.index)),
            _ => Effect::Stop(Stop::Unrunnable(self.index)),
        };
        Ok((Some(reason), effect))
    }

    /// Does what an exit asks of the vCPU itself.
    fn serve(&mut self, site: Site, effect: Effect) -> Result<(), Error> {
        let (cpu, shared) = (&mut self.cpu, self.shared);
        if let Some(step) = self.step_over.take() {
            self.step_over = step.go_on(cpu, site)?;
        }
        if let Some(pmu) = &mut self.pmu {
            pmu.count(cpu, site);
        }
        match (effect, &mut self.pmu) {
            (Effect::Call(request), _) => mailbox::serve(cpu, request, self.client),
            (Effect::Stop(why), _) => shared.stop(why),
            (Effect::Msr(msr, value), Some(pmu)) => {
                pmu.access(cpu, msr, value, self.client);
                if self.step_over.is_none() {
                    pmu.watch_for_rdpmc(cpu, shared);
                }
            }
            (Effect::Trap, Some(pmu)) if self.step_over.is_none() => match pmu.trap(cpu, shared) {
                Trapped::Done => {}
                Trapped::NoHandler => shared.stop(Stop::TripleFault(self.index)),
                Trapped::GuestsOwn(trap) => self.step_over = Some(trap.step_over(cpu, shared)?),
            },
            _ => {}
        }
        Ok(())
    }

    fn report_liveness(&mut self, site: Site) {
        if site == Site::Guest && self.cpu.is_dead() {
            self.status.dead_for.fetch_add(1, SeqCst);
        } else {
            self.status.dead_for.store(0, SeqCst);
        }
    }
}
