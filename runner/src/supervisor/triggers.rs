//! Watches for the times and lines of `--start-on` and `--stop-on`.

use std::thread;
use std::time::Instant;

use crate::lines::Lines;
use crate::link::Order;
use crate::link::window::WindowEvent;
use crate::{RunHandle, When};

#[derive(Default)]
pub(crate) struct StartStopTriggers {
    /// The triggers that have not fired yet.
    waiting: Vec<(When, WindowEvent)>,
    /// When sampling starts, once its timer is running.
    starts_at: Option<Instant>,
    lines: Lines,
}

impl StartStopTriggers {
    pub(crate) fn new(start: Option<When>, stop: Option<When>) -> Self {
        let waiting = [start.zip(Some(WindowEvent::Start)), stop.zip(Some(WindowEvent::Stop))];
        Self { waiting: waiting.into_iter().flatten().collect(), ..Self::default() }
    }

    /// Times count from this call.
    pub(crate) fn start_timers(&mut self, handle: &RunHandle) {
        self.waiting.retain(|&(ref when, event)| {
            let &When::After(time) = when else { return true };
            if event == WindowEvent::Start {
                self.starts_at = Instant::now().checked_add(time);
            }
            let handle = handle.clone();
            thread::spawn(move || {
                thread::sleep(time);
                handle.send(&Order::Window(event));
            });
            false
        });
    }

    /// Takes the next `bytes` of a [source](crate::lines::source), and returns what they trigger.
    pub(crate) fn read(&mut self, source: usize, bytes: &[u8]) -> Vec<WindowEvent> {
        let mut events = Vec::new();
        if self.waiting.iter().any(|it| matches!(it.0, When::Console(_))) {
            self.lines.read(source, bytes, |line| {
                let matches =
                    |it: &mut (When, _)| matches!(&it.0, When::Console(it) if it.is_match(line));
                events.extend(self.waiting.extract_if(.., matches).map(|(_, event)| event));
            });
        }
        events
    }

    /// The engine has seen the function that triggers `event`.
    pub(crate) fn reached(&mut self, event: WindowEvent) {
        self.waiting.retain(|it| it.1 != event);
    }

    /// A notice for each function that was never entered.
    pub(crate) fn never_reached(&self) -> impl Iterator<Item = String> {
        self.waiting.iter().filter_map(|(when, event)| {
            let flag = if *event == WindowEvent::Start { "--start-on" } else { "--stop-on" };
            Some(format!("{flag}: the guest never reached {}", when.symbol()?))
        })
    }

    /// A notice, if sampling never started.
    pub(crate) fn never_started(&self) -> Option<&'static str> {
        let by_line =
            self.waiting.iter().any(|it| matches!(it, (When::Console(_), WindowEvent::Start)));
        let by_time = self.starts_at.is_some_and(|start| start > Instant::now());
        let by_line = by_line.then_some("no line matched --start-on");
        by_line.or(by_time.then_some("the run ended before the time of --start-on"))
    }
}

#[cfg(test)]
mod tests {
    use super::WindowEvent::*;
    use super::*;

    #[test]
    fn a_line_matches_once_and_across_writes() {
        let mut triggers =
            StartStopTriggers::new("console:^go$".parse().ok(), "console:done".parse().ok());
        assert_eq!(triggers.read(0, b"ago\r\ng"), []);
        assert_eq!(triggers.read(1, b"o\n"), []);
        assert_eq!(triggers.read(0, b"o\r\ngo\r\nall done\r\n"), [Start, Stop]);
    }
}
