//! The host's perf events, timers, signals, cores, processes, BPF and debuginfod client, and the
//! `unsafe` that they need.

#[allow(unsafe_code)]
pub mod bpf;
mod cores;
mod counter;
#[allow(unsafe_code)]
mod debuginfod;
#[allow(unsafe_code)]
mod perf;
mod process;
#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
pub mod ptrace;
#[allow(unsafe_code)]
mod signal;
#[allow(unsafe_code)]
mod time;

pub use cores::{CoreKind, parse_cpu_list, pin};
pub use counter::Counter;
pub use debuginfod::DebuginfodClient;
pub use perf::output::{BpfOutput, BpfSample};
pub use perf::ring::{Backlog, HostSample};
pub use perf::{PerfEvent, Reading};
pub use process::{Process, ProcessMapping, Thread, ThreadState, numbered_entries, read_schedstat};
pub use signal::{Kick, Kickable, Kicks, ignore_terminal_stops, reset_inherited_signals};
pub use time::{Alarm, monotonic_ns, process_time_ns, thread_time_ns};
