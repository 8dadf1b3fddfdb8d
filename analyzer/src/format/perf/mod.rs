//! A perf.data that needs none of the guest's files, and takes no name from the reader's.
//!
//! perf names an address from the file that is mapped there, which it looks for on its own
//! machine: in its kernel map, it would use the host's symbols. So that map holds no frame, and each
//! kernel function is announced by a `KSYMBOL` record, as generated code is. User code has no such
//! record. Each user function is mapped from one of the [`PerfSymbolFiles`], or else as a file of
//! its own, whose name holds the function's.
//!
//! Only samples carry a time, so perf takes the records in the file's order. Each name is written
//! just before the first sample that needs it, and again if other code had its addresses since.

mod records;
mod spans;
mod symbol_files;

use std::io::{self, Write};

use foldhash::HashMap;
use tprof_profile::{Mode, Sample};

use self::records::{OptionalFields, Thread};
use self::spans::{AddressSpace, PerfFrame, Span};
pub use self::symbol_files::PerfSymbolFiles;
use super::export::{check_frames, outwards, timeline};
use crate::names::UNKNOWN;
use crate::{Profile, View};

/// perf's way to say that the task is unknown.
const NO_THREAD: Thread = Thread { pid: u32::MAX, tid: u32::MAX };
/// Added to the offset of a mapping that has a build id, by which perf may find the real file.
/// perf needs file offsets; a profile has link-time addresses, which would give wrong names
/// wherever the two differ. No file has a symbol this far out.
const PAST_ANY_FILE: u64 = 1 << 60;
const USUAL_CHAIN: usize = 64;
/// 8 GiB of call chains.
const MAX_FRAMES: u64 = 1 << 30;
/// Code that shares an address with other code may be named again for every frame.
const MAX_NAME_BYTES: usize = 1 << 29;
const TOO_MANY_NAMES: &str = "the names would take over 512 MiB; use --time or a filter";

pub fn write(
    profile: &Profile,
    view: &View,
    files: &PerfSymbolFiles,
    out: &mut impl Write,
) -> io::Result<()> {
    if profile.events.is_empty() {
        return Err(io::Error::other("the profile has no events, and a perf.data needs one"));
    }
    let samples = timeline(profile, view)?;
    check_frames(profile, samples.iter().map(|sample| sample.stack), MAX_FRAMES)?;
    let (frames, spans) = spans::build(profile);
    let data_addresses = samples.iter().any(|sample| sample.data_address.is_some());
    let optional = OptionalFields { chains: profile.has_call_graph(), data_addresses };
    let write_data = |out: &mut dyn Write| {
        let (kernel, processes, threads) = Default::default();
        let (frames, spans) = (&frames[..], &spans[..]);
        let mut writer = RecordWriter {
            profile,
            files,
            frames,
            spans,
            kernel,
            processes,
            threads,
            out,
            bytes: 0,
            name_bytes: 0,
        };
        writer.put(&records::kernel_map())?;
        samples.iter().try_for_each(|sample| writer.sample(sample, optional))?;
        writer.put(&records::finished_round()).map(|()| writer.bytes)
    };

    // The header holds the size of the records, and `out` cannot seek: a dry run measures them.
    let data_bytes = write_data(&mut io::sink())?;
    let cpus = profile.run.as_ref().map_or(1, |run| run.cpus);
    let [head, tail] =
        records::header_and_features(&profile.events, profile.arch(), cpus, optional, data_bytes);
    out.write_all(&head)?;
    write_data(out)?;
    out.write_all(&tail)
}

/// Writes records, and tracks what perf will have learned from them.
struct RecordWriter<'a> {
    profile: &'a Profile,
    files: &'a PerfSymbolFiles,
    frames: &'a [PerfFrame],
    spans: &'a [Span<'a>],
    kernel: AddressSpace,
    processes: HashMap<u32, AddressSpace>,
    /// By tid.
    threads: HashMap<u32, KnownThread<'a>>,
    out: &'a mut dyn Write,
    bytes: u64,
    /// Those of `bytes` that name code.
    name_bytes: usize,
}

struct KnownThread<'a> {
    /// The process whose mappings it has. perf keeps the first, even if the tid is used again.
    process: u32,
    comm: Option<&'a str>,
}

impl RecordWriter<'_> {
    fn sample(&mut self, sample: &Sample, optional: OptionalFields) -> io::Result<()> {
        let (profile, frames) = (self.profile, self.frames);
        let (thread, process) = self.announce_thread(sample)?;
        let mut chain = Vec::with_capacity(USUAL_CHAIN);
        let mut mode = None;
        for frame in outwards(profile, sample.stack).map(|stack| frames[stack.frame as usize]) {
            match frame.mode {
                Mode::Kernel => self.announce_kernel(frame.span)?,
                Mode::User => self.announce_user(frame.span, thread, process)?,
                _ => {}
            }
            if mode.replace(frame.mode) != Some(frame.mode) {
                chain.push(records::context(frame.mode));
            }
            chain.push(frame.address);
        }
        let leaf = frames[profile.stacks[sample.stack as usize].frame as usize];
        let leaf = (leaf.mode, leaf.address);
        let period = profile.events[sample.event as usize].period.saturating_mul(sample.span());
        self.put(&records::sample(sample, thread, leaf, period, &chain, optional))
    }

    /// Returns the sample's thread, and the process that perf has it in.
    fn announce_thread(&mut self, sample: &Sample) -> io::Result<(Thread, u32)> {
        let task = sample.task.map(|task| &self.profile.tasks[task as usize]);
        let thread = task.map_or(NO_THREAD, |task| Thread { pid: task.pid, tid: task.tid });
        let comm = task.map(|task| &*task.comm).filter(|comm| !comm.is_empty()).unwrap_or(UNKNOWN);

        let unnamed = |process| KnownThread { process, comm: None };
        let leader = self.threads.entry(thread.pid).or_insert(unnamed(thread.pid)).process;
        let known = self.threads.entry(thread.tid).or_insert(unnamed(leader));
        let process = known.process;
        if known.comm.replace(comm) != Some(comm) {
            self.put(&records::comm(thread, comm))?;
        }
        Ok((thread, process))
    }

    fn announce_kernel(&mut self, span: usize) -> io::Result<()> {
        let spans = self.spans;
        let Some(displaced) = self.kernel.insert(spans, span) else { return Ok(()) };
        for old in displaced.into_iter().map(|old| &spans[old]).filter(|old| old.name.is_some()) {
            self.put_name(&records::ksymbol(&old.range, None))?;
        }
        match &spans[span] {
            Span { name: None, .. } => Ok(()),
            Span { range, name, .. } => self.put_name(&records::ksymbol(range, *name)),
        }
    }

    fn announce_user(&mut self, span: usize, thread: Thread, process: u32) -> io::Result<()> {
        if self.processes.entry(process).or_default().insert(self.spans, span).is_none() {
            return Ok(());
        }
        let Span { range, mapping, name } = &self.spans[span];
        let mapping = mapping.map(|number| self.profile.mappings[number as usize]);
        let object = mapping.map(|it| &self.profile.objects[it.object as usize]);
        let linked_at = range.start.wrapping_sub(mapping.map_or(0, |it| it.bias));
        if let (Some(_), Some(file)) = (name, mapping.and_then(|it| self.files.path(it.object))) {
            return self.put_name(&records::mmap(thread, range, linked_at, file, &[]));
        }
        // The prefix keeps perf from the reader's own file of that path, vDSO or JIT map.
        let file = format!("guest:{}", object.map_or(UNKNOWN, |it| &it.name));
        self.put_name(&match (name, object) {
            // With a build id, perf would read the object's debug file once for each function.
            (Some(name), _) => {
                records::mmap(thread, range, linked_at, &format!("{file}:{name}"), &[])
            }
            (None, Some(object)) if !object.build_id.is_empty() => {
                records::mmap(thread, range, linked_at | PAST_ANY_FILE, &file, &object.build_id)
            }
            (None, _) => records::mmap(thread, range, linked_at, &file, &[]),
        })
    }

    fn put_name(&mut self, record: &[u8]) -> io::Result<()> {
        self.name_bytes += record.len();
        if self.name_bytes > MAX_NAME_BYTES {
            return Err(io::Error::other(TOO_MANY_NAMES));
        }
        self.put(record)
    }

    fn put(&mut self, record: &[u8]) -> io::Result<()> {
        self.bytes += record.len() as u64;
        self.out.write_all(record)
    }
}
