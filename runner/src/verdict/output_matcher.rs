//! `--pass-on` and `--fail-on`: a verdict from the guest's own words.
//!
//! The first line that matches either pattern decides, so the verdict does not depend on how soon
//! the guest is stopped. A line that has no newline yet is not judged at once, since `tests done`
//! may go on `: 3 failed`. It is judged when its writer has fallen silent, or the run has ended.

use std::str::FromStr;
use std::time::{Duration, Instant};

use regex_lite::Regex;

use crate::verdict::lines::Lines;
use crate::{Outcome, status};

/// The silence after which an unfinished line is taken for a prompt.
const PATIENCE: Duration = Duration::from_secs(1);
/// How many characters of the deciding line are quoted.
const QUOTED: usize = 200;

/// A regular expression that is searched for in each line.
#[derive(Clone, Debug)]
pub struct Pattern(Regex);

impl FromStr for Pattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.is_empty() {
            return Err("an empty pattern would match any line".to_owned());
        }
        Regex::new(text).map(Self).map_err(|error| error.to_string())
    }
}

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
            return Some(Verdict::Fail { line: line.chars().take(QUOTED).collect() });
        }
        matches(&self.pass).then_some(Verdict::Pass)
    }
}

pub(crate) struct Referee {
    rules: Rules,
    lines: Lines,
    /// When the unfinished line of each source is to be judged.
    due: [Option<Instant>; 3],
    verdict: Option<Verdict>,
}

impl Referee {
    pub(crate) fn new(pass: &[Pattern], fail: &[Pattern]) -> Self {
        let rules = Rules { pass: pass.to_vec(), fail: fail.to_vec() };
        Self { rules, lines: Lines::default(), due: [None; 3], verdict: None }
    }

    /// Whether a line could still decide the run.
    pub(crate) fn is_waiting(&self) -> bool {
        self.verdict.is_none() && !(self.rules.pass.is_empty() && self.rules.fail.is_empty())
    }

    /// Takes the next `bytes` of a [`source`](crate::verdict::lines::source). True if they decide the run.
    pub(crate) fn read(&mut self, source: usize, bytes: &[u8]) -> bool {
        if !self.is_waiting() {
            return false;
        }
        self.lines.read(source, bytes, |line| {
            self.verdict = self.verdict.take().or_else(|| self.rules.judge(line));
        });
        self.due[source] = (!bytes.ends_with(b"\n")).then(|| Instant::now() + PATIENCE);
        self.verdict.is_some()
    }

    /// When to call [`Self::settle`], unless more is written first.
    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.due.into_iter().flatten().min().filter(|_| self.is_waiting())
    }

    /// Judges the unfinished lines that are due by `now`. True if they decide the run.
    pub(crate) fn settle(&mut self, now: Instant) -> bool {
        if !self.is_waiting() {
            return false;
        }
        let due = self.due.iter_mut().enumerate();
        let due = due.filter_map(|(source, due)| due.take_if(|it| *it <= now).map(|_| source));
        let verdicts = due.filter_map(|source| self.rules.judge(&self.lines.unfinished(source)?));
        self.verdict = verdicts.max_by_key(|it| *it != Verdict::Pass);
        self.verdict.is_some()
    }

    /// The guest has had its time, so its unfinished lines are whole.
    pub(crate) fn settle_all(&mut self) {
        self.settle(Instant::now() + PATIENCE);
    }

    /// The outcome of a run that would otherwise have had `outcome`.
    pub(crate) fn overrule(&self, outcome: Outcome) -> Outcome {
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

    fn referee(pass: &str, fail: &str) -> Referee {
        Referee::new(&[pass.parse().unwrap()], &[fail.parse().unwrap()])
    }

    #[test]
    fn the_verdict_is_the_same_wherever_the_text_is_cut() {
        let text = b"3 tests\r\ndone: 1 failed\r\ndone\r\n";
        for cut in 1..text.len() {
            let mut referee = referee("^done", "[1-9] failed$");
            assert_ne!(referee.read(0, &text[..cut]), referee.read(0, &text[cut..]));
            assert_eq!(referee.verdict, Some(Verdict::Fail { line: "done: 1 failed".into() }));
        }
    }

    #[test]
    fn a_prompt_is_judged_after_a_silence_of_its_own_source() {
        let (mut referee, before) = (referee("^login: $", "panic"), Instant::now());
        assert!(!referee.read(0, b"\n\rlogin: ") && !referee.settle(before));
        let deadline = referee.deadline().unwrap();
        assert!(!referee.read(1, b"chatter\n"));
        assert!(referee.settle(deadline));
        assert_eq!((referee.deadline(), referee.verdict), (None, Some(Verdict::Pass)));
    }

    #[test]
    fn a_word_is_found_anywhere_in_an_endless_line() {
        for at in [0, 65_535, 200_000] {
            let text = [vec![b'.'; at], b"FAIL".to_vec(), vec![b'.'; 100_000]].concat();
            let mut referee = referee("PASS", "FAIL");
            assert!(text.chunks(1).any(|byte| referee.read(0, byte)), "{at}");
        }
    }
}
