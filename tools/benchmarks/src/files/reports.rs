//! Every other report and export of the same million samples: against perf, and against a tenth of
//! the samples.

use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Result, ensure};

use crate::row::{Row, Target};
use crate::work_dir::WorkDir;

const PAIRS: usize = 3;
/// Every export of perf's begins with this, so its time is less than that of any whole pipeline.
const SCRIPT: &str = "script";

/// What a row is called, our words before the file, and perf's before `-i perf.data`.
const REPORTS: [(&str, &str, &str); 11] = [
    ("`--children`", "analyze --children", "report --stdio --children -g none --sort symbol"),
    (
        "`--callers`",
        "analyze --callers function_1",
        "report --stdio --no-children -g caller,callee --sort symbol -S function_1",
    ),
    ("`diff`", "diff FILE", "diff --sort symbol perf.data"),
    ("`folded`", "analyze -o out.folded", SCRIPT),
    ("`svg`", "analyze -o out.svg", SCRIPT),
    ("`pprof`", "analyze -o out.pb.gz", SCRIPT),
    ("`firefox`", "analyze -o out.json.gz", SCRIPT),
    ("`callgrind`", "analyze -o out.callgrind", SCRIPT),
    ("`gmon`", "analyze -o out.gmon", SCRIPT),
    ("`perf`", "analyze -o out.data", SCRIPT),
    ("`json`", "analyze --by comm,address -o out.json", SCRIPT),
];

fn milliseconds(mut command: Command) -> Result<f64> {
    let started = Instant::now();
    let done = command.stdin(Stdio::null()).stdout(Stdio::null()).output()?;
    ensure!(done.status.success(), "{command:?}: {}", String::from_utf8_lossy(&done.stderr));
    Ok(started.elapsed().as_secs_f64() * 1e3)
}

/// `dir` has `100k.out`, `1m.out`, and that as `perf.data`.
pub fn run(dir: &WorkDir) -> Result<Vec<Row>> {
    let ours = |words: &str, file| {
        milliseconds(dir.vmm(&format!("{} {file}", words.replace("FILE", file))))
    };
    let perf = |words: &str| {
        let (mut command, input) = (Command::new("perf"), words.starts_with("diff"));
        command.current_dir(dir.path("")).args(words.split(' '));
        command.args((!input).then_some("-i")).arg("perf.data");
        milliseconds(command)
    };
    let (mut versus_perf, mut tenfold) = (REPORTS.map(|_| Vec::new()), REPORTS.map(|_| Vec::new()));
    for _ in 0..PAIRS {
        let script = perf(SCRIPT)?;
        for (index, (_, words, peer)) in REPORTS.into_iter().enumerate() {
            let (small, large) = (ours(words, "100k.out")?, ours(words, "1m.out")?);
            versus_perf[index].push([large, if peer == SCRIPT { script } else { perf(peer)? }]);
            tenfold[index].push([large, small]);
        }
    }
    let mut rows = Vec::new();
    for (((name, _, peer), versus_perf), tenfold) in
        REPORTS.into_iter().zip(versus_perf).zip(tenfold)
    {
        let what = format!("{name} on 1 M samples");
        let peer = format!("`perf {}`", peer.split(' ').next().unwrap_or(peer));
        rows.push(Row::new(&what, &peer, "ms", Target::AtMost(0.2), versus_perf));
        rows.push(
            Row::new(&what, "100,000 samples", "ms", Target::AtMost(10.0), tenfold).of_growth(),
        );
    }
    Ok(rows)
}
