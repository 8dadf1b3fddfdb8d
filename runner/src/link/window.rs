//! When sampling starts and stops.
//!
//! The engine knows when the command starts and ends, and follows that by itself, as it does a
//! function's entry, before the vCPU goes on. Times and patterns are watched for by the supervisor,
//! which then gives the order.

use std::str::FromStr;
use std::thread;
use std::time::{Duration, Instant};

use regex_lite::Regex;
use serde::{Deserialize, Serialize};

use crate::Remote;
use crate::link::Order;
use crate::verdict::lines::Lines;

/// A moment in a run.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum When {
    /// As a start, the guest's first instruction. As a stop, the start of the built-in init's work.
    Boot,
    /// This long after the command has started, or the guest if it has none.
    After(Duration),
    /// When a line of the console, or of the command's output, matches.
    Console(Regex),
    /// When a vCPU first enters the kernel's function of this name.
    Symbol(String),
}

impl When {
    pub(crate) fn symbol(&self) -> Option<String> {
        if let Self::Symbol(name) = self { Some(name.clone()) } else { None }
    }
}

impl FromStr for When {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Some(pattern) = text.strip_prefix("console:") {
            return Regex::new(pattern).map(Self::Console).map_err(|error| error.to_string());
        }
        if let Some(name) = text.strip_prefix("symbol:").filter(|it| !it.is_empty()) {
            return Ok(Self::Symbol(name.to_owned()));
        }
        let seconds = text.trim_end_matches('s').parse().ok();
        match seconds.and_then(|it| Duration::try_from_secs_f64(it).ok()) {
            Some(time) => Ok(Self::After(time)),
            None if text == "boot" => Ok(Self::Boot),
            None => Err("write boot, a number of seconds, console:REGEX or symbol:NAME".to_owned()),
        }
    }
}

/// What changes whether sampling is on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Cue {
    GuestStarted,
    InitStarted,
    /// The supervisor's orders, or a function's entry.
    Start,
    Stop,
    Toggle,
}

/// The engine's part.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Window {
    opens_on: Cue,
    closes_with_init: bool,
    is_open: bool,
    is_over: bool,
    /// Whether the user has turned it the other way.
    is_flipped: bool,
}

impl Window {
    pub(crate) fn new(start: Option<&When>, stop: Option<&When>, has_command: bool) -> Self {
        let opens_on = match start {
            None if has_command && !matches!(stop, Some(When::Boot)) => Cue::InitStarted,
            None | Some(When::Boot) => Cue::GuestStarted,
            Some(_) => Cue::Start,
        };
        let closes_with_init = matches!(stop, Some(When::Boot));
        Self { opens_on, closes_with_init, is_open: false, is_over: false, is_flipped: false }
    }

    /// Whether what is left of the boot would be sampled although it was not asked for.
    pub(crate) fn excludes_boot(&self) -> bool {
        self.opens_on != Cue::GuestStarted
    }

    /// Says whether sampling is on after `cue`.
    pub(crate) fn follow(&mut self, cue: Cue) -> bool {
        self.is_over |= cue == Cue::Stop || cue == Cue::InitStarted && self.closes_with_init;
        if cue == self.opens_on {
            (self.is_open, self.is_flipped) = (true, false);
        }
        self.is_flipped ^= cue == Cue::Toggle;
        !self.is_over && self.is_open != self.is_flipped
    }
}

/// The supervisor's part: the moments that are still to come.
pub(crate) struct Lookout {
    waiting: Vec<(When, Cue)>,
    /// The moment to start at, once its clock runs.
    starts_at: Option<Instant>,
    lines: Lines,
}

impl Lookout {
    pub(crate) fn new(start: Option<When>, stop: Option<When>) -> Self {
        let waiting = [start.zip(Some(Cue::Start)), stop.zip(Some(Cue::Stop))];
        Self {
            waiting: waiting.into_iter().flatten().collect(),
            starts_at: None,
            lines: Lines::default(),
        }
    }

    /// Times count from this call.
    pub(crate) fn start_clocks(&mut self, remote: &Remote) {
        self.waiting.retain(|&(ref when, cue)| {
            let &When::After(time) = when else { return true };
            if cue == Cue::Start {
                self.starts_at = Instant::now().checked_add(time);
            }
            let remote = remote.clone();
            thread::spawn(move || {
                thread::sleep(time);
                remote.send(&Order::Cue(cue));
            });
            false
        });
    }

    /// The cues that `bytes` give, as the next ones of text number `source`.
    pub(crate) fn read(&mut self, source: usize, bytes: &[u8]) -> Vec<Cue> {
        let mut cues = Vec::new();
        if self.waiting.iter().any(|it| matches!(it.0, When::Console(_))) {
            self.lines.read(source, bytes, |line| {
                let matches =
                    |it: &mut (When, _)| matches!(&it.0, When::Console(it) if it.is_match(line));
                cues.extend(self.waiting.extract_if(.., matches).map(|(_, cue)| cue));
            });
        }
        cues
    }

    /// The engine has seen the function that gives `cue`.
    pub(crate) fn reached(&mut self, cue: Cue) {
        self.waiting.retain(|it| it.1 != cue);
    }

    /// Names the functions that have not been entered.
    pub(crate) fn never_reached(&self) -> impl Iterator<Item = String> {
        self.waiting.iter().filter_map(|(when, cue)| {
            let flag = if *cue == Cue::Start { "--start-on" } else { "--stop-on" };
            Some(format!("{flag}: the guest never reached {}", when.symbol()?))
        })
    }

    /// Says so if the start is still to come.
    pub(crate) fn never_started(&self) -> Option<&'static str> {
        let by_line = self.waiting.iter().any(|it| matches!(it, (When::Console(_), Cue::Start)));
        let by_time = self.starts_at.is_some_and(|start| start > Instant::now());
        let by_line = by_line.then_some("no line matched --start-on");
        by_line.or(by_time.then_some("the run ended before the time of --start-on"))
    }
}

#[cfg(test)]
mod tests {
    use super::Cue::*;
    use super::*;

    fn states<const N: usize>(start: &str, stop: &str, cues: [Cue; N]) -> [bool; N] {
        let mut window = Window::new(start.parse().ok().as_ref(), stop.parse().ok().as_ref(), true);
        cues.map(|cue| window.follow(cue))
    }

    #[test]
    fn a_command_is_sampled_from_its_start_unless_told_otherwise() {
        let cues = [GuestStarted, InitStarted, Start, Stop];
        assert_eq!(states("", "", cues), [false, true, true, false]);
        assert_eq!(states("boot", "", cues), [true, true, true, false]);
        assert_eq!(states("2", "", cues), [false, false, true, false]);
        assert_eq!(states("", "boot", cues), [true, false, false, false]);
    }

    #[test]
    fn toggling_works_as_often_as_wanted_until_the_stop() {
        let cues = [InitStarted, Toggle, Toggle, Toggle, Toggle, Stop, Toggle];
        assert_eq!(states("", "", cues), [true, false, true, false, true, false, false]);
    }

    #[test]
    fn a_line_matches_once_and_across_writes() {
        let mut lookout = Lookout::new("console:^go$".parse().ok(), "console:done".parse().ok());
        assert_eq!(lookout.read(0, b"ago\r\ng"), []);
        assert_eq!(lookout.read(1, b"o\n"), []);
        assert_eq!(lookout.read(0, b"o\r\ngo\r\nall done\r\n"), [Start, Stop]);
    }
}
