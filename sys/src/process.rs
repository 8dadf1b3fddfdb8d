//! Another process, as `/proc` shows it. Nothing here can change that process.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use zerocopy::IntoBytes;

/// `KVM_RUN` of `<linux/kvm.h>`.
const KVM_RUN: u64 = 0xae80;

/// A process whose memory may be read. Opening it takes the right to trace it.
#[derive(Debug)]
pub struct Process {
    id: u32,
    handle: OwnedFd,
    memory: File,
    pagemap: File,
}

/// A line of `/proc/PID/maps`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProcessMapping {
    /// Its addresses.
    pub range: Range<u64>,
    /// Whether it can be read and written.
    pub is_data: bool,
    /// Whether it can be run.
    pub is_code: bool,
    /// Where in the file its first byte is.
    pub offset: u64,
    /// The file, or the kernel's name for it. Empty if it is anonymous.
    pub path: String,
}

impl ProcessMapping {
    fn parse(line: &str) -> Option<Self> {
        let hex = |text| u64::from_str_radix(text, 16).ok();
        let mut fields = line.splitn(6, ' ');
        let ((start, end), rights) = (fields.next()?.split_once('-')?, fields.next()?);
        Some(Self {
            range: hex(start)?..hex(end)?,
            is_data: rights.starts_with("rw"),
            is_code: rights.contains('x'),
            offset: hex(fields.next()?)?,
            path: fields.nth(2).unwrap_or_default().trim_start().to_owned(),
        })
    }
}

/// The numbers that name the entries of a folder of `/proc`, ascending.
pub fn numbered_entries(folder: &str) -> io::Result<Vec<u32>> {
    let names = fs::read_dir(folder)?.flatten().map(|entry| entry.file_name());
    let mut numbers: Vec<_> = names.filter_map(|name| name.to_str()?.parse().ok()).collect();
    numbers.sort_unstable();
    Ok(numbers)
}

impl Process {
    /// Opens the process with this `id`.
    pub fn open(id: u32) -> io::Result<Self> {
        let pid = Pid::from_raw(id.cast_signed()).ok_or(io::ErrorKind::NotFound)?;
        Ok(Self {
            id,
            handle: pidfd_open(pid, PidfdFlags::empty())?,
            memory: File::open(format!("/proc/{id}/mem"))?,
            pagemap: File::open(format!("/proc/{id}/pagemap"))?,
        })
    }

    /// The size of the host's pages.
    pub fn page_size() -> u64 {
        rustix::param::page_size() as u64
    }

    /// Fills `into` from `address`. This makes the kernel bring in any page that is not present.
    pub fn read(&self, address: u64, into: &mut [u8]) -> io::Result<()> {
        self.memory.read_exact_at(into, address)
    }

    /// A bit for each of the 64 pages from number `first` on, which is set if it is in RAM.
    pub fn present_pages(&self, first: u64) -> u64 {
        let mut entries = [0_u64; 64];
        _ = self.pagemap.read_at(entries.as_mut_bytes(), first.saturating_mul(8));
        entries.iter().rev().fold(0, |bits, entry| bits << 1 | entry >> 63)
    }

    /// Its mappings, ascending.
    pub fn mappings(&self) -> io::Result<Vec<ProcessMapping>> {
        let text = fs::read(format!("/proc/{}/maps", self.id))?;
        Ok(String::from_utf8_lossy(&text).lines().filter_map(ProcessMapping::parse).collect())
    }

    /// Where we find the file that is mapped, in whatever container the process is.
    pub fn path_of(&self, mapping: &ProcessMapping) -> PathBuf {
        format!("/proc/{}/root{}", self.id, mapping.path).into()
    }

    /// A copy of one of its descriptors.
    pub fn borrow(&self, descriptor: u32) -> io::Result<OwnedFd> {
        Ok(pidfd_getfd(&self.handle, descriptor.cast_signed(), PidfdGetfdFlags::empty())?)
    }

    /// Whether it has exited.
    pub fn has_ended(&self) -> bool {
        let mut state = [PollFd::new(&self.handle, PollFlags::IN)];
        poll(&mut state, Some(&Timespec::default())) == Ok(1)
    }

    /// The ids of its threads.
    pub fn thread_ids(&self) -> io::Result<Vec<u32>> {
        numbered_entries(&format!("/proc/{}/task", self.id))
    }

    /// Opens one of its threads.
    pub fn thread(&self, id: u32) -> io::Result<Thread> {
        let open = |name| File::open(format!("/proc/{}/task/{id}/{name}", self.id));
        Ok(Thread { id, stat: open("stat")?, times: open("schedstat")?, call: open("syscall")? })
    }
}

/// A thread of a [`Process`]. Once it has gone, its methods give `None`, whoever gets its id.
#[derive(Debug)]
pub struct Thread {
    /// Its id.
    pub id: u32,
    stat: File,
    times: File,
    call: File,
}

/// What the scheduler is doing with a thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ThreadState {
    /// It has a core, or waits for one.
    Runnable,
    /// It is blocked.
    Asleep,
    /// A signal or a debugger has stopped it.
    Stopped,
}

fn with_text<T>(file: &File, parse: impl FnOnce(&str) -> Option<T>) -> Option<T> {
    let mut bytes = [0; 128];
    let length = file.read_at(&mut bytes, 0).ok()?;
    parse(&String::from_utf8_lossy(&bytes[..length]))
}

/// The numbers in a thread's `schedstat` (Documentation/scheduler/sched-stats.rst): its nanoseconds
/// on a core, those of waiting for one, and how often it was given one.
pub fn read_schedstat(file: &File) -> Option<[u64; 3]> {
    with_text(file, |text| {
        let mut numbers = text.split_whitespace().map(|it| it.parse().ok());
        Some([numbers.next()??, numbers.next()??, numbers.next()??])
    })
}

/// The descriptor that a system call with this number and these first arguments runs, if it is
/// `KVM_RUN`.
pub(crate) fn vcpu_run_by([number, descriptor, request]: [u64; 3]) -> Option<u32> {
    let is_run = number.cast_signed() == libc::SYS_ioctl && request & 0xffff_ffff == KVM_RUN;
    is_run.then(|| descriptor.try_into().ok())?
}

impl Thread {
    /// Its state now.
    pub fn state(&self) -> Option<ThreadState> {
        with_text(&self.stat, |text| match text.rsplit_once(") ")?.1.chars().next()? {
            'R' => Some(ThreadState::Runnable),
            'T' | 't' => Some(ThreadState::Stopped),
            'X' | 'Z' => None,
            _ => Some(ThreadState::Asleep),
        })
    }

    /// Whether the kernel has made it for work of its own. It then shows the registers of the thread
    /// whose system call did that, which for KVM's worker is a `KVM_RUN`.
    pub fn is_kernels(&self) -> bool {
        const PF_USER_WORKER: u32 = 0x4000;
        let flags = |text: &str| text.rsplit_once(") ")?.1.split(' ').nth(6)?.parse::<u32>().ok();
        with_text(&self.stat, flags).is_some_and(|it| it & PF_USER_WORKER != 0)
    }

    /// See [`read_schedstat`]. While it has a core, the first lags by up to a tick.
    pub fn times(&self) -> Option<[u64; 3]> {
        read_schedstat(&self.times)
    }

    /// The descriptor of the vCPU in whose `KVM_RUN` it sleeps, if it does.
    pub fn halted_vcpu(&self) -> Option<u32> {
        with_text(&self.call, |text| {
            let (number, arguments) = text.split_once(" 0x")?;
            let mut arguments = arguments.split(" 0x").map(|it| u64::from_str_radix(it, 16).ok());
            vcpu_run_by([number.parse().ok()?, arguments.next()??, arguments.next()??])
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_pages_that_were_touched_are_present() {
        let (own, page) = (Process::open(std::process::id()).unwrap(), Process::page_size());
        let mut bytes = vec![0_u8; 256 << 20];
        bytes[128 << 20] = 42;
        let start = std::hint::black_box(&bytes).as_ptr() as u64;
        let (touched, untouched) = (start + (128 << 20), start + (64 << 20));
        assert_eq!([touched, untouched].map(|it| own.present_pages(it / page) & 1), [1, 0]);
        let mut byte = [0];
        own.read(touched, &mut byte).unwrap();
        assert_eq!(byte, [42]);
        assert!(own.mappings().unwrap().iter().any(|it| it.is_data && it.range.contains(&start)));
    }

    #[test]
    fn a_mappings_path_keeps_its_spaces() {
        let line = "7f00-8f00 r-xp 00026000 fe:00 1234      /opt/my vmm (deleted)";
        let ProcessMapping { range, offset, path, is_code, .. } =
            ProcessMapping::parse(line).unwrap();
        assert_eq!((range, offset, is_code), (0x7f00..0x8f00, 0x26000, true));
        assert_eq!(path, "/opt/my vmm (deleted)");
    }
}
