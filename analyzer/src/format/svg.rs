//! An interactive flame graph of one event, or of running and waiting together, drawn by inferno.

use std::io::{self, Write};

use inferno::flamegraph::color::{BackgroundColor, Color, PaletteMap};
use inferno::flamegraph::{self, Options, TextTruncateDirection};
use tprof_profile::{Accel, Mode, Source};

use super::heading;
use super::numbers::counted;
use crate::count::Count;
use crate::flame::{Caption, Flame, OTHER};
use crate::text::clipped;
use crate::{Profile, View};

/// What fits between the buttons at the top, 1,200 pixels wide.
const TITLE_CHARS: usize = 96;
const SUBTITLE_CHARS: usize = 160;

/// Two weeks. With no bucket wider than that, no sum of widths overflows.
const MAX_MICROS: f64 = 1.2e12;

const EMPTY: &str = r#"<svg xmlns="http://www.w3.org/2000/svg" width="400" height="40">
<text x="10" y="25" font-family="monospace">No samples to draw.</text></svg>"#;

pub fn write(profile: &Profile, view: &View, out: &mut impl Write) -> io::Result<()> {
    // Widths of other events cannot be set side by side.
    let Some(event) = profile.main_event(view) else { return write_empty(out) };
    let mut flame = Flame::new();
    let both = running_and_waiting(profile, view, event);
    let (mut drawn, mut measures) = (Count::default(), Vec::new());
    for (event, micros) in both.map_or(vec![(event, 1.0)], Vec::from) {
        #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "it is capped")]
        let width = |periods| match both {
            Some(_) => (periods as f64 * micros).round().clamp(1.0, MAX_MICROS) as u64,
            None => periods,
        };
        drawn += flame.add(0, (profile, event), &view.filter, |name| name, width)?;
        measures.push(heading::measure(&profile.events[event]));
    }
    let lines = flame.lines();

    let mut palette = PaletteMap::default();
    for caption in flame.captions().chain([OTHER]) {
        palette.insert(caption.folded_name(), colour(caption));
    }
    // The root has no name, and would get a random colour.
    palette.insert("", colour(OTHER));
    let waiting = if flame.captions().any(|it| it.is_waiting) { ", waiting purple" } else { "" };
    let mut facts = vec![format!("kernel orange, user blue{waiting}")];
    facts.extend(profile.time_filter.describe());
    facts.extend(heading::multiplexing(profile, event));
    facts.extend(profile.run.iter().flat_map(|run| {
        let command = (!run.command.is_empty()).then(|| heading::command(&run.command));
        [heading::machine(run)].into_iter().chain(command)
    }));
    let measure = measures.join(" and ");
    let title = format!("{measure}: {}{}", counted(drawn.samples, "sample"), host(&[profile]));

    let mut options = options(&title, &facts.join("; "));
    options.palette_map = Some(&mut palette);
    if both.is_some() {
        options.count_name = "µs".to_owned();
        drawn = Count::plain(drawn.samples);
    }
    let lines = lines.into_iter().map(|(path, [width])| format!("{path} {width}"));
    draw(options, drawn, lines, out)
}

/// `off-cpu` and the event beside it that tells the time of running, each with the microseconds of
/// its period. `None` unless the view shows both, and one of them is its `main` event.
fn running_and_waiting(profile: &Profile, view: &View, main: usize) -> Option<[(usize, f64); 2]> {
    let shown = view.filter.shown_events(profile);
    let waiting = profile.off_cpu.filter(|it| shown.contains(it))?;
    let running = if main == waiting { *shown.get(1)? } else { main };
    let event = &profile.events[running];
    let period_ns = match (event.unit.as_str(), event.name.as_str()) {
        ("ns", name) if !name.starts_with("kvm:") => event.period as f64,
        // A counter's periods are each taken to be as long.
        (_, "cycles" | "cpu-cycles") if event.source() == Source::Hardware => {
            let periods = profile.event_totals(running)?.count / event.period.max(1);
            profile.totals.as_ref()?.running_ns as f64 / periods.max(1) as f64
        }
        _ => return None,
    };
    Some([(running, period_ns / 1e3), (waiting, profile.events[waiting].period as f64 / 1e3)])
}

/// inferno takes a graph with no samples for an error.
pub fn write_empty(out: &mut impl Write) -> io::Result<()> {
    writeln!(out, "{EMPTY}")
}

/// The end of a title.
pub fn host(profiles: &[&Profile]) -> &'static str {
    let mut runs = profiles.iter().flat_map(|profile| &profile.run);
    if runs.any(|run| run.accel() == Accel::Emulated) { " on an emulated host" } else { "" }
}

pub fn options<'a>(title: &str, subtitle: &str) -> Options<'a> {
    let mut options = Options::default();
    options.title = clipped(title, TITLE_CHARS);
    options.subtitle = Some(clipped(subtitle, SUBTITLE_CHARS));
    // Not white, which is the colour of a box that did not change.
    options.bgcolors = Some(BackgroundColor::Flat(Color::new(234, 234, 238)));
    options.text_truncate_direction = TextTruncateDirection::Right;
    // `Flame` has chosen the boxes.
    options.min_width = 0.0;
    options
}

/// Draws folded `lines`, whose widths add up to the periods of `drawn`.
pub fn draw(
    mut options: Options,
    drawn: Count,
    lines: impl Iterator<Item = String>,
    out: &mut impl Write,
) -> io::Result<()> {
    if drawn.is_empty() {
        return write_empty(out);
    }
    if drawn.is_weighted() {
        options.count_name = "periods".to_owned();
    }
    let lines: Vec<_> = lines.collect();
    flamegraph::from_lines(&mut options, lines.iter().map(String::as_str), &mut *out)?;
    writeln!(out)
}

/// Orange and blue differ for those who confuse red and green. The shade comes from the name, so
/// neighbours stand apart and a function looks the same in every graph.
fn colour(caption: Caption) -> Color {
    let mix = |hash: u8, byte| hash.wrapping_mul(31).wrapping_add(byte);
    let shade = caption.name.bytes().fold(0, mix) % 56;
    match caption.mode {
        _ if caption.is_waiting => Color::new(165 + shade, 130 + shade, 200 + shade / 2),
        Some(Mode::Kernel) => Color::new(250, 140 + shade, 50 + shade),
        Some(Mode::User) => Color::new(100 + shade, 160 + shade, 245),
        Some(_) => Color::new(120 + shade, 205, 130 + shade),
        None => Color::new(205, 205, 205),
    }
}
