//! `tprof-vmm attach`, and what `top --attach` and `count --attach` share with it.

use std::fmt::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use tprof_analyzer::printable;
use tprof_runner::{AttachOptions, Attachment, Confinement, Recording, Watcher};
use tprof_sampler::{Method, Vm};

use crate::monitor::{self, Report};
use crate::sampling::SamplingArgs;
use crate::status::Status;
use crate::{guest, terminal, values};

const HEADING: &str = "A running VM";

#[derive(clap::Args)]
#[group(id = "attachment")]
pub struct Args {
    /// The VMM's pid, or the guest's name [default: list the guests]
    vm: Option<String>,
    /// The profile to write; an existing one becomes FILE.old
    #[arg(short, long, value_name = "FILE", default_value = "tprof.out")]
    output: PathBuf,
    /// Print no report
    #[arg(short, long)]
    quiet: bool,
    /// Show the vCPUs' time in the host's kernel and the VMM, above the guest's stack that caused it
    #[arg(long)]
    host_stacks: bool,
    /// Add names from an ELF, a System.map, nm or kallsyms text, or a folder of them
    #[arg(long, value_name = "PATH")]
    symbols: Vec<PathBuf>,
    /// Do not confine ourselves with a seccomp filter; for debugging
    #[arg(long)]
    no_seccomp: bool,
    /// On AMD, search for each stack pointer as on Intel, and say how often that was right
    #[arg(long, hide = true)]
    check_search: bool,
    #[command(flatten)]
    how: MethodArgs,
    #[command(flatten)]
    sampling: SamplingArgs,
}

#[derive(clap::Args)]
struct MethodArgs {
    /// Detach after this long [default: at Ctrl-C, or when the VM ends]
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds, help_heading = HEADING)]
    duration: Option<Duration>,
    /// How a vCPU is read [default: auto]
    #[arg(long, value_enum, help_heading = HEADING)]
    method: Option<MethodArg>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum MethodArg {
    /// For a running VM, BPF if it is permitted, else ptrace; for a guest that is booted, a signal
    Auto,
    /// Inside the host's kernel, without taking the vCPU out of KVM
    Bpf,
    /// By pausing the vCPU for each sample; needs no privilege over your own VM
    Ptrace,
}

/// For the subcommands that can boot a guest too.
#[derive(clap::Args)]
pub struct OptionArgs {
    /// Use a guest that already runs, by its VMM's pid or its name
    #[arg(long, value_name = "VM", help_heading = HEADING, conflicts_with_all = guest::BOOT_FLAGS)]
    attach: Option<String>,
    #[command(flatten)]
    how: MethodArgs,
}

impl MethodArg {
    /// Has a guest that is booted sampled in this way.
    pub fn apply(self, recording: &mut Recording) -> Result<()> {
        ensure!(!matches!(self, Self::Ptrace), "--method ptrace is for a running VM; leave it out");
        recording.settings.uses_bpf = matches!(self, Self::Bpf);
        Ok(())
    }
}

impl MethodArgs {
    fn options(&self, vm: String, recording: Recording) -> AttachOptions {
        let mut options = AttachOptions::new(vm, recording);
        options.duration = self.duration;
        options.method = match self.method {
            None | Some(MethodArg::Auto) => None,
            Some(MethodArg::Bpf) => Some(Method::Bpf),
            Some(MethodArg::Ptrace) => Some(Method::Ptrace),
        };
        options
    }
}

impl OptionArgs {
    pub fn is_given(&self) -> bool {
        self.attach.is_some()
    }

    /// What `--attach` makes of the `options` of a run that has a recording, if it was given. If
    /// not, that recording gets the method.
    pub fn options(&self, options: &mut tprof_runner::Options) -> Result<Option<AttachOptions>> {
        let Some((vm, recording)) = self.attach.clone().zip(options.recording.clone()) else {
            ensure!(
                self.how.duration.is_none(),
                "--duration needs --attach; for a guest that is booted, use --timeout"
            );
            if let Some((method, recording)) = self.how.method.zip(options.recording.as_mut()) {
                method.apply(recording)?;
            }
            return Ok(None);
        };
        let mut attached = self.how.options(vm, recording);
        attached.symbols.clone_from(&options.symbols);
        (attached.confinement, attached.report) = (options.confinement, options.report.clone());
        Ok(Some(attached))
    }
}

/// Opens the VM, and has our signals end the recording.
pub fn prepare(options: &AttachOptions) -> Result<Attachment> {
    // A stop could come while we hold a vCPU paused.
    tprof_sys::ignore_terminal_stops();
    let attachment = Attachment::prepare(options)?;
    terminal::forward_signals(attachment.handle())?;
    Ok(attachment)
}

/// Records, says how that ended, and returns the exit status.
pub fn record(options: &AttachOptions, watcher: &mut dyn Watcher) -> Result<u8> {
    let status = Status::start();
    let outcome = prepare(options)?.execute(&mut status.wrap(watcher));
    Ok(guest::report_outcome(&outcome?))
}

/// Returns the exit status.
pub fn run(args: Args) -> Result<u8> {
    let Some(vm) = args.vm else { return list().map(|()| 0) };
    monitor::check_name(&args.output)?;
    let mut options = args.how.options(vm, args.sampling.recording()?);
    options.recording.path = Some(args.output.clone());
    (options.host_stacks, options.checks_search, options.symbols) =
        (args.host_stacks, args.check_search, args.symbols);
    options.confinement = if args.no_seccomp { Confinement::Off } else { Confinement::Process };
    options.confinement.adapt_to_host().inspect(|notice| terminal::say(notice));
    let report = (!args.quiet).then_some(Report::Top);
    monitor::with_report(&args.output, report, false, |watcher| record(&options, watcher))
}

fn list() -> Result<()> {
    let (vms, has_hidden) = Vm::list();
    let programs: Vec<_> = vms.iter().map(|it| printable(&it.program)).collect();
    let width = programs.iter().map(|it| it.chars().count()).fold("VMM".len(), usize::max);
    let mut text = format!("{:>7}  vCPUs  {:width$}  name\n", "pid", "VMM");
    for (vm, program) in vms.iter().zip(&programs) {
        let name = printable(vm.name.as_deref().unwrap_or("-"));
        writeln!(text, "{:>7}  {:>5}  {program:width$}  {name}", vm.pid, vm.cpus())?;
    }
    match (vms.is_empty(), has_hidden) {
        (true, false) => terminal::say("no KVM guest is running"),
        (true, true) => terminal::say(
            "no KVM guest of yours is running; with sudo, other users' are listed too",
        ),
        (false, _) => terminal::print(text.as_bytes())?,
    }
    Ok(())
}
