//! `tprof-vmm analyze`, and the table that follows a recording.

use std::fs::{self, File};
use std::io::{self, IsTerminal, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use tprof_analyzer::{
    Direction, Focus, Format, Key, Merge, Profile, TimeRange, View, notices, printable,
};

/// The rows shown after a recording: with the heading, about one screen.
const TOP_ROWS: usize = 20;
/// The arguments that choose rows, which a tree does not have.
const ROW_CHOICES: [&str; 5] =
    ["by", "merge_cpus", "merge_threads", "merge_processes", "merge_addresses"];

/// The arguments of `analyze`.
#[derive(clap::Args)]
pub struct Args {
    /// The profile
    #[arg(default_value = "tprof.out")]
    file: PathBuf,
    /// Add names and lines from a vmlinux, a program, a System.map, nm or kallsyms text, or a
    /// folder of them
    #[arg(long, value_name = "PATH")]
    symbols: Vec<PathBuf>,
    /// The form of the report [default: by OUT's ending, else table]
    #[arg(long, value_parser = one_of(Format::ALL, Format::name))]
    format: Option<Format>,
    /// Write to this file, not to standard output (.txt, .json, .csv, .folded, .svg; .pb.gz for
    /// pprof, .json.gz for firefox, .data for perf)
    #[arg(short, long, value_name = "OUT")]
    output: Option<PathBuf>,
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
    /// Show the tree of functions that called this one
    #[arg(long, value_name = "SYMBOL", group = "tree", conflicts_with_all = ROW_CHOICES)]
    callers: Option<String>,
    /// Show the tree of functions that this one called
    #[arg(long, value_name = "SYMBOL", group = "tree", conflicts_with_all = ROW_CHOICES)]
    callees: Option<String>,
    /// Show only the N hottest rows, stacks or branches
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
    #[arg(long, value_name = "NAME")]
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

/// Writes the report that `args` ask for.
pub fn run(args: Args) -> Result<()> {
    let format = args.format()?;
    ensure!(
        format != Format::Folded || args.rows.keys().is_none(),
        "folded output has whole stacks, not rows; leave out --by and -CLPs"
    );
    ensure!(
        format != Format::Folded || args.rows.focus().is_none(),
        "folded output has whole stacks, not a tree; leave out --callers and --callees"
    );
    ensure!(
        format != Format::Svg || (args.rows.keys().is_none() && args.rows.limit.is_none()),
        "a flame graph has whole stacks, not rows; leave out --by, -CLPs and --limit"
    );
    ensure!(
        !matches!(format, Format::Csv | Format::Svg) || args.rows.focus().is_none(),
        "only the table and json show a tree; leave out --callers and --callees"
    );
    args.check_export(format)?;
    if let Some(output) = &args.output {
        let mut inputs = args.symbols.iter().chain([&args.file]);
        let is_input = inputs.any(|input| is_same_file(input, output));
        ensure!(!is_input, "{} is an input; give -o another name", shown(output));
    }

    // The output is not touched until every input has proved good.
    let mut profile = open(&args.file, args.filter.time, format)?;
    profile.check_events(&args.filter.event)?;
    profile.add_symbols(&args.symbols)?;
    let view = args.view();
    if let Some(focus) = &view.focus {
        focus.check(&profile)?;
    }
    match &args.output {
        Some(path) => File::create(path)
            .and_then(|mut file| write(format, &profile, &view, &mut file))
            .with_context(|| format!("cannot write {}", shown(path)))?,
        None => write(format, &profile, &view, &mut io::stdout().lock())
            .context("cannot write the report")?,
    }
    if format != Format::Table {
        for notice in notices(&profile, &view) {
            // The report is out; a closed standard error is no reason to fail.
            _ = writeln!(io::stderr(), "tprof-vmm: {notice}");
        }
    }
    Ok(())
}

/// Writes the hottest symbols of a profile.
pub fn print_top(profile: &Profile, out: &mut dyn Write) -> Result<()> {
    let mut view = View::default();
    view.limit = Some(TOP_ROWS);
    write(Format::Table, profile, &view, out).context("cannot write the report")
}

impl Args {
    fn format(&self) -> Result<Format> {
        match (self.format, &self.output) {
            (Some(Format::Firefox), Some(path)) if path.extension() == Some("gz".as_ref()) => {
                Ok(Format::FirefoxGzip)
            }
            (Some(format), _) => Ok(format),
            (None, None) => Ok(Format::Table),
            (None, Some(path)) => Format::of_file(path).with_context(|| {
                let path = shown(path);
                format!(
                    "no format ends like {path}; use one such as .json or .svg, or give --format"
                )
            }),
        }
    }

    /// Refuses what makes no sense for another profiler's format.
    fn check_export(&self, format: Format) -> Result<()> {
        let name = format.name();
        let keys = self.rows.keys();
        match format {
            Format::Firefox | Format::FirefoxGzip => ensure!(
                matches!(keys.as_deref(), None | Some([Key::Cpu | Key::Tid])),
                "firefox output has a track for each thread or vCPU; give --by tid or --by cpu"
            ),
            Format::Pprof | Format::Perf => ensure!(
                keys.is_none(),
                "{name} output has whole stacks, not rows; leave out --by and -CLPs"
            ),
            _ => return Ok(()),
        }
        ensure!(
            self.rows.focus().is_none() && self.rows.limit.is_none(),
            "{name} output has every stack; leave out --callers, --callees and --limit"
        );
        ensure!(
            !(format.is_binary() && self.output.is_none() && io::stdout().is_terminal()),
            "{name} output is binary, and standard output is a terminal; name a file with -o"
        );
        Ok(())
    }

    fn view(&self) -> View {
        let mut view = View::default();
        if let Some(keys) = self.rows.keys() {
            view.by = keys;
        }
        view.focus = self.rows.focus();
        view.limit = self.rows.limit;
        view.filter.kernel_only = self.filter.kernel_only;
        view.filter.pid = self.filter.pid;
        view.filter.comm = self.filter.comm.clone();
        view.filter.cpu = self.filter.cpu;
        view.filter.events = self.filter.event.clone();
        view
    }
}

impl RowArgs {
    fn focus(&self) -> Option<Focus> {
        let focus =
            |direction, symbol: &Option<String>| Some(Focus::new(direction, symbol.as_ref()?));
        focus(Direction::Callers, &self.callers).or(focus(Direction::Callees, &self.callees))
    }

    /// The keys, if the user chose any.
    fn keys(&self) -> Option<Vec<Key>> {
        let merge = Merge {
            cpus: self.merge_cpus,
            threads: self.merge_threads,
            processes: self.merge_processes,
            addresses: self.merge_addresses,
        };
        if merge != Merge::default() {
            Some(merge.keys())
        } else {
            (!self.by.is_empty()).then(|| self.by.clone())
        }
    }
}

fn open(path: &Path, time: Option<TimeRange>, format: Format) -> Result<Profile> {
    let context = || format!("cannot read {}", shown(path));
    let file = File::open(path).with_context(context)?;
    let read = if format.needs_timeline() { Profile::read_timeline } else { Profile::read_within };
    read(file, time.unwrap_or_default()).with_context(context)
}

/// A reader that leaves early, as `head` does, has what it came for.
fn write(format: Format, profile: &Profile, view: &View, out: &mut dyn Write) -> io::Result<()> {
    match format.write(profile, view, out) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}

fn is_same_file(a: &Path, b: &Path) -> bool {
    let identity = |path| fs::metadata(path).map(|file| (file.dev(), file.ino()));
    matches!((identity(a), identity(b)), (Ok(a), Ok(b)) if a == b)
}

fn shown(path: &Path) -> String {
    printable(&path.to_string_lossy()).into_owned()
}

/// Parses one of `values` by its `name`, and lists the names in help and errors.
pub fn one_of<T: Copy + Send + Sync>(
    values: &'static [T],
    name: fn(T) -> &'static str,
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(values.iter().map(|&value| name(value))).try_map(move |given| {
        values.iter().copied().find(|&value| name(value) == given).ok_or("not a possible value")
    })
}
