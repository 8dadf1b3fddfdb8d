//! The most that a profile may hold. The reader refuses more, and so does the writer.
//!
//! An empty record takes two bytes in a file and up to 80 in memory. The counts are low enough that
//! a flood of any one kind is refused within 1 GiB.

/// Bytes in a chunk's payload, and so in any one record.
pub const CHUNK_BYTES: usize = 4 << 20;
/// vCPUs. This is the most that KVM can be configured for.
pub const CPUS: usize = 4096;
/// Sampled events.
pub const EVENTS: usize = 64;
/// Objects.
pub const OBJECTS: usize = 1 << 16;
/// Landmarks, over all objects.
pub const LANDMARKS: usize = 1 << 16;
/// Mappings.
pub const MAPPINGS: usize = 1 << 20;
/// Symbols.
pub const SYMBOLS: usize = 1 << 21;
/// Tasks.
pub const TASKS: usize = 1 << 20;
/// Frames.
pub const FRAMES: usize = 1 << 21;
/// Stacks, counting each stack's callers.
pub const STACKS: usize = 1 << 23;
/// Frames in one stack.
pub const STACK_DEPTH: usize = 1024;
/// Strings: the names of source files and of inlined functions.
pub const STRINGS: usize = 1 << 21;
/// Source locations, over all frames.
pub const LOCATIONS: usize = 1 << 24;
/// Source locations of one frame: its function and those inlined into it.
pub const FRAME_LOCATIONS: usize = 64;
/// Versions of source files.
pub const SOURCES: usize = 1 << 18;
/// Marks in outlines, over all objects.
pub const OUTLINE_MARKS: usize = 1 << 20;
/// Stretches of machine code.
pub const CODE_RECORDS: usize = 1 << 20;
/// Bytes of machine code. A distribution's kernel has about a quarter of this in all.
pub const CODE_BYTES: usize = 64 << 20;
/// Named targets of calls and jumps, over all code.
pub const TARGETS: usize = 1 << 20;
/// Reports of the kernel's trouble.
pub const TROUBLES: usize = 256;
/// Lines of one such report.
pub const TROUBLE_LINES: usize = 64;
/// Samples, counting each record by its weight or its periods, whichever is more. A JSON number
/// holds every sum up to this exactly.
pub const SAMPLES: usize = 1 << 53;
