//! Escapes the guest's text for each kind of output.
//!
//! Symbols and task names are chosen by the guest, and every string in a profile by whoever wrote
//! the file. None of them may move a terminal's cursor, reorder a line, or start a new record.

use std::borrow::Cow;

/// Whether `c` acts on the text around it, or hides in it.
pub fn needs_escape(c: char) -> bool {
    let bidi = matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{202a}'..='\u{202e}');
    let bidi_isolate = matches!(c, '\u{2066}'..='\u{2069}');
    let line_break = matches!(c, '\u{2028}' | '\u{2029}');
    let invisible = matches!(c, '\u{200b}'..='\u{200d}' | '\u{2060}' | '\u{feff}');
    let not_xml = matches!(c, '\u{fffe}' | '\u{ffff}');
    c.is_control() || bidi || bidi_isolate || line_break || invisible || not_xml
}

/// `text` as one line that is safe on a terminal: controls become escapes such as `\n` and
/// `\u{1b}`.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(needs_escape) {
        return text.into();
    }
    let mut safe = String::new();
    for c in text.chars() {
        if needs_escape(c) { safe.extend(c.escape_default()) } else { safe.push(c) }
    }
    safe.into()
}

/// `name` as one frame of a folded stack. That format has no quoting: `;` ends a frame, a number
/// after a space is a count, and a line that starts with `#` is a comment.
pub fn folded_frame(name: &str) -> String {
    let mut frame = printable(name).trim().replace(';', ":");
    let ends_in_number = |(_, word): (_, &str)| word.parse::<f64>().is_ok();
    if frame.rsplit_once(char::is_whitespace).is_some_and(ends_in_number) {
        frame = frame.replace(char::is_whitespace, "_");
    }
    if frame.is_empty() || frame.starts_with('#') {
        frame.insert(0, '_');
    }
    frame
}

/// `text` as a cell that no spreadsheet takes for a formula. Some trim a cell first, and some split
/// records at `;`, where a new cell could then start.
pub fn spreadsheet_cell(text: &str) -> String {
    let quote = |part: &str| {
        let start = part.trim_start_matches(|c: char| c.is_whitespace() || c == '"');
        if start.starts_with(['=', '+', '-', '@']) { format!("'{part}") } else { part.to_owned() }
    };
    printable(text).split(';').map(quote).collect::<Vec<_>>().join(";")
}

/// `text` as a Markdown code span, in which nothing is markup, a link or a mention. No escape works
/// in one, so a character that could end the span or its table's cell is spelled out.
pub fn code_span(text: &str) -> String {
    let text = printable(text).replace('`', r"\u{60}").replace('|', r"\u{7c}");
    if text.is_empty() { text } else { format!("`{text}`") }
}

/// [`printable`], and at most `chars` characters before an ellipsis.
pub fn clipped(text: &str, chars: usize) -> String {
    let mut text = printable(text).into_owned();
    shorten(&mut text, chars);
    text
}

/// Replaces all after the first `chars` characters with an ellipsis.
pub fn shorten(text: &mut String, chars: usize) {
    if let Some((end, _)) = text.char_indices().nth(chars) {
        *text = format!("{}…", &text[..end]);
    }
}
