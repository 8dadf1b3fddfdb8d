//! `off-cpu` for another process's guest.

use tprof_introspect::memory::{PhysAddr, PhysicalMemory};
use tprof_introspect::os::linux::Waiting;
use tprof_introspect::paging::Translate;

use super::programs::{MissingProgram, Unknown};
use super::ram::Ram;
use super::{AttachedOutput, Host, Shared};
use crate::capture::{Architecture, Capturer};
use crate::ring::Writer;
use crate::source::off_cpu::{LiveRam, OffCpu};

/// The guest's RAM, from which the programs that stacks pass through are loaded too.
struct LoadingRam<'a> {
    shared: &'a Shared,
    ram: Ram<'a>,
    unknown: Unknown,
    emit: &'a dyn Fn(AttachedOutput),
}

/// Samples until sampling is over, if the event is wanted.
pub(super) fn run(shared: &Shared, emit: &dyn Fn(AttachedOutput)) {
    let ram = LoadingRam { shared, ram: shared.ram(), unknown: Unknown::default(), emit };
    if let Some(source) = OffCpu::<Host, _>::new(&shared.collector, shared.off_cpu, ram) {
        source.run(|| Some(shared.found.paging), || shared.is_over());
    }
}

impl PhysicalMemory for LoadingRam<'_> {
    fn read(&self, at: PhysAddr, into: &mut [u8]) -> Option<()> {
        self.ram.read(at, into)
    }
}

impl LiveRam for LoadingRam<'_> {
    fn refresh(&self) {
        self.ram.forget();
    }

    fn capture<A: Architecture<Paging: Translate>>(
        &mut self,
        capturer: &mut Capturer<'_, A>,
        paging: A::Paging,
        thread: &Waiting,
        ring: &mut Writer,
    ) -> bool {
        let mut sink = self.unknown.watch(ring);
        capturer.capture_waiting((&self.ram, paging), thread, &mut sink);
        let Some((file, mm)) = sink.found.zip(thread.task.mm) else { return true };
        !self.unknown.load(MissingProgram { mm, file }, self.shared, &self.ram, self.emit)
    }
}
