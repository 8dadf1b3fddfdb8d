//! BPF maps and programs: bpf(2). Each lives only as long as our descriptors of it.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use zerocopy::{Immutable, IntoBytes};

use crate::PerfEvent;

// From <linux/bpf.h>.
const MAP_CREATE: u32 = 0;
const MAP_LOOKUP_ELEM: u32 = 1;
const MAP_UPDATE_ELEM: u32 = 2;
const PROG_LOAD: u32 = 5;
const PROG_TEST_RUN: u32 = 10;
const LINK_CREATE: u32 = 28;
const MAP_TYPE_ARRAY: u32 = 2;
const MAP_TYPE_PERF_EVENT_ARRAY: u32 = 4;
const ATTACH_PERF_EVENT: u32 = 41;

const LOG_BYTES: u32 = 1 << 20;

/// A `union bpf_attr`, in words. Two 32-bit members share one, the first in its low half.
type Attributes = [u64; 12];

fn pair(low: u32, high: u32) -> u64 {
    u64::from(low) | u64::from(high) << 32
}

fn number(descriptor: impl AsFd) -> u32 {
    descriptor.as_fd().as_raw_fd().cast_unsigned()
}

/// # Safety
/// Each pointer in `words` must be good for what `command` does with it.
unsafe fn bpf(command: u32, words: &[u64]) -> io::Result<i32> {
    let mut attributes = Attributes::default();
    attributes[..words.len()].copy_from_slice(words);
    // SAFETY: the attributes are live and have this size. The rest is the caller's.
    let result = unsafe {
        libc::syscall(libc::SYS_bpf, command, &raw mut attributes, size_of::<Attributes>())
    };
    i32::try_from(result).ok().filter(|&it| it >= 0).ok_or_else(io::Error::last_os_error)
}

/// # Safety
/// As for [`bpf`], and `command` must make a descriptor.
unsafe fn create(command: u32, words: &[u64]) -> io::Result<OwnedFd> {
    // SAFETY: the caller's. The descriptor is new, and nobody else owns it.
    unsafe { Ok(OwnedFd::from_raw_fd(bpf(command, words)?)) }
}

/// A `struct bpf_insn`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, IntoBytes, Immutable)]
#[repr(C)]
pub struct Instruction {
    /// The operation.
    pub code: u8,
    /// The destination, and above it the source.
    pub registers: u8,
    /// Of an address, or of a jump.
    pub offset: i16,
    /// The constant operand.
    pub constant: i32,
}

/// An array that programs share with us.
#[derive(Debug)]
pub struct Map {
    descriptor: OwnedFd,
    value_size: usize,
}

impl Map {
    /// `length` values of `value_size` bytes, all zero.
    pub fn array(length: u32, value_size: usize) -> io::Result<Self> {
        Self::new(MAP_TYPE_ARRAY, length, value_size)
    }

    /// The events through which programs send their output, by index. They are taken out again
    /// when this is dropped.
    pub fn of_events(events: &[&PerfEvent]) -> io::Result<Self> {
        let length = events.len().try_into().map_err(io::Error::other)?;
        let map = Self::new(MAP_TYPE_PERF_EVENT_ARRAY, length, size_of::<u32>())?;
        (0..).zip(events).try_for_each(|(index, it)| map.set(index, number(it).as_bytes()))?;
        Ok(map)
    }

    fn new(kind: u32, length: u32, value_size: usize) -> io::Result<Self> {
        let size = value_size.try_into().map_err(io::Error::other)?;
        // SAFETY: there is no pointer.
        let descriptor = unsafe { create(MAP_CREATE, &[pair(kind, 4), pair(size, length)]) }?;
        Ok(Self { descriptor, value_size })
    }

    /// Sets the first bytes of a value, and clears the rest.
    pub fn set(&self, index: u32, start: &[u8]) -> io::Result<()> {
        let mut value = start.to_vec();
        value.resize(self.value_size, 0);
        self.access(MAP_UPDATE_ELEM, index, &mut value)
    }

    /// Reads a value.
    pub fn get(&self, index: u32) -> io::Result<Vec<u8>> {
        let mut value = vec![0; self.value_size];
        self.access(MAP_LOOKUP_ELEM, index, &mut value).map(|()| value)
    }

    fn access(&self, command: u32, index: u32, value: &mut [u8]) -> io::Result<()> {
        let words = [number(self).into(), &raw const index as u64, value.as_mut_ptr() as u64];
        // SAFETY: the key has 4 bytes, and both callers give a value of the map's size.
        unsafe { bpf(command, &words) }.map(drop)
    }
}

impl AsFd for Map {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

/// When a program runs.
#[derive(Clone, Copy, Debug)]
pub enum ProgramKind {
    /// At each overflow of a perf event.
    PerfEvent = 7,
    /// On [`Program::run`]. Its context is the argument.
    OnRequest = 17,
}

/// A program that the kernel has verified.
#[derive(Debug)]
pub struct Program(OwnedFd);

impl Program {
    /// If the verifier refuses `code`, the error has its last words.
    pub fn load(kind: ProgramKind, code: &[Instruction]) -> io::Result<Self> {
        let length = code.len().try_into().map_err(io::Error::other)?;
        // The helpers that read memory are only for programs whose licence allows for the GPL.
        let program =
            [pair(kind as u32, length), code.as_ptr() as u64, c"Dual MIT/GPL".as_ptr() as u64];
        let name = [0, u64::from_ne_bytes(*b"tprof_vm"), b'm'.into()];
        // SAFETY: the code has this length, the licence is a C string, and the log has its size.
        let load =
            |log: [u64; 2]| unsafe { create(PROG_LOAD, &[&program[..], &log, &name].concat()) };
        load([0, 0]).map(Self).map_err(|error| {
            let mut log = vec![0_u8; LOG_BYTES as usize];
            _ = load([pair(1, LOG_BYTES), log.as_mut_ptr() as u64]);
            let log = String::from_utf8_lossy(&log);
            // The very last line has only statistics.
            match log.trim_end_matches(['\0', '\n']).lines().nth_back(1) {
                Some(reason) => io::Error::other(format!("{error}: {reason}")),
                None => error,
            }
        })
    }

    /// Runs it once, in the calling thread.
    pub fn run(&self, argument: u64) -> io::Result<()> {
        let words = [number(&self.0).into(), 0, 0, 0, 0, pair(8, 0), &raw const argument as u64];
        // SAFETY: the only pointer is to the context, which has these 8 bytes.
        unsafe { bpf(PROG_TEST_RUN, &words) }.map(drop)
    }

    /// Runs it for `event` until the result is dropped. It can ask for its `cookie`.
    pub fn attach(&self, event: &PerfEvent, cookie: u64) -> io::Result<OwnedFd> {
        let words = [pair(number(&self.0), number(event)), ATTACH_PERF_EVENT.into(), cookie];
        // SAFETY: there is no pointer.
        unsafe { create(LINK_CREATE, &words) }
    }
}
