//! `tprof-vmm annotate`.

use std::env;
use std::fs::File;
use std::io::{self, IsTerminal};
use std::path::PathBuf;

use anyhow::{Context, Result};
use tprof_analyzer::{Annotation, Profile};

const EXAMPLES: &str = "\
Examples:
  tprof-vmm annotate read_zero                      from the last profile
  tprof-vmm annotate read_zero --symbols vmlinux    with source lines";

/// The arguments of `annotate`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The function, as `analyze` names it
    symbol: String,
    /// The profile
    #[arg(default_value = "tprof.out")]
    file: PathBuf,
    /// Add names and lines from a vmlinux, a program, a System.map, nm or kallsyms text, or a
    /// folder of them
    #[arg(long, value_name = "PATH")]
    symbols: Vec<PathBuf>,
}

/// Lists the function that `args` ask for.
pub fn run(args: Args) -> Result<()> {
    let context = || format!("cannot read {}", args.file.display());
    let file = File::open(&args.file).with_context(context)?;
    let mut profile = Profile::read(file).with_context(context)?;
    profile.add_symbols(&args.symbols)?;
    let annotation = Annotation::new(&profile, &args.symbol, &args.symbols)?;
    match annotation.write(wants_colour(), &mut io::stdout().lock()) {
        // A reader that leaves early, as `head` does, has what it came for.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write the listing"),
    }
}

fn wants_colour() -> bool {
    io::stdout().is_terminal()
        && env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
        && env::var_os("TERM").is_none_or(|name| name != "dumb")
}
