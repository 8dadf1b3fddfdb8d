//! The vCPU loop.

use std::sync::atomic::Ordering::SeqCst;

use kvm_ioctls::{VcpuExit, VcpuFd};

use crate::arch::pmu::{EmulatedPmu, Trapped};
use crate::arch::{Hit, Stepper};
use crate::breakpoints::Breakpoints;
use crate::control::{Shared, VcpuStatus};
use crate::devices::{Effect, mailbox};
use crate::error::Doing;
use crate::sys::{ioctl::Vm, signal::DryRun};
use crate::{Client, Cpu, Error, Exit, Kick, Kicks, Observer, PmuUse, Site, Snapshot, Stop};

pub(crate) struct Vcpu<'a> {
    index: u8,
    cpu: Cpu,
    pmu: Option<EmulatedPmu<'a>>,
    stepper: Stepper<'a>,
    breakpoints: Breakpoints,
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
        let (stepper, breakpoints) = (Stepper::new(shared), Breakpoints::default());
        Self { index, cpu, pmu, stepper, breakpoints, vm, status, shared, client }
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
            let dry_run = self.prepare(kicks, &mut observer)?;
            let (exit, effect) = self.enter()?;
            drop(dry_run);
            exit.into_iter().for_each(|exit| observer.exited(exit, &mut self.cpu));
            let site = if exit.is_some() { Site::Vmm } else { Site::Guest };
            self.serve(site, effect, &mut observer)?;
            kicks = Kicks::take();
            if kicks.contains(Kick::CONTROL) {
                self.report_liveness(site);
                self.breakpoints.doubt();
            }
            if !kicks.is_empty() {
                observer.kicked(kicks, site, &mut self.cpu);
            }
        }
        let used = self.pmu.as_mut().map(EmulatedPmu::finish);
        self.pass_journal_on(&mut observer);
        observer.stopped(&mut self.cpu);
        Ok((self.cpu.snapshot(), used))
    }

    /// Before each entry: the PMU's interrupt, the observer's breakpoints, and the next step.
    fn prepare(
        &mut self,
        kicks: Kicks,
        observer: &mut impl Observer,
    ) -> Result<Option<DryRun>, Error> {
        let (cpu, shared, mut dry_run) = (&mut self.cpu, self.shared, None);
        if !self.stepper.has_paused_others() {
            if let Some(pmu) = &mut self.pmu {
                dry_run = pmu.interrupt(cpu, kicks, &mut self.stepper, self.vm, shared)?;
            }
            self.breakpoints.follow(observer.breakpoints(cpu), cpu, shared, self.client);
            self.pass_journal_on(observer);
        }
        self.stepper.before_entry(self.wants_steps(observer), &mut self.cpu)?;
        Ok(dry_run)
    }

    fn wants_steps(&self, observer: &impl Observer) -> bool {
        observer.wants_steps() || self.pmu.as_ref().is_some_and(EmulatedPmu::wants_steps)
    }

    /// Runs the guest until it is kicked or exits, and lets a device answer.
    fn enter(&mut self) -> Result<(Option<Exit>, Effect), Error> {
        if !self.stepper.has_paused_others() {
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
            VcpuExit::Debug(_) => Effect::Stepped,
            VcpuExit::X86Rdmsr(access) => Effect::Msr(access.index, None),
            VcpuExit::X86Wrmsr(access) => Effect::Msr(access.index, Some(access.data)),
            VcpuExit::Shutdown => Effect::Stop(Stop::TripleFault(self.index)),
            _ => Effect::Stop(Stop::Unrunnable(self.index)),
        };
        Ok((Some(reason), effect))
    }

    /// Does what an exit asks of the vCPU itself.
    fn serve(
        &mut self,
        site: Site,
        effect: Effect,
        observer: &mut impl Observer,
    ) -> Result<(), Error> {
        let (cpu, shared) = (&mut self.cpu, self.shared);
        self.pmu.iter_mut().for_each(|pmu| pmu.count(cpu, site));
        let mut hit = None;
        match (&effect, &mut self.pmu) {
            (&Effect::Call(request), _) => mailbox::serve(cpu, request, self.client),
            (&Effect::Stop(why), _) => {
                shared.stop(why);
                return Ok(());
            }
            (&Effect::Msr(msr, value), Some(pmu)) => {
                pmu.access(cpu, msr, value, self.client);
                if !self.stepper.has_paused_others() {
                    pmu.watch_for_rdpmc(cpu, shared);
                }
            }
            (Effect::Trap, pmu) => {
                hit = shared.traps.hit(cpu);
                match pmu.as_mut().map_or(Trapped::Other, |pmu| pmu.trap(hit.as_ref(), cpu)) {
                    Trapped::Done => hit = None,
                    Trapped::Other => {}
                    Trapped::NoHandler => {
                        shared.stop(Stop::TripleFault(self.index));
                        return Ok(());
                    }
                }
            }
            _ => {}
        }
        self.pass_journal_on(observer);
        self.follow_step(effect == Effect::Stepped, observer)?;
        hit.into_iter().for_each(|hit| self.pass(hit, observer));
        Ok(())
    }

    /// Tells whoever counts what a step has come to.
    fn follow_step(
        &mut self,
        has_stepped: bool,
        observer: &mut impl Observer,
    ) -> Result<(), Error> {
        let progress = self.stepper.after_exit(has_stepped, &mut self.cpu)?;
        for step in progress.steps.iter().flatten() {
            self.pmu.iter_mut().for_each(|pmu| pmu.retire(step));
            self.pass_journal_on(observer);
            if observer.wants_steps() {
                observer.stepped(step, &mut self.cpu);
            }
        }
        if progress.is_diverted && observer.wants_steps() {
            observer.diverted(&mut self.cpu);
        }
        Ok(())
    }

    fn pass(&mut self, hit: Hit, observer: &mut impl Observer) {
        let is_asked_for = observer.breakpoints(&mut self.cpu).contains(&hit.address);
        if is_asked_for {
            observer.reached(hit.address, &mut self.cpu);
        } else {
            self.breakpoints.doubt();
        }
        self.stepper.pass(hit, is_asked_for, self.wants_steps(observer), &mut self.cpu);
    }

    fn pass_journal_on(&mut self, observer: &mut impl Observer) {
        while let Some(entry) = self.pmu.as_mut().and_then(EmulatedPmu::take_entry) {
            observer.pmu_entry(&entry, &mut self.cpu);
        }
    }

    fn report_liveness(&mut self, site: Site) {
        if site == Site::Guest && self.cpu.is_dead() {
            self.status.dead_for.fetch_add(1, SeqCst);
        } else {
            self.status.dead_for.store(0, SeqCst);
        }
    }
}
