//! Samples by BPF the guest that this process runs.
//!
//! The program depends on where the guest's kernel has put itself, so it is loaded after the boot.

use std::process;
use std::sync::Arc;

use tprof_introspect::memory::PhysicalMemory;
use tprof_sys::Process;

use super::bpf::{self, HostKernel};
use super::target::Access;
use super::{AttachError, AttachedSampler, Method, SearchTables, Target, Vm, events};
use crate::capture::Guest;
use crate::event_source::EventSource;
use crate::settings::Settings;

/// This process's VM, on a host that has been found able to sample it.
pub struct OwnVm {
    host: HostKernel,
    settings: Settings,
    events: (Vec<EventSource>, Vec<String>),
    tables: SearchTables,
}

impl OwnVm {
    /// Finds what would keep it from being sampled, without needing a guest. The `settings` must
    /// have been adapted to that.
    pub fn new(settings: Settings, tables: SearchTables) -> Result<Self, AttachError> {
        let events = events::choose(&settings, Method::Bpf)?;
        Ok(Self { host: bpf::open_host(false)?, settings, events, tables })
    }

    /// Call it once Linux has started its first process.
    pub fn attach(
        self,
        guest: Arc<Guest>,
        ram: impl PhysicalMemory + Send + Sync + 'static,
    ) -> Result<AttachedSampler, AttachError> {
        let (Self { host, settings, events, tables }, pid) = (self, process::id());
        let opened = Vm::of_process(pid).and_then(|vm| Ok((vm, Process::open(pid)?)));
        let (vm, process) = opened.map_err(AttachError::of_process(pid))?;
        let (found, access) = bpf::open(&host, &vm, &process, Some(&ram), false)?;
        let target = Target { vm, why_not_bpf: None, process, found, access: Access::Bpf(access) };
        AttachedSampler::open((target, Some(Box::new(ram))), &settings, events, guest, &tables)
    }
}
