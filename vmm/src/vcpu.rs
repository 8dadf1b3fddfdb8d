//! The vCPU loop.

use std::sync::atomic::Ordering::SeqCst;

use kvm_ioctls::{VcpuExit, VcpuFd};

use crate::control::{Shared, VcpuStatus};
use crate::devices::{Effect, mailbox};
use crate::error::Doing;
use crate::sys::ioctl::Vm;
use crate::{Client, Cpu, Error, Kick, Kicks, Observer, Site, Snapshot, Stop};

pub(crate) struct Vcpu<'a> {
    index: u8,
    cpu: Cpu,
    status: &'a VcpuStatus,
    shared: &'a Shared,
    client: &'a dyn Client,
}

impl<'a> Vcpu<'a> {
    /// Ties the vCPU to the calling thread.
    pub(crate) fn new(
        index: u8,
        fd: VcpuFd,
        vm: &Vm,
        shared: &'a Shared,
        client: &'a dyn Client,
    ) -> Self {
        let cpu = Cpu::new(fd, vm.ram().clone());
        let status = &shared.vcpus[usize::from(index)];
        status.thread.store(rustix::thread::gettid().as_raw_pid(), SeqCst);
        Self { index, cpu, status, shared, client }
    }

    /// Runs until the machine stops, and says where this vCPU was by then.
    pub(crate) fn run(mut self, mut observer: impl Observer) -> Result<Snapshot, Error> {
        while self.shared.why_stopped().is_none() {
            let site = self.enter()?;
            let kicks = Kicks::take();
            if kicks.contains(Kick::CONTROL) {
                self.report_liveness(site);
            }
            if !kicks.is_empty() {
                observer.kicked(kicks, site, &mut self.cpu);
            }
        }
        Ok(self.cpu.snapshot())
    }

    /// Runs the guest until it is kicked, or until it exits and has been served.
    fn enter(&mut self) -> Result<Site, Error> {
        let devices = &self.shared.devices;
        let effect = match self.cpu.run() {
            // EAGAIN: a vCPU that was waiting to be started has been woken.
            Err(error) if matches!(error.errno(), libc::EINTR | libc::EAGAIN) => {
                return Ok(Site::Guest);
            }
            exit => match exit.doing("run a vCPU")? {
                VcpuExit::IoIn(port, data) => devices.port_read(port, data, self.client),
                VcpuExit::IoOut(port, data) => devices.port_write(port, data, self.client),
                VcpuExit::MmioRead(address, data) => devices.mmio_read(address, data),
                VcpuExit::MmioWrite(..) => Effect::None,
                VcpuExit::Shutdown => Effect::Stop(Stop::TripleFault(self.index)),
                _ => Effect::Stop(Stop::Unrunnable(self.index)),
            },
        };
        match effect {
            Effect::None => {}
            Effect::Call(request) => mailbox::serve(&mut self.cpu, request, self.client),
            Effect::Stop(why) => self.shared.stop(why),
        }
        Ok(Site::Vmm)
    }

    fn report_liveness(&mut self, site: Site) {
        if site == Site::Guest && self.cpu.is_dead() {
            self.status.dead_for.fetch_add(1, SeqCst);
        } else {
            self.status.dead_for.store(0, SeqCst);
        }
    }
}
