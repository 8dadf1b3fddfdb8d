//! The half of a run that needs KVM: the machine and its sampler.

mod bpf;
mod client;
mod fuse;
mod guest_info;
mod observer;
mod pmu_journal;
mod programs;
mod reporter;
mod sampling;

use std::fs::File;
use std::io::{self, BufReader};
use std::sync::Arc;
use std::thread;

use tprof_emulated_host::inside;
use tprof_machine::{Filter, Machine, Ram, check_violations};
use tprof_sampler::{OwnVm, Sampler, Settings};
use tprof_vpmu::Choice;

use self::bpf::BpfSampler;
use self::client::Client;
use self::fuse::FuseRelay;
use self::guest_info::LazyGuestInfo;
use self::reporter::Reporter;
use self::sampling::{run_machine, run_sampled, run_with_bpf};
use crate::Confinement;
use crate::confinement::confined;
use crate::host::{shadows_page_tables, why_no_pmu_model};
use crate::link::{self, Ending, Init, Job, Report};

const STALE: &str = "the engine is of another build than tprof-vmm; install the Debian package \
    again, or run tools/setup --arm";

/// Whether this process is the first one of the emulated host. If so, call [`main`].
pub fn is_wanted() -> bool {
    inside::is_inside()
}

/// Runs the job that the emulated host was started for.
pub fn main() -> io::Result<()> {
    let ram = (inside::guest_ram() > 0).then(|| Ram::populated(inside::guest_ram()));
    let (ram, (port, payload)) = (ram.transpose().map_err(io::Error::other)?, inside::enter()?);
    let stale = || io::Error::other(format!("{STALE} {}", link::RELEASE));
    let (mut job, has_scratch) = link::payload::unpack(payload).ok_or_else(stale)?;
    job.machine.disks = link::disks::from_files(&has_scratch, inside::open_disk)?;
    serve(job, port, ram)?;
    // The supervisor ends the host once it has read all; exiting first could lose reports.
    loop {
        thread::park();
    }
}

/// Runs `job`, taking orders from `link` and reporting to it. If the guest's RAM is `populated`
/// already, it is mapped ahead too.
pub(crate) fn serve(job: Job, link: File, populated: Option<Ram>) -> io::Result<()> {
    let reporter = Arc::new(Reporter::new(link.try_clone()?));
    let ending = run(job, link, populated, &reporter).map_err(|error| error.to_string());
    reporter.send(&Report::Ended(ending));
    Ok(())
}

fn run(
    job: Job,
    orders: File,
    populated: Option<Ram>,
    reporter: &Arc<Reporter>,
) -> Result<Ending, Box<dyn std::error::Error>> {
    let Job {
        machine: mut config,
        init,
        shares_files,
        guest_info,
        mut sampling,
        search_tables,
        window,
        mut confinement,
    } = job;
    if let Some(text) = confinement.adapt_to_host() {
        reporter.send(&Report::Notice(text));
    }
    let confine = confinement != Confinement::Off;
    let own_vm = sampling.take_if(|it| it.uses_bpf).map(|it| OwnVm::new(it, search_tables));
    let own_vm = own_vm.transpose()?;
    config.confine = confine;
    config.exits_on_efer_read = sampling.as_ref().is_some_and(Settings::watches_x86_linux);
    config.is_instrumented = sampling.as_ref().is_some_and(Settings::instruments_guest);
    config.is_stepped = sampling.as_ref().is_some_and(|it| it.exact);
    config.interprets &=
        !sampling.as_ref().is_some_and(Settings::needs_host_pmu) && !shadows_page_tables();
    if let Some(why) = why_no_pmu_model(&config.pmu) {
        let text = format!("{why}; use a newer host kernel, such as the one of tools/setup");
        // A bare-metal guest may use RDMSR alone.
        if config.protocol.os().reads_counters_with_rdpmc() {
            return Err(text.into());
        }
        reporter.send(&Report::Notice(text));
    }
    let fuse = Arc::new(FuseRelay::new(reporter));
    if shares_files {
        config.file_server = Some(Arc::<FuseRelay>::clone(&fuse));
    }
    let machine = match populated {
        #[cfg(target_arch = "x86_64")]
        Some(ram) => Machine::with_ram(&config, ram)?.premap_ram()?,
        _ => Machine::new(&config)?,
    };
    let cpus = config.cpus;
    let real_cpu = match &config.pmu {
        Choice::Model(spec) if config.protocol.os().is_bare() => spec.in_real_cpu(),
        _ => None,
    };
    drop(config);
    let ram = machine.ram().clone();
    let guest_info = LazyGuestInfo::new(guest_info, shares_files, reporter);
    let sampler = sampling
        .map(|it| Sampler::new(it, Arc::clone(guest_info.guest()), cpus, machine.clock_hz()));
    let samplers = (sampler.transpose()?, own_vm.is_some().then(BpfSampler::default));
    let handle = machine.handle();
    let client = Arc::new(Client::new(init, window, handle, guest_info, samplers, fuse, reporter));

    let listener = Arc::clone(&client);
    let (listen, listening) = confined(confine.then_some(Filter::Devices), move || {
        let mut orders = BufReader::new(orders);
        while let Ok(order) = link::receive(&mut orders) {
            listener.handle(order);
        }
        listener.guest_info.cancel();
        listener.handle(link::Order::Stop);
    });
    thread::Builder::new().name("orders".into()).spawn(listen)?;
    listening.recv()??;
    if shares_files {
        let fetcher = Arc::clone(&client);
        let fetch = move || fetcher.guest_info.fetch_programs();
        let (fetch, fetching) = confined(confine.then_some(Filter::Worker), fetch);
        thread::Builder::new().name("programs".into()).spawn(fetch)?;
        fetching.recv()??;
    }

    reporter.send(&Report::Started);
    if init != Init::PowerOff {
        reporter.send(&Report::WantInput);
    }
    let end = match (&client.sampler, client.bpf.as_ref().zip(own_vm)) {
        (Some(sampler), _) => run_sampled(machine, &client, sampler, confine)?,
        (_, Some((bpf, vm))) => run_with_bpf(machine, &client, bpf, vm, confine)?,
        _ => run_machine(machine, &client)?,
    };

    for (cpu, used) in end.pmu.iter().enumerate() {
        reporter.send(&Report::Notice(format!("vCPU {cpu}: {used}")));
    }

    let init = client.progress();
    let panicked =
        if init.finished { None } else { client.guest_info.has_panicked(&end.cpus, &ram) };
    let taint = if init.finished { init.taint } else { client.guest_info.taint(&end.cpus, &ram) };
    check_violations()?;
    let pmu_accesses = end.pmu.iter().map(|used| used.accesses).sum();
    if let (0, Some(spec)) = (pmu_accesses, real_cpu) {
        let advice = "the guest never used its PMU; if its driver takes only CPUs that it knows";
        reporter.send(&Report::Notice(format!("{advice}, give --pmu {spec}")));
    }
    Ok(Ending {
        stop: end.stop,
        panicked,
        taint,
        init,
        pmu_accesses,
        disk_failure: end.disk_failure,
    })
}
