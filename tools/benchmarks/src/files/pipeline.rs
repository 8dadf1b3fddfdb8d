//! A recording without a guest. Three threads do what a vCPU, the drain thread and the supervisor
//! do in a run, with the same rings, drain, encoding and writer.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::thread;

use anyhow::{Result, anyhow};
use tprof_introspect::os::GuestOs;
use tprof_profile::{Batch, End, Writer};
use tprof_sampler::{DEFAULT_RATE, Description, Event, Feed, Guest, Output, Sampler, Settings};

use super::workload::{self, TEXT};

const CLOCK_HZ: u64 = 1_000_000_000;

/// Writes a profile of what `produce` sends to the vCPUs' rings. Gives its result, and the number
/// of samples that reached the file.
pub fn record<T>(
    path: &Path,
    cpus: u8,
    produce: impl FnOnce(&mut [Feed]) -> T,
) -> Result<(T, usize)> {
    let settings = Settings::new(Event::parse_list("cpu-clock")?, DEFAULT_RATE)?;
    let guest = Arc::new(Guest::new(Description::new(TEXT, GuestOs::Bare, &[])));
    let sampler = &Sampler::new(settings, guest, cpus, CLOCK_HZ)?;
    let mut feeds = (0..cpus).map(|cpu| Feed::new(sampler, cpu)).collect::<io::Result<Vec<_>>>()?;
    let (engine, supervisor) = UnixStream::pair()?;
    let file = File::create(path)?;
    thread::scope(|scope| {
        let (running, done) = mpsc::channel();
        let drain = scope.spawn(move || sampler.drain(&done, |output| send(&engine, output)));
        let written = scope.spawn(move || write(supervisor, file, cpus));
        let result = produce(&mut feeds);
        drop(running);
        drain.thread().unpark();
        Ok((result, written.join().map_err(|_| anyhow!("the writer panicked"))??))
    })
}

fn send(mut link: &UnixStream, output: Output) {
    if let Output::Batch(batch) = output {
        let bytes = batch.to_bytes();
        // This fails only if the other end has, which says why.
        _ = link.write_all(&[&bytes.len().to_le_bytes()[..], &bytes].concat());
    }
}

fn write(link: UnixStream, file: File, cpus: u8) -> Result<usize> {
    let (mut link, mut writer, mut samples) = (BufReader::new(link), Writer::new(file)?, 0);
    let mut first = Batch::default();
    let run = first.run.insert(Default::default());
    (run.cpus, run.call_graph) = (cpus.into(), true);
    writer.write(&first)?;
    while !link.fill_buf()?.is_empty() {
        let mut length = [0; size_of::<usize>()];
        link.read_exact(&mut length)?;
        let mut bytes = vec![0; usize::from_le_bytes(length)];
        link.read_exact(&mut bytes)?;
        let mut batch = Batch::from_bytes(&bytes)?;
        if !batch.objects.is_empty() {
            batch.symbols.extend(workload::symbols());
        }
        writer.write(&batch)?;
        samples += batch.samples.len();
    }
    let mut last = Batch::default();
    last.end = Some(End::new(0, "the guest powered off"));
    writer.write(&last)?;
    Ok(samples)
}
