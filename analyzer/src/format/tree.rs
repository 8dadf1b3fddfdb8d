//! A tree of callers or callees, for people. Indentation shows the depth.

use std::io::{self, Write};

use super::grid;
use super::numbers::grouped;
use crate::count::Count;
use crate::exact::counts_every_event;
use crate::trees::{Label, Line, Tree};
use crate::{Focus, printable};

pub fn write(tree: &Tree, focus: &Focus, out: &mut impl Write) -> io::Result<()> {
    if tree.lines.is_empty() {
        let symbol = printable(&focus.symbol);
        return writeln!(out, "No samples that pass the filters are in {symbol}.");
    }
    let count =
        if counts_every_event(tree.event) { printable(&tree.event.name) } else { "samples".into() };
    let titles = ["calls", "total", "own", &count, "object", focus.direction.into()];
    let first = usize::from(!tree.has_calls);
    let lines = || {
        let rows = tree.lines.iter().map(|line| cells(line, tree.all));
        let all = [titles.map(String::from).to_vec()].into_iter().chain(rows);
        all.map(|mut cells| cells.split_off(first))
    };
    grid::write(&[true, true, true, true, false, false][first..], lines, out)
}

fn cells(line: &Line, all: Count) -> Vec<String> {
    let (object, name) = match line.label {
        Label::Routine(routine) => {
            (routine.object.map_or("-", |object| object.short()), printable(routine.name))
        }
        Label::Folded(branches) => ("", format!("... {} more", grouped(branches)).into()),
    };
    vec![
        match line.weight.recursive_calls {
            0 => grouped(line.weight.calls),
            recursive => format!("{}+{}", grouped(line.weight.calls), grouped(recursive)),
        },
        format!("{:.2}%", line.weight.total.percent_of(all)),
        format!("{:.2}%", line.weight.own.percent_of(all)),
        grouped(line.weight.total.samples),
        printable(object).into_owned(),
        "  ".repeat(line.depth) + &name,
    ]
}
