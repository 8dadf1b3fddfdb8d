//! One comparison, and the table of them.

use anyhow::Result;
use serde::{Deserialize, Serialize};

/// What the ratio of our figure to theirs should be.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Target {
    AtMost(f64),
    AtLeast(f64),
}

/// Our figure and theirs, from runs that followed each other.
pub type Pair = [f64; 2];

/// What a row compares us with. The table has them in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Baseline {
    /// What a user would pick instead.
    Peer,
    /// Ourselves, on a smaller job.
    SmallerJob,
    /// A least cost, which no user can choose.
    Floor,
}

#[derive(Serialize, Deserialize)]
pub struct Row {
    baseline: Baseline,
    what: String,
    against: String,
    unit: String,
    target: Target,
    pairs: Vec<Pair>,
}

/// Runs both sides `count` times. They take turns, also at going first.
pub fn alternate(
    count: usize,
    mut ours: impl FnMut() -> Result<f64>,
    mut theirs: impl FnMut() -> Result<f64>,
) -> Result<Vec<Pair>> {
    let pair = |turn: usize| match turn % 2 {
        0 => Ok([ours()?, theirs()?]),
        _ => theirs().and_then(|theirs| Ok([ours()?, theirs])),
    };
    (0..count).map(pair).collect()
}

/// The lower quartile, the median and the upper quartile.
pub fn quartiles(values: impl IntoIterator<Item = f64>) -> [f64; 3] {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    let at = |index: usize| values.get(index).copied().unwrap_or(f64::NAN);
    let last = values.len().saturating_sub(1);
    [1, 2, 3].map(|quarter| at(last * quarter / 4).midpoint(at((last * quarter).div_ceil(4))))
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    quartiles(values)[1]
}

impl Row {
    pub fn new(what: &str, against: &str, unit: &str, target: Target, pairs: Vec<Pair>) -> Self {
        let (what, against, unit) = (what.into(), against.into(), unit.into());
        Self { baseline: Baseline::Peer, what, against, unit, target, pairs }
    }

    /// The same, where theirs is our own figure for a smaller job.
    pub fn of_growth(self) -> Self {
        Self { baseline: Baseline::SmallerJob, ..self }
    }

    /// The same, where theirs is a floor.
    pub fn of_floor(self) -> Self {
        Self { baseline: Baseline::Floor, ..self }
    }
}

/// Three significant digits.
fn format_figure(value: f64) -> String {
    let decimals = [100.0, 10.0, 1.0].iter().take_while(|&&least| value.abs() < least).count();
    format!("{value:.decimals$}")
}

/// As Markdown, for `docs/internals/performance.md`.
pub fn print(rows: &mut [Row]) {
    rows.sort_by_key(|row| row.baseline);
    for rows in rows.chunk_by(|a, b| a.baseline == b.baseline) {
        print_table(rows);
        println!();
    }
}

fn print_table(rows: &[Row]) {
    println!("| what | against | ours | theirs | ratio | quartiles | pairs | target | |");
    println!("|---|---|--:|--:|--:|--:|--:|---|---|");
    for Row { what, against, unit, target, pairs, .. } in rows {
        let [ours, theirs] =
            [0, 1].map(|side| format_figure(median(pairs.iter().map(|pair| pair[side]))));
        let ratios = quartiles(pairs.iter().map(|[ours, theirs]| ours / theirs));
        let (bound, is_met) = match *target {
            Target::AtMost(most) => (format!("≤ {most}"), ratios[1] <= most),
            Target::AtLeast(least) => (format!("≥ {least}"), ratios[1] >= least),
        };
        let ([low, ratio, high], count) = (ratios.map(format_figure), pairs.len());
        let verdict = if is_met { "met" } else { "**missed**" };
        println!(
            "| {what} | {against} | {ours} {unit} | {theirs} {unit} | {ratio} | {low}–{high} \
             | {count} | {bound} | {verdict} |"
        );
    }
}
