//! `--pass-on` and `--fail-on`: a verdict from the guest's output.
//!
//! The first line that matches either pattern decides, so the verdict does not depend on how soon
//! the guest is stopped. A line that has no newline yet is not judged at once, since `tests done`
//! may go on `: 3 failed`. It is judged after a pause, or when the run has ended.

use std::time::{Duration, Instant};

use crate::lines::Lines;
use crate::{Outcome, Pattern, status};

/// After this long without output, an unfinished line is treated as a prompt.
const PROMPT_DELAY: Duration = Duration::from_secs(1);
const MAX_QUOTED_CHARS: usize = 200;

#[derive(Debug, PartialEq, Eq)]
enum Verdict {
    Pass,
    Fail { line: String },
}

struct Rules {
    pass: Vec<Pattern>,
    fail: Vec<Pattern>,
}

impl Rules {
    fn judge(&self, line: &str) -> Option<Verdict> {
        let matches = |patterns: &[Pattern]| patterns.iter().any(|it| it.0.is_match(line));
        if matches(&self.fail) {
            return Some(Verdict::Fail { line: line.chars().take(MAX_QUOTED_CHARS).collect() });
        }
        matches(&self.pass).then_some(Verdict::Pass)
    }
}

pub(crate) struct OutputMatcher {
    rules: Rules,
    lines: Lines,
    /// When the unfinished line of each source is to be judged.
    due: [Option<Instant>; 3],
    verdict: Option<Verdict>,
}

impl OutputMatcher {
    pub(crate) fn new(pass: &[Pattern], fail: &[Pattern]) -> Self {
        let rules = Rules { pass: pass.to_vec(), fail: fail.to_vec() };
        Self { rules, lines: Lines::default(), due: [None; 3], verdict: None }
    }

    /// Whether a line could still decide the run.
    pub(crate) fn is_waiting(&self) -> bool {
        self.verdict.is_none() && !(self.rules.pass.is_empty() && self.rules.fail.is_empty())
    }

    /// Takes the next `bytes` of a [source](crate::lines::source). True if they decide the run.
    pub(crate) fn read(&mut self, source: usize, bytes: &[u8]) -> bool {
        if !self.is_waiting() {
            return false;
        }
        self.lines.read(source, bytes, |line| {
            self.verdict = self.verdict.take().or_else(|| self.rules.judge(line));
        });
        self.due[source] = (!bytes.ends_with(b"\n")).then(|| Instant::now() + PROMPT_DELAY);
        self.verdict.is_some()
    }

    /// When to call [`Self::match_due_lines`], unless more is written first.
    pub(crate) fn deadline(&self) -> Option<Instant> {
        if self.is_waiting() { self.due.into_iter().flatten().min() } else { None }
    }

    /// Judges the unfinished lines that are due by `now`. True if they decide the run.
    pub(crate) fn match_due_lines(&mut self, now: Instant) -> bool {
        if !self.is_waiting() {
            return false;
        }
        let due = self.due.iter_mut().enumerate();
        let due = due.filter_map(|(source, due)| due.take_if(|it| *it <= now).map(|_| source));
        let verdicts = due.filter_map(|source| self.rules.judge(&self.lines.unfinished(source)?));
        self.verdict = verdicts.max_by_key(|it| *it != Verdict::Pass);
        self.verdict.is_some()
    }

    /// Judges every unfinished line, since no more output will come.
    pub(crate) fn flush(&mut self) {
        self.match_due_lines(Instant::now() + PROMPT_DELAY);
    }

    /// The outcome of a run that would otherwise have had `outcome`.
    pub(crate) fn amend(&self, outcome: Outcome) -> Outcome {
        match &self.verdict {
            Some(Verdict::Pass) => Outcome::orderly(0, "a line matched --pass-on"),
            Some(Verdict::Fail { line }) => {
                let reason = format!("a line matched --fail-on: {line}");
                Outcome { console: outcome.console, ..Outcome::abrupt(status::CRASH, reason) }
            }
            None if self.rules.pass.is_empty() => outcome,
            None => Outcome {
                status: if outcome.is_orderly { status::CRASH } else { outcome.status },
                reason: format!("{}, and no line matched --pass-on", outcome.reason),
                is_orderly: false,
                ..outcome
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matcher(pass: &str, fail: &str) -> OutputMatcher {
        OutputMatcher::new(&[pass.parse().unwrap()], &[fail.parse().unwrap()])
    }

    #[test]
    fn the_verdict_is_the_same_wherever_the_text_is_cut() {
        let text = b"3 tests\r\ndone: 1 failed\r\ndone\r\n";
        for cut in 1..text.len() {
            let mut matcher = matcher("^done", "[1-9] failed$");
            assert_ne!(matcher.read(0, &text[..cut]), matcher.read(0, &text[cut..]));
            assert_eq!(matcher.verdict, Some(Verdict::Fail { line: "done: 1 failed".into() }));
        }
    }

    #[test]
    fn a_prompt_is_judged_after_a_silence_of_its_own_source() {
        let (mut matcher, before) = (matcher("^login: $", "panic"), Instant::now());
        assert!(!matcher.read(0, b"\n\rlogin: ") && !matcher.match_due_lines(before));
        let deadline = matcher.deadline().unwrap();
        assert!(!matcher.read(1, b"chatter\n"));
        assert!(matcher.match_due_lines(deadline));
        assert_eq!((matcher.deadline(), matcher.verdict), (None, Some(Verdict::Pass)));
    }

    #[test]
    fn a_word_is_found_anywhere_in_an_endless_line() {
        for at in [0, 65_535, 200_000] {
            let text = [vec![b'.'; at], b"FAIL".to_vec(), vec![b'.'; 100_000]].concat();
            let mut matcher = matcher("PASS", "FAIL");
            assert!(text.chunks(1).any(|byte| matcher.read(0, byte)), "{at}");
        }
    }
}
