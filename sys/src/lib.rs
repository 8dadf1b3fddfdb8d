//! The host's perf events, timers, signals, cores and debuginfod client, and the `unsafe` that they need.

mod cores;
mod counter;
#[allow(unsafe_code)]
mod debuginfod;
#[allow(unsafe_code)]
mod perf;
#[allow(unsafe_code)]
mod signal;
#[allow(unsafe_code)]
mod time;

pub use cores::{CoreKind, parse_cpu_list, pin};
pub use counter::Counter;
pub use debuginfod::DebuginfodClient;
pub use perf::ring::{Backlog, HostSample};
pub use perf::{PerfEvent, Reading};
pub use signal::{Kick, Kickable, Kicks, reset_inherited_signals};
pub use time::{Alarm, monotonic_ns, process_time_ns, thread_time_ns};
