//! The machine's timers, served on the thread that called `run`.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use event_manager::{EventManager, EventOps, EventSet, Events, MutEventSubscriber, SubscriberOps};
use tprof_sys::Kick;
use vmm_sys_util::timerfd::TimerFd;

use crate::control::Shared;
use crate::error::Doing;
use crate::{Client, Error, Stop, check_violations};

/// With the local APIC in the kernel HLT never exits, so we poll for a guest that has halted for
/// ever.
const LIVENESS_PERIOD: Duration = Duration::from_millis(200);
/// One check is not enough: the vCPUs answer at different moments, and may be waking each other.
const HALTED_CHECKS: u32 = 3;

/// Something to do whenever a descriptor is readable.
struct Watch<'a>(RawFd, Box<dyn FnMut() + 'a>);

impl MutEventSubscriber for Watch<'_> {
    fn init(&mut self, ops: &mut EventOps) {
        ops.add(Events::new_raw(self.0, EventSet::IN)).expect("each descriptor is watched once");
    }

    fn process(&mut self, _: Events, _: &mut EventOps) {
        self.1();
    }
}

/// Returns when the machine has stopped. After `ready` is called, the loop opens nothing more.
pub(crate) fn run(
    shared: &Shared,
    client: &dyn Client,
    ready: impl FnOnce() -> Result<(), Error>,
) -> Result<(), Error> {
    let mut liveness = TimerFd::new().doing("make a timer")?;
    liveness.reset(LIVENESS_PERIOD, Some(LIVENESS_PERIOD)).doing("set a timer")?;
    let liveness_fd = liveness.as_raw_fd();
    let check_liveness = move || {
        let _ = liveness.wait();
        if shared.halted_checks.iter().all(|checks| checks.load(SeqCst) >= HALTED_CHECKS) {
            shared.stop(Stop::Halted);
        }
        shared.pause_gate.kick_all(Kick::CONTROL);
    };

    let mut manager = EventManager::new().map_err(io::Error::other).doing("watch for events")?;
    manager.add_subscriber(Watch(shared.stopped.as_raw_fd(), Box::new(|| {})));
    manager.add_subscriber(Watch(liveness_fd, Box::new(check_liveness)));
    for uart in [&shared.devices.console, &shared.devices.doorbell] {
        manager.add_subscriber(Watch(uart.timer_fd(), Box::new(move || uart.catch_up(client))));
    }
    ready()?;
    while shared.why_stopped().is_none() {
        manager.run().map_err(io::Error::other).doing("wait for events")?;
        check_violations()?;
    }
    Ok(())
}
