//! The `tprof-vmm` command: arguments and terminal only.

mod analyze;
mod doctor;
mod guest;
mod monitor;
mod terminal;
mod values;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use tprof_runner::{engine, status};

const EXAMPLES: &str = "\
Examples:
  tprof-vmm --profile cycles                     profile the built-in demo guest
  tprof-vmm --kernel bzImage --profile cycles    profile a kernel's boot
  tprof-vmm --kernel bzImage --cpus 2 -- dd if=/dev/zero of=/dev/null bs=1M count=2000
                                                 profile one of this machine's programs in it
  tprof-vmm analyze --by symbol,cpu              look at the last profile again";

/// Profiles a guest kernel from outside, with no agent and no symbol file.
///
/// Without a subcommand it does what `monitor` does, and then prints the hottest symbols.
#[derive(Parser)]
#[command(version, args_conflicts_with_subcommands = true, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    monitor: monitor::Args,
}

#[derive(Subcommand)]
enum Command {
    /// Run a guest and record a profile
    Monitor(monitor::Args),
    /// Run a guest without profiling it
    Run(guest::Args),
    /// Report on a recorded profile
    Analyze(analyze::Args),
    /// Say what this machine can do, and how to cure what it lacks
    Doctor,
}

fn main() -> ExitCode {
    let status =
        dispatch().unwrap_or_else(|error| match error.downcast_ref::<tprof_runner::Error>() {
            Some(error) => fail(error, error.status()),
            None => fail(&format_args!("{error:#}"), status::FAILURE),
        });
    ExitCode::from(status)
}

fn fail(error: &dyn std::fmt::Display, status: u8) -> u8 {
    terminal::say(&error.to_string());
    status
}

fn dispatch() -> anyhow::Result<u8> {
    if engine::is_wanted() {
        return Ok(engine::main().map(|()| 0)?);
    }
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => {
            _ = error.print();
            return Ok(if error.use_stderr() { status::FAILURE } else { 0 });
        }
    };
    match cli.command {
        None => monitor::run(cli.monitor, monitor::Report::Top),
        Some(Command::Monitor(args)) => monitor::run(args, monitor::Report::Summary),
        Some(Command::Run(args)) => guest::run(&args.into_options()?, &mut guest::Notices),
        Some(Command::Analyze(args)) => analyze::run(args).map(|()| 0),
        Some(Command::Doctor) => doctor::run(),
    }
}
