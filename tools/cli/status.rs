//! The status line: what a run is doing, on the last line of a terminal.
//!
//! The line shares the terminal with the guest. It is erased before anything else is written, and
//! is not drawn while the guest's last line is unfinished. There is none when standard output is a
//! pipe, because the program at the other end may write to the terminal at any time.

use std::io::{self, IsTerminal, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tprof_files::stderr;
use tprof_profile::{Batch, Sample};
use tprof_runner::{Stage, Stream, Update, Watcher};

use crate::terminal;

/// Also the time before the line first shows, so that short work has none.
const TICK: Duration = Duration::from_millis(200);
/// ECMA-48's EL: erase from the cursor to the end of the line.
const ERASE: &str = "\x1b[K";

static IS_SILENCED: AtomicBool = AtomicBool::new(false);

/// Turns the status line off for good.
pub fn silence() {
    IS_SILENCED.store(true, Ordering::Relaxed);
}

/// Names a stage; `None` is the work before the first.
pub fn describe(stage: Option<Stage>) -> &'static str {
    match stage {
        None => "reading the kernel",
        Some(Stage::StartingHost) => "starting the emulated host",
        Some(Stage::Booting) => "booting",
        Some(_) => "running",
    }
}

/// Keeps the line up to date, and erases it when dropped.
pub struct Status(Arc<Mutex<Line>>);

#[derive(Default)]
struct Line {
    is_on: bool,
    stops_when_running: bool,
    is_drawn: bool,
    guest_is_mid_line: bool,
    started: Option<Instant>,
    stage: Option<Stage>,
    samples: u64,
    lost: u64,
    throttled: u64,
}

impl Status {
    pub fn start() -> Self {
        let is_on = !IS_SILENCED.load(Ordering::Relaxed)
            && terminal::is_screen(Stream::Stderr)
            && !terminal::output_is_piped();
        let started = Some(Instant::now());
        let line = Arc::new(Mutex::new(Line { is_on, started, ..Line::default() }));
        if is_on {
            let line = Arc::downgrade(&line);
            thread::spawn(move || {
                loop {
                    thread::sleep(TICK);
                    let Some(line) = line.upgrade() else { return };
                    line.lock().draw();
                }
            });
        }
        Self(line)
    }

    /// Erases the line, and draws it no more.
    pub fn stop(&self) {
        let mut line = self.0.lock();
        line.erase();
        line.is_on = false;
    }

    /// The same, once the boot is over.
    pub fn stop_when_running(&self) {
        self.0.lock().stops_when_running = true;
    }

    /// A watcher that feeds the line, and erases it while `inner` prints.
    pub fn wrap(self, inner: &mut dyn Watcher) -> impl Watcher {
        StatusWatcher { status: self, inner }
    }
}

impl Drop for Status {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Line {
    fn draw(&mut self) {
        if !self.is_on || self.guest_is_mid_line || terminal::is_background(io::stderr()) {
            return;
        }
        let seconds = self.started.map_or(0.0, |it| it.elapsed().as_secs_f64());
        let mut text = format!("tprof-vmm: {}, {seconds:.1} s", describe(self.stage));
        let counts =
            [(self.samples, "samples"), (self.lost, "lost"), (self.throttled, "throttled")];
        for (count, what) in counts.into_iter().filter(|(count, _)| *count != 0) {
            text += &format!(", {count} {what}");
        }
        // A line that wraps could not be erased.
        let columns = rustix::termios::tcgetwinsize(io::stderr()).map_or(0, |size| size.ws_col);
        text.truncate(columns.checked_sub(1).map_or(usize::MAX, usize::from));
        _ = stderr().write_all(format!("\r{text}{ERASE}").as_bytes());
        self.is_drawn = true;
    }

    fn count(&mut self, batch: &Batch) {
        self.samples += batch.samples.iter().map(Sample::weight).sum::<u64>();
        if let Some(totals) = &batch.totals {
            self.lost = totals.events.iter().map(|event| event.lost).sum();
            self.throttled = totals.events.iter().map(|event| event.throttled).sum();
        }
    }

    fn erase(&mut self) {
        if std::mem::take(&mut self.is_drawn) {
            _ = stderr().write_all(format!("\r{ERASE}").as_bytes());
        }
    }
}

struct StatusWatcher<'a> {
    status: Status,
    inner: &'a mut dyn Watcher,
}

impl StatusWatcher<'_> {
    fn with_line_erased<T>(&mut self, print: impl FnOnce(&mut dyn Watcher, &mut Line) -> T) -> T {
        let mut line = self.status.0.lock();
        let was_drawn = line.is_drawn;
        line.erase();
        let result = print(self.inner, &mut line);
        if was_drawn {
            line.draw();
        }
        result
    }
}

impl Watcher for StatusWatcher<'_> {
    fn update(&mut self, update: Update<'_>) {
        self.with_line_erased(|inner, line| {
            match update {
                Update::Stage(Stage::Running) if line.stops_when_running => line.is_on = false,
                Update::Stage(stage) => line.stage = Some(stage),
                Update::Recorded(batch) => line.count(batch),
                _ => {}
            }
            inner.update(update);
        });
    }

    fn output(&mut self, stream: Stream, bytes: &[u8]) -> io::Result<()> {
        let is_terminal = stream == Stream::Stderr || io::stdout().is_terminal();
        terminal::stop_on_hang_up(match bytes.last() {
            Some(&last) if is_terminal => self.with_line_erased(|inner, line| {
                line.guest_is_mid_line = last != b'\n';
                inner.output(stream, bytes)
            }),
            _ => self.inner.output(stream, bytes),
        })
    }
}
