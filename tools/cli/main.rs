//! The `tprof-vmm` command: arguments and terminal only.

mod analyze;
mod annotate;
mod attach;
mod count;
mod diff;
mod doctor;
mod guest;
mod list;
mod manual;
mod monitor;
mod perf_habits;
mod report;
mod sampling;
mod status;
mod terminal;
mod top;
mod values;
mod view;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use signal_hook::consts::SIGHUP;
use tprof_files::stderr;
use tprof_runner::status::FAILURE;
use tprof_runner::{Stream, debuginfod, engine};

const EXAMPLES: &str = "\
Examples:
  tprof-vmm --profile cycles                     profile the built-in demo guest
  tprof-vmm --kernel bzImage --profile cycles    profile a kernel's boot
  tprof-vmm --kernel bzImage --cpus 2 -- dd if=/dev/zero of=/dev/null bs=1M count=2000
                                                 profile one of this machine's programs in it
  tprof-vmm attach web1 --duration 10            profile a guest that QEMU already runs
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
    #[command(after_help = "Examples:
  tprof-vmm monitor --kernel bzImage -o boot.out
  tprof-vmm monitor --kernel bzImage -e cycles:k -F 4000 -- ./benchmark")]
    #[command(visible_alias = "record")]
    Monitor(monitor::Args),
    /// Record a profile of a guest that already runs, under QEMU or another KVM VMM
    #[command(after_help = "Examples:
  tprof-vmm attach                              list this machine's guests
  sudo tprof-vmm attach web1 --duration 10
  sudo tprof-vmm attach 4242 --host-stacks -o vm.out")]
    Attach(attach::Args),
    /// Run a guest and watch its hottest symbols
    #[command(after_help = "Examples:
  tprof-vmm top -a
  tprof-vmm top --kernel bzImage --cpus 2 -k -- dd if=/dev/zero of=/dev/null
  tprof-vmm top --kernel bzImage -i 5 > snapshots.txt")]
    Top(top::Args),
    /// Run a guest and print the totals of some events
    #[command(after_help = "Examples:
  tprof-vmm count -i 0.5
  tprof-vmm count --kernel bzImage -e cycles,exits --repeat 5 -- ./benchmark")]
    #[command(visible_alias = "stat")]
    Count(count::Args),
    /// Run a guest without profiling it
    #[command(after_help = "Examples:
  tprof-vmm run --kernel bzImage --initrd initrd.img
  tprof-vmm run --kernel bzImage --pmu intel -- perf stat -e cycles true
  tprof-vmm run --kernel driver.elf --pmu amd,clock=exact --pmu-check=deny --pass-on '^PASS'")]
    Run {
        /// Show no status line
        #[arg(short, long)]
        quiet: bool,
        #[command(flatten)]
        guest: guest::Args,
    },
    /// Report on a recorded profile
    #[command(after_help = "Examples:
  tprof-vmm analyze -k --limit 10
  tprof-vmm analyze --callers vfs_read boot.out
  tprof-vmm analyze -o flame.svg")]
    #[command(visible_alias = "report")]
    Analyze(analyze::Args),
    /// Show what grew and what shrank between two profiles
    #[command(after_help = "\
Examples:
  tprof-vmm diff --limit 20 before.out after.out
  tprof-vmm diff -o change.svg before.out after.out
  tprof-vmm diff -k --fail-above 1 before.out after.out")]
    Diff(diff::Args),
    /// Show a function's instructions, each with its share of the samples
    Annotate(annotate::Args),
    /// Show the events that this machine, or a PMU model, can count, and the quirks and checks
    List(list::Args),
    /// Say what this machine can do, and how to cure what it lacks
    #[command(after_help = "Examples:
  tprof-vmm doctor || echo 'no Linux guest can run here'
  tprof-vmm doctor --self-test")]
    Doctor {
        /// Also run guests whose results are known, and print what a bug report needs
        #[arg(long)]
        self_test: bool,
    },
    /// Print the script that completes our arguments in a shell
    #[command(after_help = "Examples:
  source <(tprof-vmm completions bash)
  tprof-vmm completions fish > ~/.config/fish/completions/tprof-vmm.fish")]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Write a man page for each subcommand
    #[command(after_help = "Examples:
  tprof-vmm man ~/.local/share/man/man1")]
    Man {
        /// The folder to write them into
        #[arg(value_name = "DIR")]
        folder: PathBuf,
    },
}

fn main() -> ExitCode {
    let ended = dispatch().and_then(|status| terminal::check_input().map(|()| status));
    let ended = tprof_machine::check_violations().map_err(anyhow::Error::from).and(ended);
    let status = ended.unwrap_or_else(|error| match error.downcast_ref::<tprof_runner::Error>() {
        Some(error) => fail(error, error.status()),
        None if error.downcast_ref().is_some_and(terminal::is_hang_up) => {
            fail(&"the terminal has hung up", terminal::status_of(SIGHUP))
        }
        None => fail(&format_args!("{error:#}"), FAILURE),
    });
    ExitCode::from(status)
}

fn fail(error: &dyn std::fmt::Display, status: u8) -> u8 {
    terminal::say(&error.to_string());
    status
}

/// The help, or an error in the arguments, as it should appear on `stream`.
fn styled(message: &clap::Error, stream: Stream) -> String {
    let text = message.render();
    if terminal::wants_colour(stream) { text.ansi().to_string() } else { text.to_string() }
}

fn definition() -> clap::Command {
    perf_habits::add_flags(Cli::command())
}

fn dispatch() -> anyhow::Result<u8> {
    if engine::is_wanted() {
        return Ok(engine::main().map(|()| 0)?);
    }
    if debuginfod::is_wanted() {
        return Ok(debuginfod::main().map(|()| 0)?);
    }
    tprof_sys::reset_inherited_signals();
    terminal::survive_file_size_limit()?;
    let mut words: Vec<_> = std::env::args_os().collect();
    let matches = match perf_habits::adapt(definition(), &mut words).try_get_matches_from(words) {
        Ok(matches) => matches,
        Err(error) if error.use_stderr() => {
            _ = stderr().write_all(styled(&error, Stream::Stderr).as_bytes());
            return Ok(FAILURE);
        }
        Err(help) => {
            let printed = terminal::print(styled(&help, Stream::Stdout).as_bytes());
            return printed.map(|()| 0).context("cannot write the help");
        }
    };
    // Whatever else a subcommand's -q drops, it drops the status line.
    let flags = matches.subcommand().map_or(&matches, |(_, flags)| flags);
    if matches!(flags.try_get_one("quiet"), Ok(Some(&true))) {
        status::silence();
    }
    let cli = Cli::from_arg_matches(&matches)?;
    match cli.command {
        None => monitor::run(cli.monitor, monitor::Report::Top),
        Some(Command::Monitor(args)) => monitor::run(args, monitor::Report::Summary),
        Some(Command::Attach(args)) => attach::run(args),
        Some(Command::Top(args)) => top::run(args),
        Some(Command::Run { guest, .. }) => guest::run(&guest.into_options()?, &mut guest::show),
        Some(Command::Analyze(args)) => analyze::run(args).map(|()| 0),
        Some(Command::Diff(args)) => diff::run(args),
        Some(Command::Annotate(args)) => annotate::run(args).map(|()| 0),
        Some(Command::Count(args)) => count::run(args),
        Some(Command::List(args)) => list::run(args).map(|()| 0),
        Some(Command::Doctor { self_test }) => doctor::run(self_test),
        Some(Command::Completions { shell }) => {
            manual::completions(definition(), shell).map(|()| 0)
        }
        Some(Command::Man { folder }) => manual::pages(definition(), &folder).map(|()| 0),
    }
}
