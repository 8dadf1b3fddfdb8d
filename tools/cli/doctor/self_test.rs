//! `doctor --self-test`: runs built-in guests whose results are known.
//!
//! Each check runs this program as a user would, so it meets the same seccomp filters and defaults.

use std::env;
use std::fs;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tempfile::TempDir;
use tprof_analyzer::printable;
use tprof_guest_images::{EXAMPLE_DRIVER, KNOWN_LOOPS};

use crate::terminal;

const DEMO_SHARES: [(&str, f64); 4] = [
    ("verify_checksum", 50.0),
    ("lookup_route", 30.0),
    ("parse_headers", 15.0),
    ("update_counters", 5.0),
];
/// With fewer samples than this, the shares tell nothing.
const MIN_SAMPLES: f64 = 100.0;
/// A hardware counter also sees the guest's start, and miscounts a little around each exit.
const COUNTER_ERROR: f64 = 0.01;
const MODELS: &[&str] = if cfg!(target_arch = "aarch64") { &["armv8"] } else { &["intel", "amd"] };
/// For one run of a guest. Each takes a few seconds.
const TIMEOUT: &str = "20";

/// A check that has not failed.
enum Verdict {
    Pass(String),
    /// This host lacks what it needs.
    Skip(String),
}

type Check = fn(&Host) -> Result<Verdict>;

const CHECKS: [(&str, Check); 5] = [
    ("known shares", known_shares),
    ("exact counts", exact_counts),
    ("overflow interrupts", overflow_interrupts),
    ("host counters", host_counters),
    ("flat profiles", flat_profiles),
];

/// Prints a verdict for each check on each host that guests would run on. False if any fails.
pub fn run(has_kvm: bool, needs_emulation: bool) -> Result<bool> {
    let mut passes = true;
    for (accel, _) in
        [("kvm", has_kvm), ("emulated", needs_emulation)].into_iter().filter(|it| it.1)
    {
        let host = Host::new(accel)?;
        for (name, check) in CHECKS {
            let (verdict, detail) = match check(&host) {
                Ok(Verdict::Pass(detail)) => ("pass", detail),
                Ok(Verdict::Skip(why)) => ("skip", why),
                Err(error) => ("FAIL", format!("{error:#}")),
            };
            passes &= verdict != "FAIL";
            let line = format!("{verdict}  {accel:<8}  {name:<19}  {}\n", printable(&detail));
            terminal::print(line.as_bytes())?;
        }
    }
    Ok(passes)
}

/// A source of KVM, and a folder with the guests to run on it.
struct Host {
    accel: &'static str,
    folder: TempDir,
}

impl Host {
    fn new(accel: &'static str) -> Result<Self> {
        let folder = tempfile::tempdir().context("cannot make a folder for the self-test")?;
        let [(short, _), (long, _)] = KNOWN_LOOPS;
        for (name, guest) in [("short", short), ("long", long), ("driver", EXAMPLE_DRIVER)] {
            fs::write(folder.path().join(name), guest)
                .context("cannot write a self-test's guest")?;
        }
        Ok(Self { accel, folder })
    }

    /// The standard output and error of this program with `args`, which must succeed.
    fn command(&self, args: &str) -> Result<[String; 2]> {
        let mut command = Command::new(env::current_exe()?);
        command.args(args.split(' ')).current_dir(&self.folder).stdin(Stdio::null());
        let ended = command.output().context("cannot run tprof-vmm")?;
        let [out, errors] =
            [ended.stdout, ended.stderr].map(|it| String::from_utf8_lossy(&it).into_owned());
        let messages: Vec<_> =
            out.lines().last().into_iter().chain(errors.lines().take(8)).collect();
        ensure!(ended.status.success(), "`{args}`, {}: {}", ended.status, messages.join("; "));
        Ok([out, errors])
    }

    fn guest(&self, args: &str) -> Result<[String; 2]> {
        self.command(&format!("{args} --accel {} --timeout {TIMEOUT}", self.accel))
    }

    /// The instructions that `count` finds with these `args`, and what counted them.
    fn instructions(&self, args: &str) -> Result<(u64, String)> {
        let [json, _] = self.guest(&format!("count -e instructions --format json {args}"))?;
        let event = &serde_json::from_str::<Value>(&json)?["events"][0];
        let count = event["count"].as_u64().context("nothing was counted")?;
        Ok((count, event["source"].as_str().unwrap_or_default().to_owned()))
    }

    /// Judges the last profile, which is of the demo guest.
    fn demo_shares(&self) -> Result<Verdict> {
        let report: Value = serde_json::from_str(&self.command("analyze --format json")?[0])?;
        let rows = report["rows"].as_array().context("the report has no rows")?;
        let of = |key: &str| {
            let row = |symbol| rows.iter().find(|row| row["symbol"] == symbol);
            DEMO_SHARES
                .map(|(symbol, _)| row(symbol).and_then(|it| it[key].as_f64()).unwrap_or(0.0))
        };
        let (periods, samples) = (of("periods"), of("samples").iter().sum::<f64>());
        let (own, all) = (periods.iter().sum::<f64>(), report["events"][0]["periods"].as_f64());
        ensure!(samples >= MIN_SAMPLES, "only {samples} samples are in the guest's functions");
        ensure!(all.is_some_and(|all| own > all / 2.0), "most of the profile is in other code");
        let shares = periods.map(|it| 100.0 * it / own);
        let shown = format!(
            "{} for 50/30/15/5, from {samples} samples of a {} source",
            shares.map(|it| format!("{it:.1}")).join("/"),
            report["events"][0]["source"].as_str().unwrap_or_default(),
        );
        // A busy machine gives few samples. Four standard errors are then more than 3 points.
        let tolerance = (4.0 * 50.0 / samples.sqrt()).max(3.0);
        let mut errors = shares.iter().zip(DEMO_SHARES).map(|(share, it)| (share - it.1).abs());
        ensure!(errors.all(|error| error <= tolerance), "{shown}");
        Ok(Verdict::Pass(shown))
    }
}

fn known_shares(host: &Host) -> Result<Verdict> {
    host.guest("monitor -F 4000")?;
    host.demo_shares()
}

fn exact_counts(host: &Host) -> Result<Verdict> {
    let (count, _) = host.instructions("--kernel short --exact --within known_loop")?;
    let shown = format!("{count} instructions for {}", KNOWN_LOOPS[0].1);
    ensure!(count == KNOWN_LOOPS[0].1, "{shown}");
    Ok(Verdict::Pass(shown))
}

/// The driver fails unless each period of its counters has an interrupt.
fn overflow_interrupts(host: &Host) -> Result<Verdict> {
    let of_model = |model| {
        let [out, _] =
            host.guest(&format!("run --kernel driver --pmu {model},clock=exact --pmu-check=deny"))?;
        let count = out.split_once("interrupts: all=").and_then(|it| it.1.split(' ').next());
        Ok(format!("{} on {model}", count.context("the driver counted no interrupts")?))
    };
    Ok(Verdict::Pass(MODELS.iter().map(of_model).collect::<Result<Vec<_>>>()?.join(", ")))
}

fn host_counters(host: &Host) -> Result<Verdict> {
    let lack = match tprof_sampler::check_host_pmu() {
        _ if host.accel == "emulated" => Some("the emulated host has no PMU".to_owned()),
        Err(why) => Some(why),
        Ok(()) if !tprof_machine::has_hardware_virtualization() => {
            Some("there is no vmx or svm".to_owned())
        }
        Ok(()) => None,
    };
    if let Some(why) = lack {
        return Ok(Verdict::Skip(why));
    }
    let ((count, source), known) = (host.instructions("--kernel long")?, KNOWN_LOOPS[1].1);
    let shown = format!("{count} instructions for {known}, from a {source} source");
    ensure!(count.abs_diff(known) as f64 <= COUNTER_ERROR * known as f64, "{shown}");
    Ok(Verdict::Pass(shown))
}

fn flat_profiles(host: &Host) -> Result<Verdict> {
    let [_, notices] = host.guest("monitor --call-graph flat -F 1999")?;
    match notices.lines().find_map(|line| line.split_once("stops the guest: ")) {
        Some((_, why)) => Ok(Verdict::Skip(why.to_owned())),
        None => host.demo_shares(),
    }
}
