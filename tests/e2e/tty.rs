//! Commands that have a terminal.

use libtest_mimic::Trial;

use crate::support::{Needs, Scratch, finish, kernel};
use crate::top::Session;
use crate::trials;

const RUN: &str = "run --timeout 170 --kernel";

pub fn tests() -> Vec<Trial> {
    trials![Needs::Nothing;
        a_bare_shell_has_job_control_and_follows_the_window,
        piped_input_ends_for_every_reader,
        a_terminal_is_refused_where_it_cannot_work,
    ]
}

fn is_at_prompt(screen: &str) -> bool {
    screen.trim_end().ends_with('#')
}

fn a_bare_shell_has_job_control_and_follows_the_window() {
    let dir = Scratch::new();
    let mut shell = Session::start(dir.vmm(RUN, &[&kernel("6.12-cloud"), "--", "bash"]));
    // This is typed ahead, during the boot.
    shell.type_in("echo $(tty) $(stty size)\n");
    shell.wait_for(|it| it.contains("/dev/pts/0 24 100") && is_at_prompt(it));

    shell.type_in("tr a-z A-Z\none\n");
    shell.wait_for(|it| it.contains("ONE"));
    shell.type_in("\x1a");
    shell.wait_for(|it| it.contains("Stopped") && is_at_prompt(it));
    shell.type_in("fg\ntwo\n");
    shell.wait_for(|it| it.contains("TWO"));
    shell.type_in("\x03");
    shell.wait_for(is_at_prompt);
    shell.type_in("echo status $?\n");
    shell.wait_for(|it| it.contains("status 130") && is_at_prompt(it));

    // A line feed by itself keeps the column.
    shell.type_in("stty -opost; printf '\\r\\nabc\\ndef\\r\\n'; stty opost\n");
    shell.wait_for(|it| it.contains("\nabc\n   def\n") && is_at_prompt(it));

    shell.type_in(
        "sh -c 'trap \"stty size; exit\" WINCH; echo $((6 * 7))nd; while sleep .1; do :; done'\n",
    );
    shell.wait_for(|it| it.contains("42nd"));
    shell.resize(90);
    shell.wait_for(|it| it.contains("24 90") && is_at_prompt(it));

    shell.type_in("top -p $$\n");
    shell.wait_for(|it| it.contains("%CPU") && it.contains(" bash"));
    shell.type_in("q");
    shell.wait_for(is_at_prompt);

    // The user quits a program that has the alternate screen and has hidden the cursor.
    shell.type_in("printf '\\e[?1049h\\e[?25l%s' $((7 * 8))th; sleep 1000\n");
    shell.wait_for(|it| it.contains("56th"));
    shell.type_in("\x01x");
    shell.expect(0);
}

fn piped_input_ends_for_every_reader() {
    // The last shell edits lines itself. Nobody could resume the first, so init does.
    let script = "wc -c; wc -c; stty size </dev/tty >&2; kill -STOP $$; bash --norc; exit 7";
    let (dir, kernel) = (Scratch::new(), kernel("6.1-cloud"));
    let mut command = dir.vmm(RUN, &[&kernel, "--tty", "--", "sh", "-c", script]);
    let output = finish(command.spawn().unwrap(), b"abc\nde").expect(7).stdout();
    assert!(output.starts_with("6\r\n0\r\n24 80\r\n"), "{output:?}");
}

fn a_terminal_is_refused_where_it_cannot_work() {
    let (dir, kernel) = (Scratch::new(), kernel("6.1-cloud"));
    dir.run_with("top --tty --kernel", &[&kernel, "--", "sh"]).expect(125).says("top needs");
    dir.run_with("run --tty --kernel", &[&kernel]).expect(125).says("--tty is for a command");
}
