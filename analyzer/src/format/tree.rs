//! A tree of callers or callees, for people. Indentation shows the depth.

use std::io::{self, Write};

use super::grid;
use super::numbers::{grouped, percent};
use crate::trees::{Label, Line, Tree};
use crate::{Focus, printable};

pub fn write(tree: &Tree, focus: &Focus, out: &mut impl Write) -> io::Result<()> {
    if tree.lines.is_empty() {
        return writeln!(
            out,
            "No samples that pass the filters are in {}.",
            printable(&focus.symbol)
        );
    }
    let titles = ["total", "own", "samples", "object", focus.direction.name()];
    let lines = || {
        let rows = tree.lines.iter().map(|line| cells(line, tree.samples));
        [titles.map(String::from).into()].into_iter().chain(rows)
    };
    grid::write(&[true, true, true, false, false], lines, out)
}

fn cells(line: &Line, all: u64) -> Vec<String> {
    let (object, name) = match line.label {
        Label::Routine(routine) => {
            (routine.object.map_or("-", |object| object.short()), printable(routine.name))
        }
        Label::Folded(branches) => ("", format!("... {} more", grouped(branches)).into()),
    };
    vec![
        format!("{:.2}%", percent(line.weight.total, all)),
        format!("{:.2}%", percent(line.weight.own, all)),
        grouped(line.weight.total),
        printable(object).into_owned(),
        "  ".repeat(line.depth) + &name,
    ]
}
