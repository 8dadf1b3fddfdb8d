//! Writes each function's heading and rows.

use std::io::{self, Write};

use anstyle::{AnsiColor, Style};
use tprof_profile::{Apart, Event, Source};
use unicode_width::UnicodeWidthStr;

use super::code::{FunctionCode, Origin};
use super::decode::{Disassembler, Row};
use super::source_text::SourceText;
use super::{Annotation, Function};
use crate::count::Count;
use crate::format::grid::WIDEST_COLUMN;
use crate::format::heading::write_lines;
use crate::format::numbers::counted;
use crate::{Profile, View, notices, printable};

/// A line's style, by the least percentage of the function's samples that it needs.
const HEAT: [(f64, Style); 2] =
    [(5.0, AnsiColor::Red.on_default().bold()), (0.5, AnsiColor::Green.on_default())];
/// A listing of hot code has the instructions with this percentage, or else the hottest, and this
/// many before and after each.
const HOT_PERCENT: f64 = 2.0;
const CONTEXT: usize = 3;
/// Source lines start after this much room for the instruction.
const INSTRUCTION_WIDTH: usize = 36;
const EMULATED: &str = "emulated: samples land only at the start of a translated block";

pub fn write(annotation: &Annotation, colour: bool, out: &mut impl Write) -> io::Result<()> {
    let profile = annotation.profile;
    let totals: Vec<_> = (0..profile.events.len()).map(|event| profile.count_of(event)).collect();
    let notes = notices(profile, &View::default());
    let mut disassembler = Disassembler::new(profile);
    for (number, (function, code)) in annotation.functions.iter().enumerate() {
        if number > 0 {
            writeln!(out)?;
        }
        let mut lines = heading(profile, function, code, &totals);
        lines.extend(notes.iter().map(|notice| ("note", notice.to_string())));
        let source = SourceText::read(profile, function, &annotation.folders);
        lines.extend(source.notes.iter().map(|note| ("note", note.clone())));
        write_lines(&lines, out)?;
        let rows = disassembler.rows(function, code);
        write_rows(annotation, function, &rows, &source, colour, out)?;
    }
    if annotation.left_out > 0 {
        let more = counted(annotation.left_out as u64, "more function");
        writeln!(out, "\nand {more} of this name")?;
    }
    Ok(())
}

fn heading(
    profile: &Profile,
    function: &Function,
    code: &FunctionCode,
    totals: &[Count],
) -> Vec<(&'static str, String)> {
    let (symbol, size) = (function.symbol, counted(function.symbol.size, "byte"));
    let mut lines = vec![
        ("function", format!("{} at {:#x}, {size}", symbol.name, symbol.start)),
        ("object", function.object.full.to_owned()),
    ];
    for (number, event, samples) in shown_events(profile, function) {
        let (share, samples) =
            (samples.percent_of(totals[number]), counted(samples.samples, "sample"));
        let source = match event.source() {
            Source::Timer => " (timer)",
            Source::Exact => " (exact)",
            _ => "",
        };
        lines.push(("event", format!("{}{source}: {samples}, {share:.1}% of all", event.name)));
    }
    lines.push(("code", code_origin(code)));
    if profile.has_emulated_times() {
        lines.push(("host", EMULATED.to_owned()));
    }
    lines
}

/// Each event's number, and the function's samples of it. One that is counted [`Apart`] is left
/// out where it has none, and so is `off-cpu`.
fn shown_events<'p>(
    profile: &'p Profile,
    function: &Function,
) -> impl Iterator<Item = (usize, &'p Event, Count)> {
    let all = profile.events.iter().enumerate();
    all.map(|(number, event)| (number, event, function.samples_of(number))).filter(
        |(_, event, samples)| {
            Apart::of(&event.name).is_none() && !event.is_off_cpu() || !samples.is_empty()
        },
    )
}

fn code_origin(code: &FunctionCode) -> String {
    const FILE: &str = "from the file, without the guest's patches and relocations";
    let from_file: Vec<_> = (code.runs(|origin| origin == Origin::File))
        .map(|(at, length)| format!("{at:#x}..{:#x}", at + length))
        .collect();
    match (code.runs(|origin| origin == Origin::Guest).next(), from_file.is_empty()) {
        (Some(_), true) => "as it ran".to_owned(),
        (Some(_), false) => format!("as it ran, but {} {FILE}", from_file.join(", ")),
        (None, false) => FILE.to_owned(),
        (None, true) => "not in the profile".to_owned(),
    }
}

fn write_rows(
    &Annotation { profile, is_hot_only, .. }: &Annotation,
    function: &Function,
    rows: &[Row],
    source: &SourceText,
    colour: bool,
    out: &mut impl Write,
) -> io::Result<()> {
    writeln!(out)?;
    let mut columns = Vec::new();
    for (number, event, samples) in shown_events(profile, function) {
        let name = printable(&event.name);
        write!(out, "{name:>6}  ")?;
        columns.push((number, name.width().clamp(6, WIDEST_COLUMN), samples));
    }
    writeln!(out, "offset  instruction")?;

    let share = |row: &Row, (event, total): (usize, Count)| {
        let count = function.samples.get(&row.offsets.start)?[event];
        (!count.is_empty()).then(|| count.percent_of(total))
    };
    let heat_of = |row| {
        let shares = columns.iter().filter_map(|&(event, _, total)| share(row, (event, total)));
        shares.fold(0.0, f64::max)
    };
    let heats: Vec<f64> = rows.iter().map(heat_of).collect();
    let least = heats.iter().copied().fold(0.0, f64::max).min(HOT_PERCENT);
    let is_shown = |index: usize| {
        let mut near = heats.iter().take(index + CONTEXT + 1).skip(index.saturating_sub(CONTEXT));
        !is_hot_only || near.any(|&heat| heat >= least)
    };

    let mut last_place = None;
    for (index, row @ Row { offsets, text }) in rows.iter().enumerate() {
        if !is_shown(index) {
            if index == 0 || is_shown(index - 1) {
                writeln!(out, "   ...")?;
            }
            last_place = None;
            continue;
        }
        let (mut line, hottest) = (String::new(), heats[index]);
        for &(event, width, total) in &columns {
            let share = share(row, (event, total));
            let cell = share.map(|it| format!("{it:.1}%")).unwrap_or_default();
            line += &format!("{cell:>width$}  ");
        }
        line += &format!("{:>#6x}  {text:INSTRUCTION_WIDTH$}", offsets.start);

        let frame = function.frames.range(offsets.clone()).next();
        if let Some(place @ (path, number)) = frame.and_then(|(_, &frame)| profile.line(frame)) {
            let file = printable(path.rsplit('/').next().unwrap_or(path));
            line += &format!("  {file}{}", number.map(|it| format!(":{it}")).unwrap_or_default());
            let is_new = last_place.replace(place) != Some(place);
            if is_new && let Some(text) = number.and_then(|it| source.lines.get(&(path, it))) {
                line += &format!("  {text}");
            }
        }
        let heat = HEAT.iter().find(|(least, _)| colour && hottest >= *least);
        let style = heat.map_or(Style::new(), |(_, style)| *style);
        writeln!(out, "{style}{}{style:#}", line.trim_end())?;
    }
    Ok(())
}
