//! Samples a guest's vCPUs: events in, profile batches out.
//!
//! ```text
//! source -> capture -> ring (one for each vCPU) -> drain -> batches
//! ```
//!
//! | module | job |
//! |---|---|
//! | `event` | Parses event names. |
//! | `settings` | What a run is to sample. |
//! | `event_source` | Chooses the counter or timer for each event. |
//! | `source` | Stops a vCPU when a sample is due, or lists the threads that wait. Only `source::vmm` knows our VMM. |
//! | `capture` | Reads the task and the stack of any [`Vcpu`]. |
//! | `ring` | Carries samples off the vCPU's thread. |
//! | `drain` | Turns them into batches. |
//!
//! Up to the ring, nothing takes a lock, allocates or looks up a name.

mod capture;
mod drain;
mod error;
mod event;
mod event_source;
mod quartile;
mod ring;
mod settings;
mod source;

pub use capture::{
    Architecture, Arm64, Arm64Register, Backtrace, BacktraceFrame, Capturer, Description, Guest,
    GuestMemory, TaskList, Vcpu, WaitingTask, X86_64, X86Register,
};
pub use drain::Output;
pub use error::Error;
pub use event::{Catalog, Event, Listed, MAX_EVENTS, MAX_PERIOD};
pub use event_source::check_host_pmu;
pub use settings::{DEFAULT_RATE, MAX_RATE, Settings, Trigger};
pub use source::attach::{
    AttachError, AttachedOutput, AttachedSampler, Detachment, Method, OwnVm, SearchTables, Target,
    Vm,
};
pub use source::feed::Feed;
pub use source::vmm::{Sampler, VcpuSampler};
