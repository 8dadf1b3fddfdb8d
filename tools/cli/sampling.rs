//! The arguments that say what to sample, and when.

use anyhow::Result;
use tprof_runner::{Recording, When};
use tprof_sampler::{Event, MAX_RATE, Settings};

use crate::perf_habits::CallGraphParser;

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling")]
pub struct SamplingArgs {
    /// What to sample: NAME[:u|k|uk][,SCALE|,=PERIOD]
    #[arg(
        short,
        long = "profile",
        visible_alias = "event",
        value_name = "EVENT",
        default_value = "cycles"
    )]
    events: Vec<String>,
    /// The samples per second that the default period aims at [default: 997, or 99 with off-cpu]
    #[arg(short = 'F', long = "freq", value_name = "HZ")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=MAX_RATE.into()))]
    rate: Option<u32>,
    /// With off-cpu, keep the kernel's threads that wait for work, and the built-in init
    #[arg(long)]
    idle_threads: bool,
    /// Whether to record each sample's callers
    #[arg(long, value_parser = CallGraphParser, value_name = "HOW", default_value = "auto")]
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
    /// Count cycles, instructions, branches and calls exactly, which slows the guest
    #[arg(long)]
    exact: bool,
    /// With --exact, count only inside this kernel function and its callees
    #[arg(long, value_name = "SYMBOL")]
    within: Option<String>,
}

impl WindowArgs {
    /// A recording of `events`, as the user wrote them, to no file.
    pub fn recording(&self, events: &[String], rate: Option<u32>) -> Result<Recording> {
        let lists: Result<Vec<_>, _> = events.iter().map(|it| Event::parse_list(it)).collect();
        let events = lists?.concat();
        let default_rate = Settings::default_rate(&events);
        let mut recording = Recording::new(Settings::new(events, rate.unwrap_or(default_rate))?);
        (recording.start_on, recording.stop_on) = (self.start_on.clone(), self.stop_on.clone());
        (recording.settings.exact, recording.settings.within) = (self.exact, self.within.clone());
        Ok(recording)
    }
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum CallGraph {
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
        recording.settings.idle_threads = self.idle_threads;
        recording.settings.call_graph = self.call_graph == CallGraph::Auto;
        recording.settings.flat = self.call_graph == CallGraph::Flat;
        recording.uses_debuginfod = true;
        Ok(recording)
    }
}
