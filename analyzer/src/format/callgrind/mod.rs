//! The Callgrind format, for `callgrind_annotate` and KCachegrind.
//!
//! It is described in Valgrind's manual, under "Callgrind Format Specification": a header, and then
//! for each function a line for each instruction and two for each of its calls.

mod graph;
mod names;
#[cfg(test)]
mod tests;

use std::fmt;
use std::io::{self, Write};

use self::graph::{Graph, Position};
use self::names::{Ids, function_names, short_event_names};
use super::export::event_name;
use super::heading::{self, Zeros};
use crate::{Profile, View, printable};

const NO_CALLS: &str = "not counted; each place that makes a call shows 1";

pub fn write(profile: &Profile, view: &View, out: &mut impl Write) -> io::Result<()> {
    let no_events =
        || io::Error::other("the profile has no events, and a callgrind file needs one");
    let main = profile.main_event(view).ok_or_else(no_events)?;
    // Readers sort by the first event.
    let mut events = view.filter.shown_events(profile);
    events.sort_by_key(|&event| event != main);
    let graph = Graph::new(profile, view, &events)?;

    write_header(profile, view, &events, out)?;
    write_functions(&graph, out)?;
    let own = || graph.costs.iter().filter(|(site, _)| site.callee.is_none());
    let total = |column: usize| own().map(|(_, cost)| cost.periods[column]).sum();
    writeln!(out, "\ntotals:{}", Periods(&(0..events.len()).map(total).collect::<Vec<_>>()))
}

fn write_header(
    profile: &Profile,
    view: &View,
    events: &[usize],
    out: &mut impl Write,
) -> io::Result<()> {
    writeln!(out, "# callgrind format\nversion: 1\ncreator: tprof-vmm")?;
    let mut facts = Vec::new();
    if let Some(run) = &profile.run {
        let target = if run.command.is_empty() {
            run.kernel.clone()
        } else {
            heading::command(&run.command)
        };
        writeln!(out, "cmd: {}", printable(&target))?;
        facts = heading::of_run(run, &profile.events);
    }
    for &event in events {
        let (count, totals) = (profile.count_of(event), profile.event_totals(event));
        facts.push(("event", heading::event(profile, event, count, totals, Zeros::Hide)));
    }
    if profile.call_events(view).is_none() {
        facts.push(("calls", NO_CALLS.to_owned()));
    }
    for (label, text) in facts {
        writeln!(out, "desc: {label}: {}", printable(&text))?;
    }

    writeln!(out, "positions: instr line")?;
    let names: Vec<_> = events.iter().map(|&event| event_name(&profile.events[event])).collect();
    let short_names = short_event_names(&names);
    for (short, name) in short_names.iter().zip(&names) {
        writeln!(out, "event: {short} : {}", printable(name))?;
    }
    // `callgrind_annotate` takes this line for the header's last.
    writeln!(out, "events: {}", short_names.join(" "))
}

fn write_functions(graph: &Graph, out: &mut impl Write) -> io::Result<()> {
    let names = function_names(&graph.functions);
    let (mut objects, mut files, mut functions) = (Ids::default(), Ids::default(), Ids::default());
    for costs in graph.costs.chunk_by(|(a, _), (b, _)| a.function == b.function) {
        let number = costs[0].0.function;
        let function = &graph.functions[number];
        writeln!(out, "\nob={}", objects.spell(function.object))?;
        writeln!(out, "fl={}", files.spell(function.file))?;
        writeln!(out, "fn={}", functions.spell_apart(number, Some(&names[number])))?;
        for (site, cost) in costs {
            if let Some(number) = site.callee {
                let callee = &graph.functions[number];
                if callee.object != function.object {
                    writeln!(out, "cob={}", objects.spell(callee.object))?;
                }
                if callee.file != function.file {
                    writeln!(out, "cfi={}", files.spell(callee.file))?;
                }
                writeln!(out, "cfn={}", functions.spell_apart(number, Some(&names[number])))?;
                // After `calls=0`, `callgrind_annotate` takes the cost for the caller's own.
                writeln!(out, "calls={} {}", cost.calls.max(1), callee.start)?;
            }
            writeln!(out, "{}{}", site.position, Periods(&cost.periods))?;
        }
    }
    Ok(())
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x} {}", self.address, self.line)
    }
}

/// The costs of one line, each after a space.
struct Periods<'a>(&'a [u64]);

impl fmt::Display for Periods<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|periods| write!(f, " {periods}"))
    }
}
