//! `tprof-vmm monitor`, and `tprof-vmm` by itself.

use std::num::NonZeroU64;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use tprof_analyzer::{Counts, Format, Profile};
use tprof_files::{stderr, stdout};
use tprof_profile::Sample;
use tprof_runner::{Update, Watcher};
use tprof_sampler::MAX_PERIOD;

use crate::analyze::print_top;
use crate::attach::MethodArg;
use crate::sampling::SamplingArgs;
use crate::{guest, perf_habits, terminal};

#[derive(clap::Args)]
#[group(id = "monitor")]
pub struct Args {
    /// The profile to write; an existing one becomes FILE.old
    #[arg(short, long, value_name = "FILE", default_value = "tprof.out")]
    output: PathBuf,
    /// Stop recording when the profile reaches this size
    #[arg(long, value_name = "SIZE", value_parser = crate::values::size)]
    max_size: Option<u64>,
    /// Print no report
    #[arg(short, long)]
    quiet: bool,
    #[command(flatten)]
    sampling: SamplingArgs,
    /// How a vCPU is read; bpf needs root and a command
    #[arg(long, value_enum, default_value = "auto", help_heading = "Sampling")]
    method: MethodArg,
    #[command(flatten)]
    guest: guest::Args,
    /// The period of each event that has none of its own
    #[arg(short = 'c', long = "count", value_name = "PERIOD", conflicts_with = "rate")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=MAX_PERIOD))]
    #[arg(help_heading = perf_habits::HEADING)]
    period: Option<u64>,
}

/// What follows a recording.
#[derive(Clone, Copy)]
pub enum Report {
    /// The hottest symbols.
    Top,
    /// One line.
    Summary,
}

/// Refuses to record to a file whose ending is that of an export.
pub fn check_name(output: &Path) -> Result<()> {
    // `gmon.out` is also what profilers customarily call their recording.
    let is_export = Format::of_file(output).is_some_and(|format| format != Format::Gmon);
    if output.extension().is_some() && is_export {
        let output = output.display();
        bail!("-o names the profile; record without it, then run: tprof-vmm analyze -o {output}");
    }
    Ok(())
}

/// Records a profile, and returns the exit status.
pub fn run(args: Args, report: Report) -> Result<u8> {
    check_name(&args.output)?;
    let mut options = args.guest.into_options()?;
    let mut recording = args.sampling.recording()?;
    args.method.apply(&mut recording)?;
    if let Some(period) = args.period.and_then(NonZeroU64::new) {
        recording.settings.set_default_period(period);
    }
    (recording.path, recording.max_size) = (Some(args.output.clone()), args.max_size);
    options.recording = Some(recording);
    let (report, has_command) =
        ((!args.quiet).then_some(report), !options.payload.command.is_empty());
    with_report(&args.output, report, has_command, |watcher| guest::run(&options, watcher))
}

/// Follows `record`, which writes to `output`, and then prints the `report`.
pub fn with_report(
    output: &Path,
    report: Option<Report>,
    has_command: bool,
    record: impl FnOnce(&mut dyn Watcher) -> Result<u8>,
) -> Result<u8> {
    let mut output = output.display().to_string();
    // The report is made from a copy, since the file may be one that cannot be read back.
    let (mut profile, mut samples) = (None::<Profile>, 0);
    let mut counts = Counts::default();
    let status = record(&mut |update: Update<'_>| {
        guest::show_and_count(update, &mut counts);
        if let Update::ProfileRedirected(path) = update {
            output = path.display().to_string();
        } else if let Update::Recorded(batch) = update {
            samples += batch.samples.iter().map(Sample::weight).sum::<u64>();
            if let Err(error) = profile.get_or_insert_default().add(batch.clone()) {
                terminal::say(&error.to_string());
            }
        }
    })?;
    let Some((profile, report)) = profile.zip(report) else { return Ok(status) };
    match report {
        Report::Summary if samples == 1 => terminal::say(&format!("1 sample is in {output}")),
        Report::Summary => terminal::say(&format!("{samples} samples are in {output}")),
        Report::Top if !has_command => print_top(&profile, &mut stdout())?,
        // Standard output is the command's alone.
        Report::Top => print_top(&profile, &mut stderr())?,
    }
    Ok(status)
}
