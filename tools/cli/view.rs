//! The arguments that choose rows and samples, which `analyze` and `diff` share.

use anyhow::{Result, ensure};
use tprof_analyzer::{Filter, Format, Key, Merge, TimeRange, View};
use tprof_profile::OFF_CPU;

use crate::perf_habits::{self, SortKey};
use crate::values::one_of;

/// The arguments that make a [`View`].
#[derive(clap::Args)]
pub struct ViewArgs {
    #[command(flatten)]
    rows: RowArgs,
    #[command(flatten)]
    filter: FilterArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Rows")]
struct RowArgs {
    /// Make a row for each combination of these [default: symbol]
    #[arg(long, value_name = "KEY,...", value_delimiter = ',')]
    #[arg(value_parser = one_of(Key::ALL, Key::name))]
    #[arg(conflicts_with_all = ["merge_cpus", "merge_threads"])]
    #[arg(conflicts_with_all = ["merge_processes", "merge_addresses"])]
    by: Vec<Key>,
    /// The same as --by, with perf's keys
    #[arg(long, value_name = "KEY,...", value_delimiter = ',', help_heading = perf_habits::HEADING)]
    #[arg(conflicts_with_all = ["by", "merge_cpus", "merge_threads"])]
    #[arg(conflicts_with_all = ["merge_processes", "merge_addresses"])]
    sort: Vec<SortKey>,
    /// Merge the vCPUs. As in NetBSD's tprof, any of -CLPs starts from a row for each address,
    /// vCPU, process and thread
    #[arg(short = 'C')]
    merge_cpus: bool,
    /// Merge the threads
    #[arg(short = 'L')]
    merge_threads: bool,
    /// Merge the processes
    #[arg(short = 'P')]
    merge_processes: bool,
    /// Merge the addresses of each symbol
    #[arg(short = 's')]
    merge_addresses: bool,
    /// With --by line, give inlined code the line of the function that it was inlined into
    #[arg(long)]
    no_inline: bool,
    /// Show only the first N rows, stacks or branches
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Filters")]
struct FilterArgs {
    /// Keep only the kernel's samples
    #[arg(short = 'k')]
    kernel_only: bool,
    /// Keep only this process
    #[arg(short, long)]
    pid: Option<u32>,
    /// Keep only tasks of this name
    #[arg(long, alias = "comms", value_name = "NAME")]
    comm: Option<String>,
    /// Keep only this vCPU
    #[arg(long, value_name = "N")]
    cpu: Option<u32>,
    /// Keep only these events, in this order
    #[arg(short, long, value_name = "EVENT", value_delimiter = ',')]
    event: Vec<String>,
    /// Keep only this range, in seconds since the first sample: 1.5..3, 2.. or ..0.5
    #[arg(long, value_name = "A..B", allow_hyphen_values = true)]
    time: Option<TimeRange>,
}

impl ViewArgs {
    pub fn view(&self) -> View {
        let FilterArgs { kernel_only, pid, ref comm, cpu, ref event, .. } = self.filter;
        let mut filter =
            Filter { kernel_only, pid, comm: comm.clone(), cpu, events: event.clone() };
        let by = self.keys().unwrap_or(View::default().by);
        if by.contains(&Key::Wait) && filter.events.is_empty() {
            filter.events.push(OFF_CPU.to_owned());
        }
        let RowArgs { limit, no_inline, .. } = self.rows;
        View { by, filter, limit, no_inline, ..View::default() }
    }

    pub fn time(&self) -> Option<TimeRange> {
        self.filter.time
    }

    /// The keys, if the user chose any.
    pub fn keys(&self) -> Option<Vec<Key>> {
        let merge = Merge {
            cpus: self.rows.merge_cpus,
            threads: self.rows.merge_threads,
            processes: self.rows.merge_processes,
            addresses: self.rows.merge_addresses,
        };
        if merge != Merge::default() {
            Some(merge.keys())
        } else {
            let sorted_by = self.rows.sort.iter().map(|&key| key.into());
            let keys: Vec<_> = self.rows.by.iter().copied().chain(sorted_by).collect();
            (!keys.is_empty()).then_some(keys)
        }
    }

    /// Refuses what `format` would ignore.
    pub fn check(&self, format: Format) -> Result<()> {
        let name = format.name();
        ensure!(
            !self.rows.no_inline || self.view().by.contains(&Key::Line),
            "--no-inline chooses among source lines; add --by line"
        );
        ensure!(
            !matches!(format, Format::Folded | Format::Svg) || self.keys().is_none(),
            "{name} output has whole stacks, not rows; leave out --by and -CLPs"
        );
        ensure!(
            format != Format::Svg || self.rows.limit.is_none(),
            "svg output has every stack; leave out --limit"
        );
        Ok(())
    }
}
