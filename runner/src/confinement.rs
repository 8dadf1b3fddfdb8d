//! Which threads of a run are put under seccomp filters. The filters are [`tprof_machine`]'s.

use std::sync::mpsc::{self, Receiver};

use serde::{Deserialize, Serialize};
use tprof_machine::{Error, Filter, check_seccomp};

/// How much is confined while the guest runs. A filter cannot be lifted, so what is chosen for the
/// process outlasts the run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Confinement {
    /// Nothing.
    Off,
    /// The engine's threads, which end with the run. The caller's own are left alone.
    #[default]
    Engine,
    /// Those, and the process as far as it can be if more runs are to follow on the same host.
    Launcher,
    /// Those, and the process. It can start no program afterwards, and so no other run.
    Process,
}

impl Confinement {
    /// Call it before the engine has threads here. `qemu` is the emulated host's process.
    pub(crate) fn confine_process(self, qemu: Option<u32>, loads_bpf: bool) -> Result<(), Error> {
        match self {
            Self::Off | Self::Engine => Ok(()),
            Self::Launcher if qemu.is_none() => Filter::Repeater.apply(),
            Self::Launcher => Filter::Launcher.apply(),
            Self::Process => Filter::Process { child: qemu, loads_bpf }.apply(),
        }
    }

    /// Turns itself off where there is no seccomp, and then returns a notice for the user.
    pub fn adapt_to_host(&mut self) -> Option<String> {
        let Error::NoSeccomp(cause) = (*self != Self::Off).then(check_seccomp)?.err()? else {
            return None;
        };
        *self = Self::Off;
        Some(format!(
            "running unconfined: this kernel or container has no seccomp filters: {cause}; \
             --no-seccomp drops this notice"
        ))
    }
}

/// The body of a thread that does `work` only once it is under `filter`, and a channel that says
/// when it is, or why it is not.
pub(crate) fn confined(
    filter: Option<Filter>,
    work: impl FnOnce(),
) -> (impl FnOnce(), Receiver<Result<(), Error>>) {
    let (sender, receiver) = mpsc::channel();
    let body = move || {
        let applied = filter.map_or(Ok(()), Filter::apply);
        let may_work = applied.is_ok();
        if sender.send(applied).is_ok() && may_work {
            work();
        }
    };
    (body, receiver)
}
