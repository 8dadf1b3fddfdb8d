//! A device's split virtqueues (2.7), and the serving of their requests.
//!
//! A device with *workers* has threads that take its requests, several at once, so the guest runs
//! on and waits as it would for a drive. Any other is served by the vCPU that notifies it, before
//! that runs again, and a profile shows the wait as `[vmm]`.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, SeqCst};

use parking_lot::{Condvar, Mutex, MutexGuard};
use virtio_queue::{DescriptorChain, Queue, QueueT};
use vm_memory::GuestMemoryMmap;

use super::device::{QUEUE_SIZE, VirtioDevice};
use crate::ram::Ram;

/// What a device's registers share with its workers.
pub(crate) struct Queues {
    pub(super) device: Box<dyn VirtioDevice>,
    ram: Ram,
    state: Mutex<State>,
    has_work: Condvar,
    is_idle: Condvar,
    /// Outside the lock, which a vCPU holds while it serves.
    is_stopped: AtomicBool,
}

#[derive(Default)]
struct State {
    /// Those that the driver has enabled.
    ready: Vec<Option<Queue>>,
    is_driver_ok: bool,
    /// The requests that are being served.
    in_flight: usize,
    /// How many threads wait for those to end. No request is taken meanwhile.
    draining: usize,
}

impl Queues {
    pub(super) fn new(device: Box<dyn VirtioDevice>, ram: Ram) -> Self {
        let ready = (0..device.queues()).map(|_| None).collect();
        let (state, (has_work, is_idle, is_stopped)) =
            (State { ready, ..State::default() }, Default::default());
        Self { device, ram, state: state.into(), has_work, is_idle, is_stopped }
    }

    pub(super) fn is_ready(&self, index: usize) -> bool {
        self.state.lock().ready[index].is_some()
    }

    /// Enables or disables a queue. The driver may reuse its buffers as soon as this returns.
    pub(super) fn set(&self, index: usize, queue: Option<Queue>) {
        let mut state = self.state.lock();
        state.draining += 1;
        self.is_idle.wait_while(&mut state, |it| it.in_flight > 0);
        state.draining -= 1;
        state.ready[index] = queue;
    }

    pub(super) fn set_driver_ok(&self, is_ok: bool) {
        self.state.lock().is_driver_ok = is_ok;
    }

    /// Takes no more requests. A full queue can be 4 GiB of I/O, or 256 flushes.
    pub(crate) fn stop(&self) {
        self.is_stopped.store(true, SeqCst);
        if self.workers() > 0 {
            let _state = self.state.lock();
            self.has_work.notify_all();
        }
    }

    /// Has what waits in a queue served, and says whether the driver is to be interrupted now.
    pub(super) fn notify(&self, index: u16) -> bool {
        let mut state = self.state.lock();
        if self.workers() > 0 {
            self.has_work.notify_one();
            return false;
        }
        // What another vCPU adds meanwhile comes with its own notification, and cannot keep us.
        let served = (0..QUEUE_SIZE).map_while(|_| self.serve_next(&mut state, index));
        served.fold(false, |any, is_used| any | is_used)
    }

    /// How many threads must call [`Self::work`].
    pub(crate) fn workers(&self) -> usize {
        self.device.workers()
    }

    /// Serves the first queue until it is stopped, and calls `interrupt` after each request.
    pub(crate) fn work(&self, interrupt: impl Fn()) {
        let mut state = self.state.lock();
        while !self.is_stopped.load(SeqCst) {
            match self.serve_next(&mut state, 0) {
                Some(true) => MutexGuard::unlocked(&mut state, &interrupt),
                Some(false) => {}
                None => self.has_work.wait(&mut state),
            }
        }
    }

    /// `None` if there is no request. Else says whether it could be put in the used ring.
    fn serve_next(&self, state: &mut MutexGuard<'_, State>, index: u16) -> Option<bool> {
        let (memory, at) = (self.ram.mmap(), usize::from(index));
        if !state.is_driver_ok || self.is_stopped.load(SeqCst) || state.draining > 0 {
            return None;
        }
        let queue = state.ready.get_mut(at)?.as_mut().filter(|it| it.is_valid(memory))?;
        let chain = queue.pop_descriptor_chain(memory)?;
        if queue.avail_idx(memory, Acquire).is_ok_and(|it| it.0 != queue.next_avail()) {
            self.has_work.notify_one();
        }
        let head = chain.head_index();
        let serve = || serve(&*self.device, index, memory, chain).unwrap_or(0);
        state.in_flight += 1;
        let written = if self.workers() > 0 { MutexGuard::unlocked(state, serve) } else { serve() };
        state.in_flight -= 1;
        self.is_idle.notify_all();
        Some(state.ready[at].as_mut()?.add_used(memory, head, written).is_ok())
    }
}

fn serve(
    device: &dyn VirtioDevice,
    queue: u16,
    memory: &GuestMemoryMmap,
    chain: DescriptorChain<&GuestMemoryMmap>,
) -> Option<u32> {
    // A chain that loops, leaves its table or is longer than a queue (2.7.5.3.1) has no end.
    chain.clone().take(QUEUE_SIZE.into()).last().filter(|it| !it.has_next())?;
    let (request, reply) = (chain.clone().reader(memory).ok()?, chain.writer(memory).ok()?);
    device.serve(queue, request, reply)?.try_into().ok()
}
