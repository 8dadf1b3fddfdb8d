//! `tprof-vmm monitor`, and `tprof-vmm` by itself.

use std::path::PathBuf;

use anyhow::{Result, bail};
use tprof_analyzer::{Counts, Format, Profile};
use tprof_files::{stderr, stdout};
use tprof_profile::Sample;
use tprof_runner::{Recording, When};
use tprof_sampler::{DEFAULT_RATE, Event, MAX_RATE, Settings};

use crate::guest::Counting;
use crate::{analyze, guest, terminal};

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
    #[command(flatten)]
    guest: guest::Args,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling")]
pub struct SamplingArgs {
    /// What to sample: NAME[:u|k|uk][,SCALE|,=PERIOD]
    #[arg(short, long = "profile", value_name = "EVENT", default_value = "cycles")]
    events: Vec<String>,
    /// The samples per second that the default period aims at
    #[arg(short = 'F', value_name = "HZ", default_value_t = DEFAULT_RATE)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=MAX_RATE.into()))]
    rate: u32,
    /// Whether to record each sample's callers
    #[arg(long, value_enum, value_name = "HOW", default_value = "auto")]
    call_graph: CallGraph,
    #[command(flatten)]
    window: WindowArgs,
}

#[derive(clap::Args)]
pub struct WindowArgs {
    /// Start at boot, after some seconds, on console:REGEX or on symbol:NAME [default: with the command, or else the guest]
    #[arg(long, value_name = "WHEN")]
    start_on: Option<When>,
    /// Stop once it has booted, after some seconds, on console:REGEX or on symbol:NAME
    #[arg(long, value_name = "WHEN")]
    stop_on: Option<When>,
    /// Count cycles, instructions, branches and calls by single-stepping the guest, which is slow
    #[arg(long)]
    exact: bool,
    /// With --exact, step only inside this kernel function and its callees
    #[arg(long, value_name = "SYMBOL")]
    within: Option<String>,
}

impl WindowArgs {
    /// A recording of `events`, as the user wrote them, to no file.
    pub fn recording(&self, events: &[String], rate: u32) -> Result<Recording> {
        let lists: Result<Vec<_>, _> = events.iter().map(|it| Event::parse_list(it)).collect();
        let mut recording = Recording::new(Settings::new(lists?.concat(), rate)?);
        (recording.start_on, recording.stop_on) = (self.start_on.clone(), self.stop_on.clone());
        (recording.settings.exact, recording.settings.within) = (self.exact, self.within.clone());
        Ok(recording)
    }
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum CallGraph {
    /// By ORC, CFI or frame pointers, whichever the code has
    Auto,
    /// Only the sampled function
    None,
    /// The same without stopping the guest, and so without tasks or names of user code
    Flat,
}

impl SamplingArgs {
    /// The recording that these ask for, to no file.
    pub fn recording(&self) -> Result<Recording> {
        let mut recording = self.window.recording(&self.events, self.rate)?;
        recording.settings.call_graph = self.call_graph == CallGraph::Auto;
        recording.settings.flat = self.call_graph == CallGraph::Flat;
        Ok(recording)
    }
}

/// What follows a recording.
#[derive(Clone, Copy)]
pub enum Report {
    /// The hottest symbols.
    Top,
    /// One line.
    Summary,
}

/// Records a profile, and returns the exit status.
pub fn run(args: Args, report: Report) -> Result<u8> {
    let output = args.output.display().to_string();
    // `gmon.out` is also what profilers customarily call their recording.
    let is_export = Format::of_file(&args.output).is_some_and(|format| format != Format::Gmon);
    if args.output.extension().is_some() && is_export {
        bail!("-o names the profile; record without it, then run: tprof-vmm analyze -o {output}");
    }
    let mut options = args.guest.into_options()?;
    let mut recording = args.sampling.recording()?;
    (recording.path, recording.max_size) = (Some(args.output), args.max_size);
    options.recording = Some(recording);

    // The report is made from a copy, since the file may be one that cannot be read back.
    let (mut profile, mut samples) = (None::<Profile>, 0);
    let mut collector = Counting::new(Counts::default(), |batch, _| {
        samples += batch.samples.iter().map(Sample::weight).sum::<u64>();
        if let Err(error) = profile.get_or_insert_default().add(batch.clone()) {
            terminal::say(&error.to_string());
        }
    });
    let status = guest::run(&options, &mut collector)?;
    let output = collector.diverted.map_or(output, |path| path.display().to_string());
    match (profile.filter(|_| !args.quiet), report) {
        (None, _) => {}
        (Some(_), Report::Summary) => {
            terminal::say(&format!("{samples} samples are in {output}"));
        }
        // Standard output is the command's alone.
        (Some(profile), Report::Top) if !options.payload.command.is_empty() => {
            analyze::print_top(&profile, &mut stderr())?;
        }
        (Some(profile), Report::Top) => analyze::print_top(&profile, &mut stdout())?,
    }
    Ok(status)
}
