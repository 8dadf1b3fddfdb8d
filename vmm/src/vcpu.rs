//! The vCPU loop.

use std::sync::atomic::Ordering::SeqCst;

use kvm_ioctls::VcpuFd;
use tprof_sys::{Kick, Kicks};

use crate::arch::pmu::{EmulatedPmu, EntryGuard};
use crate::arch::{self, Breakpoints};
use crate::control::Shared;
use crate::devices::Effect;
use crate::error::Doing;
use crate::exact::{BlockHook, Stepper};
use crate::pause::VcpuThread;
use crate::sys::{ioctl::Vm, kvm_run};
use crate::{
    Block, Client, Counts, Cpu, Error, Exit, Interest, LazyCpu, Observer, PmuUsage, Site, Snapshot,
    Stop,
};

pub(crate) struct Vcpu<'a> {
    index: u8,
    pub(crate) cpu: Cpu,
    pmu: Option<EmulatedPmu<'a>>,
    stepper: Stepper<'a>,
    /// `Some` if the observer wants to see the instructions that run next.
    interest: Option<Interest>,
    breakpoints: Breakpoints,
    vm: &'a Vm,
    thread: &'a VcpuThread,
    shared: &'a Shared,
    client: &'a dyn Client,
}

impl<'a> Vcpu<'a> {
    /// Ties the vCPU to the calling thread.
    pub(crate) fn new(
        index: u8,
        fd: VcpuFd,
        pmu: Option<EmulatedPmu<'a>>,
        interprets: bool,
        vm: &'a Vm,
        shared: &'a Shared,
        client: &'a dyn Client,
    ) -> Self {
        let cpu = Cpu::new(fd, vm.ram().clone());
        let thread = shared.pause_gate.register(index);
        let (stepper, breakpoints) = (Stepper::new(vm, shared, interprets), Breakpoints::default());
        Self { index, cpu, pmu, stepper, interest: None, breakpoints, vm, thread, shared, client }
    }

    /// Runs until the machine stops, and says where this vCPU was by then.
    pub(crate) fn run(
        mut self,
        mut observer: impl Observer,
    ) -> Result<(Snapshot, Option<PmuUsage>), Error> {
        let mut kicks = Kicks::default();
        while self.shared.why_stopped().is_none() {
            let guard = self.prepare(kicks, &mut observer)?;
            let site = match self.interpret(&mut observer)? {
                true => Site::Guest,
                false => self.run_in_kvm(guard, &mut observer)?,
            };
            kicks = Kicks::take();
            if kicks.contains(Kick::CONTROL) {
                self.report_liveness(site);
                self.breakpoints.check(&mut observer, &self.cpu, self.shared);
            }
            if !kicks.is_empty() {
                observer.kicked(kicks, site, &mut self.cpu);
            }
        }
        let used = self.pmu.as_mut().map(EmulatedPmu::finish);
        self.forward_journal(&mut observer);
        self.breakpoints.check(&mut observer, &self.cpu, self.shared);
        observer.stopped(&mut self.cpu);
        Ok((self.cpu.snapshot(), used))
    }

    /// Before the guest runs: the PMU's interrupt, the observer's breakpoints, and what it wants.
    fn prepare(&mut self, kicks: Kicks, observer: &mut impl Observer) -> Result<EntryGuard, Error> {
        let (cpu, shared, mut pending) = (&mut self.cpu, self.shared, EntryGuard::default());
        if !self.stepper.has_paused_others() {
            if let Some(pmu) = &mut self.pmu {
                pending = pmu.interrupt(cpu, kicks, &mut self.stepper, self.vm, shared)?;
            }
            self.breakpoints.follow(observer, cpu, self.vm, shared)?;
            self.forward_journal(observer);
        }
        let interest = observer.wants_steps().then(|| observer.before_steps(&mut self.cpu));
        self.interest = if observer.wants_steps() { interest } else { None };
        self.stepper.count(self.wants_steps(observer), &mut self.cpu);
        Ok(pending)
    }

    /// Runs some instructions outside KVM, if they are being counted. False if the next is KVM's.
    fn interpret(&mut self, observer: &mut impl Observer) -> Result<bool, Error> {
        if !self.stepper.may_interpret(&mut self.cpu) {
            return Ok(false);
        }
        let Interest { wants_blocks, watches } = self.interest.clone().unwrap_or_default();
        let limit = self.pmu.as_ref().map_or(u64::MAX, EmulatedPmu::headroom);
        let show: BlockHook = &mut |block: &Block, cpu: &mut LazyCpu| observer.ran(block, cpu);
        let hook = wants_blocks.then_some(show);
        let Some(counts) =
            self.stepper.interpret(limit, &watches, self.thread, &mut self.cpu, hook)?
        else {
            return Ok(false);
        };
        if counts.instructions > 0 {
            self.count(&counts, observer);
        }
        Ok(true)
    }

    fn count(&mut self, counts: &Counts, observer: &mut impl Observer) {
        if let Some(pmu) = &mut self.pmu {
            pmu.retire(counts);
        }
        self.forward_journal(observer);
        if self.interest.is_some() {
            observer.counted(counts);
        }
    }

    /// Enters KVM once, and serves the exit.
    fn run_in_kvm(
        &mut self,
        guard: EntryGuard,
        observer: &mut impl Observer,
    ) -> Result<Site, Error> {
        let (exit, effect) = {
            let _guard = guard;
            self.stepper.before_entry(&mut self.cpu)?;
            self.enter()?
        };
        if let Some(exit) = exit {
            observer.exited(exit, &mut self.cpu);
        }
        let site = if exit.is_some() { Site::Vmm } else { Site::Guest };
        self.serve(site, effect, observer).map(|()| site)
    }

    fn wants_steps(&self, observer: &impl Observer) -> bool {
        observer.wants_steps() || self.pmu.as_ref().is_some_and(EmulatedPmu::wants_steps)
    }

    /// Runs the guest until it is kicked or exits, and lets a device answer.
    fn enter(&mut self) -> Result<(Option<Exit>, Effect), Error> {
        if !self.stepper.has_paused_others() {
            self.shared.pause_gate.enter(self.thread);
        }
        if let Some(pmu) = &mut self.pmu {
            pmu.clock.start(&pmu.model);
        }
        let exit = self.cpu.run();
        if let Some(pmu) = &mut self.pmu {
            pmu.clock.stop();
        }
        self.shared.pause_gate.leave(self.thread);

        match exit {
            // EAGAIN: a vCPU that was waiting to be started has been woken.
            Err(error) if matches!(error.errno(), libc::EINTR | libc::EAGAIN) => {
                Ok((None, Effect::None))
            }
            exit => {
                let exit = exit.doing("run a vCPU")?;
                let (reason, shared, client) = (Exit::of(&exit), self.shared, self.client);
                let effect = arch::decode(exit, self.index, &shared.devices, client);
                let (reason, effect) =
                    arch::find_trap((reason, effect), &mut self.cpu, shared, client);
                Ok((Some(reason), effect))
            }
        }
    }

    /// Does what an exit asks of the vCPU itself.
    fn serve(
        &mut self,
        site: Site,
        effect: Effect,
        observer: &mut impl Observer,
    ) -> Result<(), Error> {
        let (index, cpu, shared, client) = (self.index, &mut self.cpu, self.shared, self.client);
        if let Some(pmu) = &mut self.pmu {
            pmu.count(cpu, site);
        }
        let served = match effect {
            Effect::None | Effect::Stepped => Ok(None),
            Effect::Call(request) => {
                shared.mailbox.serve(cpu, request, client);
                Ok(None)
            }
            Effect::Cpu(request) => {
                arch::serve(request, index, cpu, self.pmu.as_mut(), &self.stepper, shared, client)
            }
            Effect::Stop(why) => Err(why),
            Effect::Unhandled => {
                Err(Stop::Unrunnable(index, Some(kvm_run::unhandled_exit(cpu.fd.get_kvm_run()))))
            }
        };
        let Ok(hit) = served.map_err(|why| shared.stop(why)) else { return Ok(()) };
        self.forward_journal(observer);
        if let Some(pmu) = &mut self.pmu {
            pmu.complete(&mut self.cpu);
        }
        self.follow_step(effect == Effect::Stepped, observer)?;
        if let Some(hit) = hit {
            if observer.breakpoints(&mut self.cpu).contains(&hit.address) {
                observer.reached(hit.address, &mut self.cpu);
            }
            self.stepper.pass(hit, self.wants_steps(observer), &mut self.cpu);
        }
        Ok(())
    }

    /// Reports the result of a step to the PMU and the observer.
    fn follow_step(
        &mut self,
        has_stepped: bool,
        observer: &mut impl Observer,
    ) -> Result<(), Error> {
        let outcome = self.stepper.after_exit(has_stepped, &mut self.cpu)?;
        // The exit may have switched the sampling off.
        if !observer.wants_steps() {
            self.interest = None;
        }
        for step in outcome.steps.iter().flatten() {
            if self.interest.as_ref().is_some_and(|it| it.wants_blocks) && observer.wants_steps() {
                observer.ran(step, &mut LazyCpu::from(&mut self.cpu));
            }
            self.count(&step.counts(), observer);
        }
        if let (Some(why), true) = (outcome.diversion, self.interest.is_some()) {
            observer.diverted(why, &mut self.cpu);
        }
        Ok(())
    }

    fn forward_journal(&mut self, observer: &mut impl Observer) {
        while let Some(entry) = self.pmu.as_mut().and_then(|pmu| pmu.model.take_entry()) {
            observer.pmu_entry(&entry, &mut self.cpu);
        }
    }

    fn report_liveness(&mut self, site: Site) {
        let halted_checks = &self.shared.halted_checks[usize::from(self.index)];
        if self.cpu.is_in_fault_loop() {
            self.shared.stop(Stop::Unrunnable(self.index, None));
        } else if site == Site::Guest && self.cpu.is_halted_forever() {
            halted_checks.fetch_add(1, SeqCst);
        } else {
            halted_checks.store(0, SeqCst);
        }
    }
}
