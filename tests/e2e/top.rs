//! What a terminal shows: `top`, and the status line. The vt100 crate plays the terminal.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::num::NonZeroU16;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use libtest_mimic::Trial;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Signal, kill_process};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, Winsize};

use crate::support::{Needs, Scratch, assert_has, finish};
use crate::trials;

/// Only a failing test waits this long.
const PATIENCE: Duration = Duration::from_secs(180);
const ROWS: NonZeroU16 = NonZeroU16::new(24).unwrap();
const BUSY: &str = "--kernel busy --cpus 2 --timeout 170 -F 200";

pub fn tests() -> Vec<Trial> {
    trials![Needs::Nothing;
        the_screen_follows_keys_and_resizes,
        a_signal_restores_the_terminal,
        a_pipe_gets_harmless_snapshots_until_it_closes,
        the_status_line_gives_way_to_the_guest,
        there_is_no_status_line_in_a_pipe_or_when_quiet,
        man_pages_and_completions_cover_the_subcommands,
        a_closed_pipe_is_no_error,
    ]
}

/// `tprof-vmm` on a pseudo-terminal.
pub struct Session {
    master: File,
    pub child: Child,
    terminal: vt100::Parser,
    /// All that it has written.
    bytes: Vec<u8>,
    first_modes: String,
}

impl Session {
    pub fn start(command: Command) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = File::from(pty::openpt(flags).unwrap());
        pty::unlockpt(&master).unwrap();
        set_size(&master, 100);
        let first_modes = modes(&master);
        let slave = || pty::ioctl_tiocgptpeer(&master, flags).unwrap();
        // setsid(1) makes it the controlling terminal, so the tests' own is left alone.
        let mut session = Command::new("setsid");
        session.args(["--ctty", "env", "--default-signal=HUP"]);
        session.arg(command.get_program()).args(command.get_args());
        session.current_dir(command.get_current_dir().unwrap()).env("TERM", "xterm");
        let child = session.stdin(slave()).stdout(slave()).stderr(slave()).spawn().unwrap();
        let terminal = vt100::Parser::new(ROWS, 100.try_into().unwrap(), 0);
        Self { master, child, terminal, bytes: Vec::new(), first_modes }
    }

    fn text(&self) -> String {
        self.terminal.screen().contents()
    }

    /// Takes in more output. False once the terminal's other end is closed.
    fn read(&mut self) -> bool {
        let patience = Timespec::try_from(PATIENCE).unwrap();
        let ready = poll(&mut [PollFd::new(&self.master, PollFlags::IN)], Some(&patience));
        assert_eq!(ready, Ok(1), "nothing more came:\n{}", self.text());
        let mut buffer = [0; 4096];
        let length = self.master.read(&mut buffer).unwrap_or(0);
        self.terminal.process(&buffer[..length]);
        self.bytes.extend(&buffer[..length]);
        length != 0
    }

    #[track_caller]
    pub fn wait_for(&mut self, shown: impl Fn(&str) -> bool) {
        let start = Instant::now();
        while !shown(&self.text()) {
            assert!(self.read() && start.elapsed() < PATIENCE, "not shown:\n{}", self.text());
        }
    }

    fn press(&mut self, key: u8) {
        self.master.write_all(&[key]).unwrap();
    }

    pub fn type_in(&mut self, keys: &str) {
        self.master.write_all(keys.as_bytes()).unwrap();
    }

    pub fn resize(&mut self, columns: u16) {
        self.terminal.set_size(ROWS, columns.try_into().unwrap());
        set_size(&self.master, columns);
    }

    /// Waits for the end, checks that the terminal is as it was, and returns what it shows.
    #[track_caller]
    pub fn expect(&mut self, status: i32) -> String {
        while self.read() {}
        assert_eq!(self.child.wait().unwrap().code(), Some(status), "{}", self.text());
        assert_eq!(modes(&self.master), self.first_modes);
        assert!(
            !self.terminal.screen().alternate_screen() && !self.terminal.screen().hide_cursor()
        );
        self.text()
    }

    pub fn has_new_modes(&self) -> bool {
        modes(&self.master) != self.first_modes
    }

    /// Closes the terminal, as a lost connection does, and returns the exit status.
    pub fn hang_up(&mut self) -> Option<i32> {
        self.master = File::open("/dev/null").unwrap();
        self.child.wait().unwrap().code()
    }

    pub fn wait_until_written(&mut self, text: &str) {
        while !self.wrote(text) {
            assert!(self.read(), "{}", self.text());
        }
    }

    pub fn wrote(&self, text: &str) -> bool {
        String::from_utf8_lossy(&self.bytes).contains(text)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        _ = self.child.kill();
    }
}

fn set_size(terminal: &File, ws_col: u16) {
    let size = Winsize { ws_row: ROWS.get(), ws_col, ws_xpixel: 0, ws_ypixel: 0 };
    termios::tcsetwinsize(terminal, size).unwrap();
}

fn modes(terminal: &File) -> String {
    format!("{:?}", termios::tcgetattr(terminal).unwrap())
}

fn with_guest(flags: &str) -> Scratch {
    let dir = Scratch::new();
    dir.bare_metal("busy", flags);
    dir
}

/// The first row under the titles.
fn top_row(text: &str) -> &str {
    text.lines().skip_while(|line| !line.contains("share")).nth(1).unwrap_or_default()
}

/// How long the view covers and how long the run has lasted, as the heading has them.
fn spans(text: &str) -> Option<(&str, &str)> {
    text.lines().next()?.trim_end().split_once("accumulated over ")?.1.split_once(" of ")
}

fn the_screen_follows_keys_and_resizes() {
    let dir = with_guest("");
    let mut top = Session::start(dir.vmm(&format!("top -i 0.2 {BUSY}"), &[]));
    top.wait_for(|it| top_row(it).contains(" hot ") && it.contains("cpu1"));
    top.wait_for(|it| it.contains(r"\u{1b}[2Jhalf a line") && it.contains(" throttled"));
    assert!(top.terminal.screen().alternate_screen());

    // The titles up to cpu0 take 39 cells, so a view that was merely cut off would end in "cp".
    top.resize(43);
    top.wait_for(|it| it.lines().any(|line| line.trim_end().ends_with("cpu0")));
    top.resize(100);
    top.wait_for(|it| it.contains("cpu1"));

    top.press(b'a');
    top.wait_for(|it| spans(it).is_some_and(|(view, run)| view == run));
    top.press(b'z');
    top.wait_for(|it| spans(it).is_some_and(|(view, _)| view == "0 ns"));
    top.press(b'c');
    top.wait_for(|it| it.contains("cpu1 +") && top_row(it).contains(" hot "));
    top.press(b'q');
    let left = top.expect(0);
    assert_has(&left, "half a line\n");
    assert_has(top_row(&left), " hot ");
}

fn a_signal_restores_the_terminal() {
    let dir = with_guest("");
    for (signal, status) in [(Some(Signal::TERM), 143), (Some(Signal::HUP), 129), (None, 130)] {
        let mut top = Session::start(dir.vmm(&format!("top -i 0.1 {BUSY}"), &[]));
        top.wait_for(|it| top_row(it).contains(" hot "));
        match signal {
            Some(signal) => kill_process(Pid::from_child(&top.child), signal).unwrap(),
            None => top.press(0x03),
        }
        top.expect(status);
    }
}

fn a_pipe_gets_harmless_snapshots_until_it_closes() {
    let dir = with_guest("");
    dir.sh(r#"objcopy --redefine-sym "hot=$(printf 'hot\033[31m\nx')" busy"#);
    let mut top = dir.vmm(&format!("top -u -i 0.1 {BUSY}"), &[]).spawn().unwrap();
    let lines = BufReader::new(top.stdout.take().unwrap()).lines().map(Result::unwrap);
    let rows: Vec<_> = lines.filter(|line| line.contains(" hot")).take(3).collect();
    assert_eq!(rows.len(), 3);
    rows.iter().for_each(|row| assert_has(row, r" hot\u{1b}[31m\nx "));
    finish(top, b"").expect(0);
    assert!(!dir.path("tprof.out").exists());
}

fn the_status_line_gives_way_to_the_guest() {
    let dir = with_guest("-DFINISH");
    let mut monitor = Session::start(dir.vmm("--kernel busy", &[]));
    let left = monitor.expect(7);
    assert!(monitor.wrote("\rtprof-vmm: running, ") && monitor.wrote(" samples\x1b[K"));
    assert_has(&left, "half a line and the rest\nkernel ");
    assert!(!left.contains("tprof-vmm: running"), "{left}");
}

fn there_is_no_status_line_in_a_pipe_or_when_quiet() {
    let dir = with_guest("-DFINISH");
    let piped = dir.vmm("run --kernel busy", &[]).env("TERM", "xterm").spawn().unwrap();
    assert!(!finish(piped, b"").expect(7).stderr.contains(['\r', '\x1b']));
    let mut quiet = Session::start(dir.vmm("-q --kernel busy", &[]));
    quiet.expect(7);
    assert!(!quiet.wrote("\x1b[K"));
}

fn man_pages_and_completions_cover_the_subcommands() {
    let dir = Scratch::new();
    dir.run("man pages/man1").expect(0);
    let help = dir.run("--help").expect(0).stdout();
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let names = listed.take_while(|line| !line.is_empty()).filter(|line| !line.starts_with("   "));
    let names: Vec<_> = names.filter_map(|line| line.split_whitespace().next()).collect();
    assert!(names.contains(&"top"), "{help}");
    for name in names.into_iter().filter(|&name| name != "help") {
        assert_has(&dir.read(&format!("pages/man1/tprof-vmm-{name}.1")), "Examples:");
    }
    dir.write("script", dir.run("completions bash").expect(0).bytes);
    let complete = "source ./script; COMP_WORDS=(tprof-vmm top --accu); COMP_CWORD=2; \
                    $(complete -p tprof-vmm | grep -o '_tprof[a-z_-]*') tprof-vmm --accu top; \
                    echo $COMPREPLY";
    let bash = dir.command("bash").args(["-c", complete]).spawn().unwrap();
    finish(bash, b"").expect(0).prints("--accumulate");
}

fn a_closed_pipe_is_no_error() {
    let dir = Scratch::new();
    for words in ["doctor", "--help", "completions zsh"] {
        let (_, closed) = std::io::pipe().unwrap();
        let ended = finish(dir.vmm(words, &[]).stdout(closed).spawn().unwrap(), b"");
        assert_eq!(ended.expect(0).stderr, "");
    }
}
