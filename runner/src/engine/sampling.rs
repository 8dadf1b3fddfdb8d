//! Runs the machine beside the threads that its kind of sampling needs.

use std::error::Error;
use std::sync::{Arc, mpsc};
use std::thread::{self, ScopedJoinHandle};

use tprof_machine::{Cpu, Ending, Filter, Machine};
use tprof_sampler::{Output, OwnVm, Sampler};

use super::bpf::BpfSampler;
use super::client::Client;
use super::observer::VcpuObserver;
use crate::confinement::confined;
use crate::link::Report;
use crate::link::window::WindowEvent;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

pub(super) fn run_machine(machine: Machine, client: &Client) -> Result<Ending> {
    client.update_window(WindowEvent::GuestStarted);
    let end = machine.run(client, |index, cpu: &Cpu| VcpuObserver::new(index, cpu, client));
    client.update_window(WindowEvent::Stop);
    Ok(end?)
}

pub(super) fn run_sampled(
    machine: Machine,
    client: &Client,
    sampler: &Sampler,
    confine: bool,
) -> Result<Ending> {
    let filter = confine.then_some(Filter::Worker);
    thread::scope(|scope| {
        let (running, done) = mpsc::channel();
        let (drain, draining) =
            confined(filter, move || sampler.drain(&done, |it| send(client, it)));
        let drain = thread::Builder::new().name("drain".into()).spawn_scoped(scope, drain)?;
        draining.recv()??;
        let ((listing, listed), ram) = (mpsc::channel(), machine.ram().clone());
        let off_cpu = if sampler.has_off_cpu() {
            let (sample, sampling) = confined(filter, move || sampler.sample_off_cpu(ram, &listed));
            let thread = thread::Builder::new().name("off-cpu".into());
            Some((thread.spawn_scoped(scope, sample)?, sampling.recv()??).0)
        } else {
            None
        };
        let end = run_machine(machine, client);
        drop(listing);
        if let Some(thread) = off_cpu {
            thread.thread().unpark();
            join(thread);
        }
        drop(running);
        drain.thread().unpark();
        end
    })
}

pub(super) fn run_with_bpf(
    machine: Machine,
    client: &Client,
    bpf: &BpfSampler,
    vm: OwnVm,
    confine: bool,
) -> Result<Ending> {
    let parts = (vm, Arc::clone(client.guest_info.guest()), machine.ram().clone());
    let filter = confine.then_some(Filter::BpfReader);
    thread::scope(|scope| {
        let sample = || bpf.run(parts, filter, |it| send(client, it), || client.stop());
        let sampling = thread::Builder::new().name("bpf".into()).spawn_scoped(scope, sample)?;
        let end = run_machine(machine, client);
        bpf.stop();
        join(sampling)?;
        end
    })
}

fn send(client: &Client, output: Output) {
    client.reporter.send(&match output {
        Output::Batch(batch) => Report::Batch(batch.to_bytes().into()),
        Output::Notice(text) => Report::Notice(text),
    });
}

fn join<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
