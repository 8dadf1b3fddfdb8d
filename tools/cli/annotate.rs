//! `tprof-vmm annotate`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use tprof_analyzer::{Annotation, Profile, TimeRange};
use tprof_runner::Stream;

use crate::perf_habits;
use crate::report::{printable_path, read_profile, with_damage, write_report};
use crate::terminal::wants_colour;

const EXAMPLES: &str = "\
Examples:
  tprof-vmm annotate read_zero                      from the last profile
  tprof-vmm annotate --hot                          the hottest code of all
  tprof-vmm annotate read_zero --symbols vmlinux    with source lines";

/// The arguments of `annotate`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The function, as `analyze` names it
    #[arg(required_unless_present = "hot")]
    symbol: Option<String>,
    /// The profile
    #[arg(default_value = "tprof.out")]
    file: PathBuf,
    /// List only the hot instructions; without SYMBOL, those of the hottest function
    #[arg(long)]
    hot: bool,
    /// Add names and lines from a vmlinux, a program, a System.map, nm or kallsyms text, or a
    /// folder of them
    #[arg(long, aliases = ["vmlinux", "kallsyms"], value_name = "PATH")]
    symbols: Vec<PathBuf>,
    /// Read source in this folder too, as in the working directory; also finds a tree that has moved
    #[arg(long, value_name = "DIR")]
    source_dir: Vec<PathBuf>,
    /// The profile, in place of FILE
    #[arg(short, long, value_name = "FILE", conflicts_with = "file")]
    #[arg(help_heading = perf_habits::HEADING)]
    input: Option<PathBuf>,
}

/// Lists the function that `args` ask for.
pub fn run(args: Args) -> Result<()> {
    let mut profile =
        read_profile(args.input.as_ref().unwrap_or(&args.file), TimeRange::default())?;
    with_damage(profile.damage(), list(&mut profile, &args))
}

fn list(profile: &mut Profile, args: &Args) -> Result<()> {
    profile.add_symbols(&args.symbols)?;
    let symbol = args.symbol.as_deref().or_else(|| Annotation::hottest_function(profile));
    let symbol = symbol.context("the profile has no samples in a function that has a name")?;
    let mut annotation = Annotation::new(profile, symbol, &args.symbols)?;
    if args.hot {
        annotation.keep_only_hot();
    }
    for folder in &args.source_dir {
        let context = || format!("cannot read source in {}", printable_path(folder));
        annotation.add_source_folder(folder).with_context(context)?;
    }
    write_report(None, |out| annotation.write(wants_colour(Stream::Stdout), out))
}
