//! What a user of perf types by habit.
//!
//! A flag that has a counterpart here is declared beside that. This module has the rest: those
//! that ask for what is done anyway, those that are told what to use, and perf's ways to write.

use std::ffi::{OsStr, OsString};

use clap::builder::{EnumValueParser, PossibleValue, TypedValueParser, UnknownArgumentValueParser};
use clap::{Arg, ArgAction, Command, ValueEnum};
use tprof_analyzer::Key;

use crate::sampling::CallGraph;

pub const HEADING: &str = "As in perf";

/// Adds the flags that change nothing, and those that are answered with advice.
pub fn add_flags(cli: Command) -> Command {
    let all_cpus = || flag("all-cpus", "Measure every vCPU, as is always done").short('a');
    let stdio = || flag("stdio", "Print text, as is the default");
    let pid = |advice| refused("pid", 'p', advice);
    cli.mut_subcommand("monitor", |it| {
        it.arg(all_cpus())
            .arg(flag("g", "Record call stacks, as is the default").long(None).short('g'))
            .arg(pid("the whole guest is recorded; pick a process afterwards, with report -p"))
    })
    .mut_subcommand("count", |it| {
        it.arg(all_cpus())
            .arg(pid("the whole guest is counted; --by task gives each task's part"))
            .arg(refused("detailed", 'd', "name the cache events with -e"))
            .arg(refused("field-separator", 'x', "use --format csv"))
            .arg(refused("json-output", 'j', "use --format json"))
    })
    .mut_subcommand("analyze", |it| {
        it.arg(stdio())
            .arg(flag("no-children", "Show each row's own share, as is the default"))
            .arg(flag("show-nr-samples", "Show each row's samples, as is always done").short('n'))
            .arg(refused("call-graph", 'g', "use --callers SYMBOL or --callees SYMBOL"))
    })
    .mut_subcommand("annotate", |it| it.arg(stdio()))
}

fn flag(name: &'static str, help: &'static str) -> Arg {
    Arg::new(name).long(name).help(help).help_heading(HEADING).action(ArgAction::SetTrue)
}

fn refused(name: &'static str, short: char, advice: &'static str) -> Arg {
    let parser = UnknownArgumentValueParser::suggest(advice);
    Arg::new(name).short(short).hide(true).action(ArgAction::SetTrue).value_parser(parser)
}

/// Allows perf's ways to write, if `words` have perf's name for the subcommand.
pub fn adapt(cli: Command, words: &mut [OsString]) -> Command {
    // Under our own names a stray word stays an error, since it is more often a part of `--append`
    // that was left unquoted.
    let without_dashes =
        |it: Command| it.mut_arg("command", |command| command.last(false).trailing_var_arg(true));
    match words.get(1).and_then(|it| it.to_str()) {
        Some("record") => cli.mut_subcommand("monitor", without_dashes),
        Some("stat") => cli.mut_subcommand("count", without_dashes),
        Some("report") => {
            // Before anything but keys, `-s` is tprof's flag.
            let before_keys = |pair: &[OsString]| pair[0] == "-s" && are_sort_keys(&pair[1]);
            if let Some(index) = words.windows(2).position(before_keys) {
                words[index] = "--sort".into();
            }
            cli
        }
        _ => cli,
    }
}

fn are_sort_keys(word: &OsStr) -> bool {
    word.to_string_lossy().split(',').all(|key| SortKey::from_str(key, false).is_ok())
}

/// perf's names for the keys of rows.
#[derive(Clone, Copy, ValueEnum)]
pub enum SortKey {
    Comm,
    Dso,
    #[value(alias = "sym")]
    Symbol,
    Srcline,
    Cpu,
    Pid,
}

impl From<SortKey> for Key {
    fn from(key: SortKey) -> Self {
        match key {
            SortKey::Comm => Self::Comm,
            SortKey::Dso => Self::Object,
            SortKey::Symbol => Self::Symbol,
            SortKey::Srcline => Self::Line,
            SortKey::Cpu => Self::Cpu,
            // perf's `pid` is the thread.
            SortKey::Pid => Self::Tid,
        }
    }
}

/// Reads `--call-graph`. perf's ways to walk a stack, with any size as in `dwarf,16384`, are `auto`.
#[derive(Clone)]
pub struct CallGraphParser;

impl TypedValueParser for CallGraphParser {
    type Value = CallGraph;

    fn parse_ref(
        &self,
        command: &Command,
        arg: Option<&Arg>,
        value: &OsStr,
    ) -> Result<CallGraph, clap::Error> {
        match value.to_string_lossy().split(',').next() {
            Some("fp" | "dwarf" | "lbr") => Ok(CallGraph::Auto),
            _ => EnumValueParser::new().parse_ref(command, arg, value),
        }
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        Some(Box::new(CallGraph::value_variants().iter().filter_map(ValueEnum::to_possible_value)))
    }
}
