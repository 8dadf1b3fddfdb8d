//! Samples the vCPUs of a tprof-vmm machine.
//!
//! ```text
//! timer or counter -> kick -+
//! exit, breakpoint or step -+-> Probe (vCPU thread) -> ring -> drain thread -> profile batches
//! ```
//!
//! A [`Probe`] takes no lock, allocates nothing and looks up no name. Whatever cannot be done on
//! those terms is left to the drain thread, or to whoever reads its batches.

mod arch;
mod breakpoints;
mod capture;
mod clock;
mod drain;
mod event;
mod exact;
mod feed;
mod flat;
mod glance;
mod guest;
mod hook;
mod kernel_frames;
mod lane;
mod pacer;
mod pages;
mod probe;
mod ring;
mod sampler;
mod source;
mod steal;
mod tally;
mod trigger;

pub use event::{Catalog, Event, EventError, Listed};
#[doc(hidden)]
pub use feed::Feed;
pub use glance::glance;
pub use guest::{Description, Guest};
pub use hook::Moment;
pub use probe::Probe;
pub use sampler::{DEFAULT_RATE, Error, MAX_EVENTS, MAX_RATE, Output, Sampler, Settings};
pub use source::check_host_pmu;
