//! Lines up cells in columns.

use std::io::{self, Write};

use unicode_width::UnicodeWidthStr;

/// A cell that is wider pushes the rest of its own row along, and leaves the other rows compact.
pub const WIDEST_COLUMN: usize = 48;

/// Writes `lines`, with the columns that hold numbers set to the right.
///
/// The cells are made twice, to measure and to write, rather than held for every row.
pub fn write<L: Iterator<Item = Vec<String>>>(
    is_number: &[bool],
    lines: impl Fn() -> L,
    out: &mut impl Write,
) -> io::Result<()> {
    let mut widths = vec![0; is_number.len()];
    for cells in lines() {
        let fitting = cells.iter().map(|cell| cell.width()).zip(&mut widths);
        for (cell, width) in fitting.filter(|(cell, _)| *cell <= WIDEST_COLUMN) {
            *width = cell.max(*width);
        }
    }
    for cells in lines() {
        let padded = cells.iter().zip(is_number).zip(&widths).map(|((cell, is_number), width)| {
            let padding = " ".repeat(width.saturating_sub(cell.width()));
            if *is_number { padding + cell } else { format!("{cell}{padding}") }
        });
        writeln!(out, "{}", padded.collect::<Vec<_>>().join("  ").trim_end())?;
    }
    Ok(())
}
