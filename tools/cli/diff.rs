//! `tprof-vmm diff`.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tprof_analyzer::{Comparison, Format, GrowthLimit, Profile};

use crate::report::{check_output, printable_path, read_profile, with_damage, write_report};
use crate::terminal;
use crate::values::one_of;
use crate::view::ViewArgs;

/// The exit status if an event grew by more than `--fail-above`.
const GREW: u8 = 1;

/// The arguments of `diff`.
#[derive(clap::Args)]
pub struct Args {
    /// The profile from before the change
    old: PathBuf,
    /// The profile from after it
    new: PathBuf,
    /// Exit with 1 if an event's total grew by more than this, and beyond noise. The table is then
    /// a short verdict in Markdown, and OUT may end in .md
    #[arg(long, value_name = "PERCENT")]
    fail_above: Option<GrowthLimit>,
    /// The form of the report [default: by OUT's ending, else table]
    #[arg(long, value_parser = one_of(Comparison::FORMATS, Format::name))]
    format: Option<Format>,
    /// Write to this file, not to standard output (.txt, .json, .csv or .svg)
    #[arg(short, long, value_name = "OUT")]
    output: Option<PathBuf>,
    #[command(flatten)]
    view: ViewArgs,
}

/// Writes the comparison that `args` ask for, and returns the exit status.
pub fn run(args: Args) -> Result<u8> {
    let format = args.format()?;
    let output = args.output.as_deref();
    args.view.check(format)?;
    check_output(output, &[&args.old, &args.new], &[])?;

    let (old, new, view) = (args.open(&args.old)?, args.open(&args.new)?, args.view.view());
    let comparison = Comparison::new(&old, &new, &view);
    let verdict = args.fail_above.map(|limit| comparison.judge(limit)).transpose()?;
    write_report(output, |out| match &verdict {
        Some(verdict) => verdict.write(format, out),
        None => comparison.write(format, out),
    })?;
    if format != Format::Table {
        comparison.warnings().iter().for_each(|warning| terminal::say(warning));
    }
    let Some(verdict) = verdict else { return Ok(0) };
    // A job's log should say why the job failed, wherever the report went.
    if format != Format::Table || output.is_some() {
        terminal::say(&verdict.summary());
    }
    Ok(if verdict.passes() { 0 } else { GREW })
}

impl Args {
    fn format(&self) -> Result<Format> {
        let (None, Some(path)) = (self.format, &self.output) else {
            return Ok(self.format.unwrap_or(Format::Table));
        };
        if self.fail_above.is_some() && path.extension() == Some(OsStr::new("md")) {
            return Ok(Format::Table);
        }
        Format::of_file(path).filter(|it| Comparison::FORMATS.contains(it)).with_context(|| {
            let path = printable_path(path);
            format!("no format of diff ends like {path}; use .txt, .json, .csv or .svg, or with --fail-above .md")
        })
    }

    fn open(&self, path: &Path) -> Result<Profile> {
        let profile = read_profile(path, self.view.time().unwrap_or_default())?;
        let has_events = profile.check_events(&self.view.view().filter.events);
        with_damage(profile.damage(), has_events.map_err(Into::into))
            .with_context(|| printable_path(path))?;
        Ok(profile)
    }
}
