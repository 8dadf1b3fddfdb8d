//! The guests that tprof-vmm brings along, and its initramfs packer.

#![forbid(unsafe_code)]

pub mod copy_out;
mod error;
mod finder;
pub mod initramfs;
mod libraries;
pub mod modules;
mod needs;
pub mod payload;
pub mod protocol;
mod rooted;
mod search_path;
pub mod sharing;
pub mod storage;
pub mod target;

/// The demo guest, a bare-metal ELF. For about two seconds, with interrupts off, it spends 50% of
/// its time in `verify_checksum`, 30% in `lookup_route`, 15% in `parse_headers` and 5% in
/// `update_counters`. It is for our own architecture, and on x86 needs the TSC's rate in
/// CPUID leaf 0x40000010.
pub const DEMO: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/demo"));

/// Two bare-metal ELFs for our own architecture, each with the instructions that its function
/// `known_loop` runs: one short enough to be stepped, and one long enough for a hardware counter.
pub const KNOWN_LOOPS: [(&[u8], u64); 2] = [
    (include_bytes!(concat!(env!("OUT_DIR"), "/short_loop")), 2003),
    (include_bytes!(concat!(env!("OUT_DIR"), "/long_loop")), 1_000_000_003),
];

/// The example PMU driver for our own architecture. It needs a model with `clock=exact`.
pub const EXAMPLE_DRIVER: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/driver"));

/// Where a packed payload has the built-in init: the value for the kernel's `rdinit=`.
pub const INIT_PATH: &str = "/.tprof/init";

/// Reads `contents` as a program, a library and a loader's cache, for the `image` fuzz target.
#[cfg(fuzzing)]
pub fn fuzz_program(contents: &[u8]) {
    needs::Needs::of(contents);
    libraries::fuzz(contents);
}
