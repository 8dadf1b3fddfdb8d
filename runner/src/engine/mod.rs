//! The half of a run that needs KVM: the machine and its sampler.

mod client;
mod insight;
mod scribe;
mod watch;

use std::fs::File;
use std::io::{self, BufReader};
use std::sync::{Arc, mpsc};
use std::thread;

use tprof_emulated_host::inside;
use tprof_machine::{Cpu, Machine};
use tprof_sampler::{Output, Sampler};

use self::client::{Client, Reporter};
use self::insight::Insight;
use self::watch::Watch;
use crate::disk;
use crate::link::{self, Ending, Init, Job, Report};
use crate::window::Cue;

const STALE: &str = "the engine is of another build than tprof-vmm; run tools/setup --arm";

/// Whether this process is the first one of the emulated host. If so, call [`main`].
pub fn is_wanted() -> bool {
    inside::is_inside()
}

/// Runs the job that the emulated host was started for.
pub fn main() -> io::Result<()> {
    let (port, job) = inside::enter()?;
    let stale = |_| io::Error::other(format!("{STALE} {}", link::RELEASE));
    let (mut parsed, has_scratch): (Job, Vec<bool>) = postcard::from_bytes(&job).map_err(stale)?;
    drop(job);
    parsed.machine.disks = disk::assemble(&has_scratch, inside::open_disk)?;
    serve(parsed, port)?;
    // The supervisor ends the host once it has read all; going first could lose the last words.
    loop {
        thread::park();
    }
}

/// Runs `job`, taking orders from `link` and reporting to it.
pub(crate) fn serve(job: Job, link: File) -> io::Result<()> {
    let reporter = Arc::new(Reporter::new(link.try_clone()?));
    let ending = run(job, link, &reporter).map_err(|error| error.to_string());
    reporter.send(&Report::Ended(ending));
    Ok(())
}

fn run(
    job: Job,
    orders: File,
    reporter: &Arc<Reporter>,
) -> Result<Ending, Box<dyn std::error::Error>> {
    let Job { machine: config, init, briefing, sampling, window } = job;
    let (machine, cpus) = (Machine::new(&config)?, config.cpus);
    drop(config);
    let ram = machine.ram().clone();
    let insight = Insight::new(briefing, reporter);
    let sampler =
        sampling.map(|it| Sampler::new(it, Arc::clone(insight.guest()), cpus, machine.clock_hz()));
    let client = Arc::new(Client::new(
        init,
        window,
        machine.handle(),
        insight,
        sampler.transpose()?,
        reporter,
    ));

    let listener = Arc::clone(&client);
    thread::Builder::new().name("orders".into()).spawn(move || {
        let mut orders = BufReader::new(orders);
        while let Ok(order) = link::receive(&mut orders) {
            listener.obey(order);
        }
        listener.insight.give_up();
        listener.obey(link::Order::Stop);
    })?;

    reporter.send(&Report::Started);
    if init != Init::PowerOff {
        reporter.send(&Report::WantInput);
    }
    let watch = |index, cpu: &Cpu| Watch::new(index, cpu, &client);
    let end = match &client.sampler {
        None => machine.run(&*client, watch)?,
        Some(sampler) => thread::scope(|scope| {
            let (running, done) = mpsc::channel();
            let drain = move || sampler.drain(&done, |output| reporter.send(&report(output)));
            let drain = thread::Builder::new().name("drain".into()).spawn_scoped(scope, drain)?;
            client.cue(Cue::GuestStarted);
            let end = machine.run(&*client, watch);
            client.cue(Cue::Stop);
            drop(running);
            drain.thread().unpark();
            end.map_err(Box::<dyn std::error::Error>::from)
        })?,
    };

    for (cpu, used) in end.pmu.iter().enumerate() {
        reporter.send(&Report::Notice(format!("vCPU {cpu}: {used}")));
    }

    let init = client.progress();
    let panicked = if init.finished { None } else { client.insight.has_panicked(&end.cpus, &ram) };
    let pmu_accesses = end.pmu.iter().map(|used| used.accesses).sum();
    Ok(Ending { stop: end.stop, panicked, init, pmu_accesses })
}

fn report(output: Output) -> Report {
    match output {
        Output::Batch(batch) => Report::Batch(batch.to_bytes().into()),
        Output::Notice(text) => Report::Notice(text),
    }
}
