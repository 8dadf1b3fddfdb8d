//! Lines up cells in columns.

use std::io::{self, Write};

use unicode_width::UnicodeWidthStr;

/// A cell that is wider pushes the rest of its own row along, and leaves the other rows compact.
pub const WIDEST_COLUMN: usize = 48;
const GAP: &str = "  ";

/// The widths and alignments of some columns.
pub struct Grid<'a> {
    /// By column. Numbers are set to the right.
    is_number: &'a [bool],
    widths: Vec<usize>,
}

impl<'a> Grid<'a> {
    /// Columns that are wide enough for `lines`.
    pub fn measure(is_number: &'a [bool], lines: impl Iterator<Item: AsRef<[String]>>) -> Self {
        let mut widths = vec![0; is_number.len()];
        for cells in lines {
            let fitting = cells.as_ref().iter().map(|cell| cell.width()).zip(&mut widths);
            for (cell, width) in fitting.filter(|(cell, _)| *cell <= WIDEST_COLUMN) {
                *width = cell.max(*width);
            }
        }
        Self { is_number, widths }
    }

    /// Drops columns from the right until a line fits in `width`, but keeps the first `required`.
    pub fn truncate(&mut self, width: usize, required: usize) {
        let mut used = 0;
        let fits = |column: &&usize| {
            used += *column + GAP.len();
            used - GAP.len() <= width
        };
        self.widths.truncate(self.widths.iter().take_while(fits).count().max(required));
    }

    pub fn line(&self, cells: &[String]) -> String {
        let mut line = self.join(cells, GAP);
        line.truncate(line.trim_end().len());
        line
    }

    /// Pads each cell to its column's width, and follows it with `gap`.
    fn join(&self, cells: &[String], gap: &str) -> String {
        let mut line = String::new();
        for ((cell, is_number), width) in cells.iter().zip(self.is_number).zip(&self.widths) {
            let (cell, padding) = (&**cell, &*" ".repeat(width.saturating_sub(cell.width())));
            line.extend(if *is_number { [padding, cell, gap] } else { [cell, padding, gap] });
        }
        line
    }
}

/// Writes `lines`. Their cells are made twice, to measure and to write, rather than all held.
pub fn write<L: Iterator<Item = Vec<String>>>(
    is_number: &[bool],
    lines: impl Fn() -> L,
    out: &mut impl Write,
) -> io::Result<()> {
    let grid = Grid::measure(is_number, lines());
    lines().try_for_each(|cells| writeln!(out, "{}", grid.line(&cells)))
}

/// Writes `lines`, of which the first has the titles, as a Markdown table that lines up as text too.
pub fn write_markdown(
    is_number: &[bool],
    lines: &[Vec<String>],
    out: &mut impl Write,
) -> io::Result<()> {
    let Some((titles, rows)) = lines.split_first() else { return Ok(()) };
    let grid = Grid::measure(is_number, lines.iter());
    let dashes = |(&width, &is_number): (&usize, &bool)| {
        format!("{:->width$}", if is_number { "-:" } else { "-" })
    };
    let rule = grid.widths.iter().zip(is_number).map(dashes).collect();
    let mut lines = [titles, &rule].into_iter().chain(rows);
    lines.try_for_each(|cells| writeln!(out, "| {}", grid.join(cells, " | ").trim_end()))
}
