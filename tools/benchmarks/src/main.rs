//! Measures tprof-vmm side by side with its floors and its peers. `tools/bench` builds and runs it,
//! and `docs/internals/performance.md` explains each row.

mod debug_info;
mod emulated;
mod exact;
mod exits;
mod files;
mod floor;
mod row;
mod sampling;
mod startup;
mod survey;
mod sys;
mod system;
mod work_dir;
mod workloads;

use std::env;
use std::time::Instant;

use anyhow::{Result, bail};

use crate::row::Row;
use crate::work_dir::WorkDir;

/// Some rows that are measured together.
struct Suite {
    name: &'static str,
    /// Whether it runs when none is named.
    is_default: bool,
    run: fn(&WorkDir) -> Result<Vec<Row>>,
}

const SUITES: [Suite; 12] = [
    Suite { name: "exits", is_default: true, run: exits::run },
    Suite { name: "sampling", is_default: true, run: sampling::run },
    Suite { name: "attach", is_default: true, run: sampling::attach::run },
    Suite { name: "off-cpu", is_default: true, run: sampling::off_cpu::run },
    Suite { name: "exact", is_default: true, run: exact::run },
    Suite { name: "exact-linux", is_default: true, run: exact::linux },
    Suite { name: "startup", is_default: true, run: startup::run },
    Suite { name: "files", is_default: true, run: files::run },
    Suite { name: "debug-info", is_default: true, run: debug_info::run },
    Suite { name: "survey", is_default: true, run: survey::run },
    Suite { name: "workloads", is_default: false, run: workloads::run },
    Suite { name: "long-run", is_default: false, run: files::long_run },
];

/// The parts of suites that run on the emulated host, by the name that [`emulated::run`] takes.
const INSIDE: [(&str, emulated::Part); 5] = [
    ("sampling", sampling::inside),
    ("attach", sampling::attach::inside),
    ("off-cpu", sampling::off_cpu::inside),
    ("startup", startup::inside),
    ("workloads", workloads::inside),
];

fn main() -> Result<()> {
    if tprof_emulated_host::inside::is_inside() {
        return emulated::serve(&INSIDE);
    }
    let words: Vec<String> = env::args().skip(1).collect();
    if let [floor::COMMAND, guest] = words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        return floor::run(guest.as_ref());
    }
    if let Some(word) = words.iter().find(|&word| SUITES.iter().all(|suite| suite.name != word)) {
        bail!("no suite is called {word:?}; there are {}", SUITES.map(|it| it.name).join(", "));
    }

    let (dir, started, mut rows) = (WorkDir::new()?, Instant::now(), Vec::new());
    let is_wanted =
        |it: &&Suite| words.iter().any(|word| word == it.name) || words.is_empty() && it.is_default;
    for suite in SUITES.iter().filter(is_wanted) {
        eprintln!("bench: {} s: {}", started.elapsed().as_secs(), suite.name);
        // The rows so far have taken minutes.
        let measured = (suite.run)(&dir).inspect_err(|_| row::print(&mut rows))?;
        rows.extend(measured);
    }
    row::print(&mut rows);
    eprintln!("bench: done in {} s", started.elapsed().as_secs());
    Ok(())
}
