//! Reduces QEMU's messages and the host's console to the few lines that explain why it ended.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Read};

const MAX_LINES: usize = 4;
const MAX_LINE_BYTES: u64 = 240;

/// Lines that say nothing about a failure.
const NOISE: [&str; 2] = ["TCG doesn't support requested feature", "RUST_BACKTRACE"];
/// Lines that name a cause. Only registers and stacks follow, which would push it out.
const CAUSES: [&str; 4] = ["Kernel panic", "BUG: ", "Oops: ", "invoked oom-killer"];

/// Reads `output` to its end, in bounded memory, and returns one line of plain text.
pub(crate) fn read(output: impl Read) -> String {
    let mut output = BufReader::new(output);
    let mut lines = VecDeque::new();
    while let Some(line) = next_line(&mut output) {
        if line.is_empty() || NOISE.iter().any(|noise| line.contains(noise)) {
            continue;
        }
        let is_cause = CAUSES.iter().any(|cause| line.contains(cause));
        if lines.len() == MAX_LINES {
            lines.pop_front();
        }
        lines.push_back(line);
        if is_cause {
            break;
        }
    }
    // QEMU would stall on a full pipe. After a failed read there is nothing more to learn.
    let _ = io::copy(&mut output, &mut io::sink());
    Vec::from(lines).join(" | ")
}

fn next_line(output: &mut impl BufRead) -> Option<String> {
    let mut line = Vec::new();
    output.take(MAX_LINE_BYTES).read_until(b'\n', &mut line).ok()?;
    if *line.last()? != b'\n' {
        output.skip_until(b'\n').ok()?;
    }
    Some(String::from_utf8_lossy(&line).replace(char::is_control, " ").trim().into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_outlasts_its_stack_trace() {
        let console = format!(
            "qemu: warning: TCG doesn't support requested feature: x\ncause\r\n\r\n\
             Kernel panic - not syncing\r\n{}",
            " frame+0x1/0x2\r\n".repeat(50)
        );
        assert_eq!(read(console.as_bytes()), "cause | Kernel panic - not syncing");
    }

    #[test]
    fn only_the_last_lines_are_kept_short_and_plain() {
        let console = format!("1\n2\n3\n{}\n\x1b[2J\nunfinished", "x".repeat(100_000));
        let expected = format!("3 | {} | [2J | unfinished", "x".repeat(240));
        assert_eq!(read(console.as_bytes()), expected);
    }
}
