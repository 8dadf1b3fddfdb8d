//! The view on a whole terminal.
//!
//! The supervisor's thread adds to the [`ScreenState`], and a thread of its own draws it and reads
//! the keys, so those work while the guest is silent. Nothing else may write to the terminal
//! meanwhile: it goes to the [`Backlog`], whose end shows in a pane and which is written out
//! afterwards.

use std::io::{self, BufWriter, IsTerminal, Write};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use ratatui::backend::CrosstermBackend;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::Style;
use ratatui::text::{Line, Text};
use ratatui::widgets::{Block, Borders, Paragraph};
use ratatui::{Frame, Terminal, TerminalOptions, Viewport};
use signal_hook::consts::{SIGHUP, SIGINT};
use tprof_profile::Batch;
use tprof_runner::{Interruption, RunHandle, Stage, Stream, Update, Watcher};

use super::Dashboard;
use super::backlog::Backlog;
use super::tty::{ESCAPE, Tty};
use crate::{guest, status, terminal};

/// How soon a change or a resize shows.
const TICK: Duration = Duration::from_millis(50);
const PANE_LINES: usize = 5;
const CTRL_C: u8 = 0x03;
const CTRL_L: u8 = 0x0c;
const KEYS: &str = "↑↓ Enter callers  o waiting  a accumulate  c counters  z clear  q quit";
const NO_WAITING: &str = "this guest's waiting cannot be shown; -e off-cpu says why";

/// Owns the terminal until it is dropped, and then leaves the output and the last view on it.
pub struct Screen {
    tty: Arc<Tty>,
    state: Arc<Mutex<ScreenState>>,
    ui_thread: Option<JoinHandle<()>>,
}

struct ScreenState {
    dashboard: Dashboard,
    backlog: Backlog,
    stage: Option<Stage>,
    has_changed: bool,
    is_over: bool,
    /// The row that has the cursor, and its symbol when it was last drawn.
    cursor: usize,
    selected: Option<String>,
    /// Whether that symbol's callers are shown, in place of the rows.
    shows_callers: bool,
}

impl Screen {
    pub fn open(dashboard: Dashboard, stream: Stream, handle: RunHandle) -> io::Result<Self> {
        let tty = Tty::take(stream)?;
        let (backlog, stage, is_over, cursor, selected, shows_callers) = Default::default();
        let state = ScreenState {
            dashboard,
            backlog,
            stage,
            has_changed: true,
            is_over,
            cursor,
            selected,
            shows_callers,
        };
        let state = Arc::new(Mutex::new(state));
        let ui_thread = thread::Builder::new().name("screen".into()).spawn({
            let (tty, state) = (tty.clone(), state.clone());
            move || {
                if ui_loop(&tty, &state, &handle).is_err() {
                    handle.interrupt(terminal::interruption(SIGHUP));
                }
            }
        })?;
        Ok(Self { tty, state, ui_thread: Some(ui_thread) })
    }

    /// Locks the state, and has it drawn again.
    fn lock_to_update(&self) -> MutexGuard<'_, ScreenState> {
        let mut state = self.state.lock();
        state.has_changed = true;
        state
    }

    /// Writes lines of our own to standard error.
    fn write_message(&mut self, lines: &[u8]) {
        if io::stderr().is_terminal() {
            self.lock_to_update().backlog.end_line();
        }
        _ = self.output(Stream::Stderr, lines);
    }

    fn add(&mut self, batch: &Batch) {
        let mut state = self.state.lock();
        let had_begun = state.dashboard.live.has_begun();
        match state.dashboard.add(batch) {
            Ok(has_ended) => state.has_changed |= has_ended || !had_begun,
            Err(error) => {
                drop(state);
                self.notice(&error.to_string());
            }
        }
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        self.lock_to_update().is_over = true;
        self.ui_thread.take().map(JoinHandle::join);
        self.tty.restore();
        let (mut state, mut out) = (self.state.lock(), self.tty.screen());
        _ = state.backlog.replay(&mut out);
        if state.dashboard.live.has_begun() {
            let (columns, rows) = self.tty.size();
            // The rest of the screen is for the output's end, and the prompt.
            let rows = rows_that_fit(&state.dashboard, rows - rows / 3);
            _ = out.write_all(state.dashboard.text(columns.into(), rows).as_bytes());
        }
    }
}

impl Watcher for Screen {
    fn update(&mut self, update: Update<'_>) {
        match update {
            Update::Notice(text) => self.write_message(terminal::message(text).as_bytes()),
            Update::Stage(stage) => self.lock_to_update().stage = Some(stage),
            Update::Backtrace(cpu) => {
                let mut lines = Vec::new();
                _ = guest::write_stack(cpu, &mut lines);
                self.write_message(&lines);
            }
            Update::Tasks(tasks) => {
                let mut lines = Vec::new();
                _ = guest::write_tasks(tasks, &mut lines);
                self.write_message(&lines);
            }
            Update::Recorded(batch) => self.add(batch),
            _ => {}
        }
    }

    fn output(&mut self, stream: Stream, bytes: &[u8]) -> io::Result<()> {
        if !stream.fd().is_terminal() {
            return terminal::stop_on_hang_up(stream.write_all(bytes));
        }
        self.lock_to_update().backlog.push(bytes);
        Ok(())
    }
}

/// Draws and handles keys until the run is over, or the terminal is gone.
fn ui_loop(tty: &Tty, state: &Mutex<ScreenState>, handle: &RunHandle) -> io::Result<()> {
    let backend = CrosstermBackend::new(BufWriter::new(tty.screen()));
    let mut area = Rect::ZERO;
    let options = TerminalOptions { viewport: Viewport::Fixed(area) };
    let mut terminal = Terminal::with_options(backend, options)?;
    while !state.lock().is_over && !tty.is_restored() {
        let (columns, rows) = tty.size();
        if area != Rect::new(0, 0, columns, rows) {
            area = Rect::new(0, 0, columns, rows);
            terminal.resize(area)?;
            state.lock().has_changed = true;
        }
        if std::mem::take(&mut state.lock().has_changed) {
            terminal.draw(|frame| state.lock().draw(frame))?;
        }
        for key in tty.keys(TICK)? {
            match key {
                b'q' => handle.interrupt(Interruption::Quit),
                CTRL_C => handle.interrupt(terminal::interruption(SIGINT)),
                CTRL_L => area = Rect::ZERO,
                _ => state.lock().handle_key(key),
            }
        }
    }
    Ok(())
}

/// The rows that each event can have, if the view is to take at most `height` lines.
fn rows_that_fit(dashboard: &Dashboard, height: u16) -> usize {
    let empty = dashboard.live.snapshot(dashboard.view, 0, 0);
    let each = usize::from(height).saturating_sub(empty.heading.len()) / empty.tables.len().max(1);
    // A table has an empty line and its titles above it.
    each.saturating_sub(2).max(1)
}

impl ScreenState {
    fn handle_key(&mut self, key: u8) {
        match key {
            b'a' => self.dashboard.view.accumulate ^= true,
            b'c' => self.dashboard.view.counters ^= true,
            b'z' => self.dashboard.clear(),
            b'o' if self.dashboard.live.has_waiting() => {
                self.dashboard.view.waiting = self.dashboard.view.waiting.map(|it| !it);
                (self.cursor, self.shows_callers) = (0, false);
            }
            b'o' => self.backlog.push(terminal::message(NO_WAITING).as_bytes()),
            b'\r' | b'\n' => self.shows_callers ^= true,
            ESCAPE => self.shows_callers = false,
            b'k' if !self.shows_callers => self.cursor = self.cursor.saturating_sub(1),
            b'j' if !self.shows_callers => self.cursor += 1,
            _ => return,
        }
        self.has_changed = true;
    }

    /// Uses no colour.
    fn draw(&mut self, frame: &mut Frame) {
        let area = frame.area();
        let output = self.backlog.last_lines(PANE_LINES.min(usize::from(area.height) / 5));
        let pane_height = if output.is_empty() { 0 } else { output.len() + 1 };
        let pane_height = Constraint::Length(pane_height.try_into().unwrap_or(0));
        let heights = [Constraint::Fill(1), pane_height, Constraint::Length(1)];
        let [tables, pane, footer] = Layout::vertical(heights).areas(area);

        let rows = rows_that_fit(&self.dashboard, tables.height);
        let Dashboard { live, view, .. } = &self.dashboard;
        let snapshot = match self.selected.as_ref().filter(|_| self.shows_callers) {
            Some(symbol) => live.callers(*view, symbol, rows),
            None => {
                let snapshot = live.snapshot(*view, tables.width.into(), rows);
                self.cursor = self.cursor.min(snapshot.symbols.len().saturating_sub(1));
                self.selected = snapshot.symbols.get(self.cursor).cloned();
                snapshot
            }
        };
        let (mut text, mut row) = (Text::from_iter(snapshot.heading), 0..);
        for mut table in snapshot.tables.into_iter().map(Vec::into_iter) {
            let titles = table.next().map(|titles| Line::styled(titles, Style::new().reversed()));
            let lines =
                table.map(|line| match row.next() == Some(self.cursor) && !self.shows_callers {
                    true => Line::styled(line, Style::new().bold().underlined()),
                    false => Line::from(line),
                });
            text.extend([Line::default()].into_iter().chain(titles).chain(lines));
        }
        frame.render_widget(text, tables);
        let border = Block::new().borders(Borders::TOP).title("output ");
        frame.render_widget(Paragraph::new(Text::from_iter(output)).block(border), pane);
        let stage = status::describe(self.stage);
        frame.render_widget(Line::from(format!("[{stage}] {KEYS}")), footer);
    }
}
