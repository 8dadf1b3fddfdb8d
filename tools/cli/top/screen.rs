//! The view on a whole terminal.
//!
//! The supervisor's thread adds to the [`Scene`], and a thread of its own draws it and reads the
//! keys, so those work while the guest is silent. Nothing else may write to the terminal meanwhile:
//! it goes to the [`Backlog`], whose end shows in a pane and which is written out afterwards.

use std::io::{self, BufWriter, IsTerminal, Write};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use ratatui::backend::CrosstermBackend;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::Style;
use ratatui::text::{Line, Text};
use ratatui::widgets::{Block, Borders, Paragraph};
use ratatui::{Frame, Terminal, TerminalOptions, Viewport};
use signal_hook::consts::{SIGHUP, SIGINT};
use tprof_profile::Batch;
use tprof_runner::{Interruption, RunHandle, Stage, Stream, Watcher, Whereabouts};

use super::Board;
use super::backlog::Backlog;
use super::tty::Tty;
use crate::guest::{self, Notices};
use crate::{status, terminal};

/// How soon a change or a resize shows.
const TICK: Duration = Duration::from_millis(50);
const PANE_LINES: usize = 5;
const CTRL_C: u8 = 0x03;
const CTRL_L: u8 = 0x0c;
const KEYS: &str = "a accumulate   c counters   z clear   q quit";

/// Has the terminal until it is dropped, and then leaves the output and the last view on it.
pub struct Screen {
    tty: Arc<Tty>,
    scene: Arc<Mutex<Scene>>,
    painter: Option<JoinHandle<()>>,
}

struct Scene {
    board: Board,
    backlog: Backlog,
    stage: Option<Stage>,
    has_changed: bool,
    is_over: bool,
}

impl Screen {
    pub fn open(board: Board, stream: Stream, handle: RunHandle) -> io::Result<Self> {
        let tty = Tty::take(stream)?;
        let backlog = Backlog::default();
        let scene = Scene { board, backlog, stage: None, has_changed: true, is_over: false };
        let scene = Arc::new(Mutex::new(scene));
        let painter = thread::Builder::new().name("screen".into()).spawn({
            let (tty, scene) = (tty.clone(), scene.clone());
            move || {
                if attend(&tty, &scene, &handle).is_err() {
                    handle.interrupt(terminal::interruption(SIGHUP));
                }
            }
        })?;
        Ok(Self { tty, scene, painter: Some(painter) })
    }

    fn change(&self) -> MutexGuard<'_, Scene> {
        let mut scene = lock(&self.scene);
        scene.has_changed = true;
        scene
    }

    /// Our own words, for standard error.
    fn say(&mut self, lines: &[u8]) {
        if io::stderr().is_terminal() {
            self.change().backlog.end_line();
        }
        _ = self.output(Stream::Stderr, lines);
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        self.change().is_over = true;
        self.painter.take().map(JoinHandle::join);
        self.tty.restore();
        let (mut scene, mut out) = (lock(&self.scene), self.tty.screen());
        _ = scene.backlog.replay(&mut out);
        if scene.board.live.has_begun() {
            let (columns, rows) = self.tty.size();
            // The rest of the screen is for the output's end, and the prompt.
            let rows = rows_that_fit(&scene.board, rows - rows / 3);
            _ = out.write_all(scene.board.text(columns.into(), rows).as_bytes());
        }
    }
}

impl Watcher for Screen {
    fn notice(&mut self, text: &str) {
        self.say(terminal::message(text).as_bytes());
    }

    fn stage(&mut self, stage: Stage) {
        self.change().stage = Some(stage);
    }

    fn output(&mut self, stream: Stream, bytes: &[u8]) -> io::Result<()> {
        if !terminal::is_terminal(stream) {
            return terminal::unless_hung_up(Notices.output(stream, bytes));
        }
        self.change().backlog.push(bytes);
        Ok(())
    }

    fn whereabouts(&mut self, cpu: &Whereabouts) {
        let mut lines = Vec::new();
        _ = guest::write_stack(cpu, &mut lines);
        self.say(&lines);
    }

    fn recorded(&mut self, batch: &Batch) {
        let mut scene = lock(&self.scene);
        let had_begun = scene.board.live.has_begun();
        match scene.board.add(batch) {
            Ok(is_over) => scene.has_changed |= is_over || !had_begun,
            Err(error) => {
                drop(scene);
                self.notice(&error.to_string());
            }
        }
    }
}

fn lock(scene: &Mutex<Scene>) -> MutexGuard<'_, Scene> {
    scene.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Draws and obeys keys until the run is over, or the terminal is gone.
fn attend(tty: &Tty, scene: &Mutex<Scene>, handle: &RunHandle) -> io::Result<()> {
    let backend = CrosstermBackend::new(BufWriter::new(tty.screen()));
    let mut area = Rect::ZERO;
    let options = TerminalOptions { viewport: Viewport::Fixed(area) };
    let mut terminal = Terminal::with_options(backend, options)?;
    while !lock(scene).is_over && !tty.is_restored() {
        let (columns, rows) = tty.size();
        if area != Rect::new(0, 0, columns, rows) {
            area = Rect::new(0, 0, columns, rows);
            terminal.resize(area)?;
            lock(scene).has_changed = true;
        }
        if std::mem::take(&mut lock(scene).has_changed) {
            terminal.draw(|frame| lock(scene).draw(frame))?;
        }
        for key in tty.keys(TICK)? {
            match key {
                b'q' => handle.interrupt(Interruption::Quit),
                CTRL_C => handle.interrupt(terminal::interruption(SIGINT)),
                CTRL_L => area = Rect::ZERO,
                _ => lock(scene).press(key),
            }
        }
    }
    Ok(())
}

/// The rows that each event can have, if the view is to take at most `height` lines.
fn rows_that_fit(board: &Board, height: u16) -> usize {
    let bare = board.live.snapshot(board.lens, 0, 0);
    let each = usize::from(height).saturating_sub(bare.heading.len()) / bare.tables.len().max(1);
    // A table has an empty line and its titles above it.
    each.saturating_sub(2).max(1)
}

impl Scene {
    fn press(&mut self, key: u8) {
        match key {
            b'a' => self.board.lens.accumulate ^= true,
            b'c' => self.board.lens.counters ^= true,
            b'z' => self.board.clear(),
            _ => return,
        }
        self.has_changed = true;
    }

    /// Uses no colour, only reverse video.
    fn draw(&self, frame: &mut Frame) {
        let area = frame.area();
        let output = self.backlog.last_lines(PANE_LINES.min(usize::from(area.height) / 5));
        let pane_height = if output.is_empty() { 0 } else { output.len() + 1 };
        let pane_height = Constraint::Length(pane_height.try_into().unwrap_or(0));
        let heights = [Constraint::Fill(1), pane_height, Constraint::Length(1)];
        let [view, pane, footer] = Layout::vertical(heights).areas(area);

        let rows = rows_that_fit(&self.board, view.height);
        let snapshot = self.board.live.snapshot(self.board.lens, view.width.into(), rows);
        let mut text = Text::from_iter(snapshot.heading);
        for mut table in snapshot.tables.into_iter().map(Vec::into_iter) {
            let titles = table.next().map(|titles| Line::styled(titles, Style::new().reversed()));
            text.extend([Line::default()].into_iter().chain(titles).chain(table.map(Line::from)));
        }
        frame.render_widget(text, view);
        let border = Block::new().borders(Borders::TOP).title("output ");
        frame.render_widget(Paragraph::new(Text::from_iter(output)).block(border), pane);
        let stage = status::describe(self.stage);
        frame.render_widget(Line::from(format!("{KEYS}   [{stage}]")), footer);
    }
}
