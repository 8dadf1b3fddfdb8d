//! `tprof-vmm list`: what can be counted here.

use std::fmt::Write as _;

use anyhow::{Context, bail};
use tprof_analyzer::{printable, source_name};
use tprof_sampler::{Catalog, Event, Listed, MAX_EVENTS, check_host_pmu};
use tprof_vpmu::{Check, Choice, Family, Quirk, Spec};

const WIDTH: usize = 100;

const ARM_HOST: &str =
    "Arm guests run on the emulated arm64 host, whose PMU counts cycles and instructions.";

const EXAMPLES: &str = "\
Examples:
  tprof-vmm list                        the events that this machine can count
  tprof-vmm list LsNotHaltedCyc r01c4   what these names stand for
  tprof-vmm list --pmu intel-v2         what a guest's driver would find, and the quirks";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Describe this model, such as intel, amd, armv8 or intel-v2,counters=2, instead of the host
    #[arg(long)]
    pmu: Option<String>,
    /// Show only these: what each stands for, and what would count it
    #[arg(value_name = "EVENT")]
    events: Vec<String>,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let mut out = String::new();
    match args.pmu.as_deref().map(str::parse).transpose().context("--pmu")? {
        Some(Choice::Model(spec)) => model(&mut out, &spec, &args.events)?,
        _ if args.events.is_empty() => host(&mut out)?,
        _ => named_events(&mut out, &args.events)?,
    }
    Ok(crate::terminal::print(out.as_bytes())?)
}

fn named_events(out: &mut String, lists: &[String]) -> anyhow::Result<()> {
    let events: Result<Vec<_>, _> = lists.iter().map(|it| Event::parse_list(it)).collect();
    let events = events?.concat();
    let width = events.iter().map(|it| it.to_string().len()).max().unwrap_or(0);
    for event in events {
        let name = event.to_string();
        let mut source = event.source();
        if let Some(statistic) = name.strip_prefix("kvm:") {
            let known = tprof_machine::statistic_names()?.iter().any(|it| it == statistic);
            if !known || source.is_err() {
                source = Err("KVM has no such statistic".to_owned());
            }
        }
        let source = source.map_or_else(|why| format!("no: {why}"), |it| source_name(it).into());
        let code = if event.counter.is_software() { "-".into() } else { event.counter.to_string() };
        writeln!(out, "{:width$}  {code:21}  {source}", printable(&name))?;
    }
    Ok(())
}

fn host(out: &mut String) -> anyhow::Result<()> {
    let catalog = Catalog::of_host();
    let counters = match (check_host_pmu(), catalog.counters) {
        (Err(why), _) => format!("none, because {why}"),
        (Ok(()), Some((general, fixed))) => {
            format!("{general} general and {fixed} fixed; more events than fit take turns")
        }
        (Ok(()), None) => "this CPU does not tell; more events than fit take turns".to_owned(),
    };
    writeln!(out, "Default event: cycles. A run takes up to {MAX_EVENTS} events.")?;
    writeln!(out, "Hardware counters: {counters}.")?;
    if !cfg!(target_arch = "aarch64") {
        writeln!(out, "{ARM_HOST}")?;
    }
    section(out, "Hardware events", &catalog.hardware)?;
    section(out, "Software events", &catalog.software)?;
    writeln!(out, "\nKVM's statistics (software, for count only)")?;
    match tprof_machine::statistic_names() {
        Ok(names) => wrap_words(out, "  ", names.iter().map(|name| format!("kvm:{name}")))?,
        Err(error) => writeln!(out, "  None here: {error}")?,
    }
    match &catalog.model {
        Ok((cpu, events)) => section(out, &format!("{cpu}, from libpfm4"), events)?,
        Err(why) => writeln!(out, "\nThis CPU's own events\n  None: {why}")?,
    }
    writeln!(out, "\nA raw code is written rHEX, as in r01c4.")?;
    Ok(quirks_and_checks(out, Quirk::all(), Check::all().map(|it| (it, it.rule())))?)
}

/// A line for each event that can be counted. The others are only named, under their reasons.
fn section(out: &mut String, title: &str, events: &[Listed]) -> std::fmt::Result {
    writeln!(out, "\n{title}")?;
    let countable = events.iter().filter_map(|it| Some((it, *it.source.as_ref().ok()?)));
    let width = countable.clone().map(|(it, _)| it.name.len()).max().unwrap_or(0);
    for (Listed { name, about, .. }, source) in countable {
        let sentence = about.split(". ").next().unwrap_or_default().trim_end_matches('.');
        let line = format!("  {name:width$}  {:8}  {}", source_name(source), printable(sentence));
        writeln!(out, "{}", line.trim_end())?;
    }
    let mut reasons: Vec<_> = events.iter().filter_map(|it| it.source.as_ref().err()).collect();
    reasons.sort();
    reasons.dedup();
    for why in reasons {
        let refused = events.iter().filter(|it| it.source.as_ref().err() == Some(why));
        let mut names: Vec<_> = refused.map(|it| without_unit_mask(&it.name)).collect();
        names.dedup();
        writeln!(out, "  Not here, because {why}:")?;
        wrap_words(out, "    ", names)?;
    }
    Ok(())
}

fn without_unit_mask(name: &str) -> String {
    name.split_once('.').map_or(name.to_owned(), |(event, _)| format!("{event}.*"))
}

fn wrap_words(
    out: &mut String,
    indent: &str,
    words: impl IntoIterator<Item = String>,
) -> std::fmt::Result {
    let text = words.into_iter().collect::<Vec<_>>().join(" ");
    let options = textwrap::Options::new(WIDTH - indent.len())
        .word_splitter(textwrap::WordSplitter::NoHyphenation);
    textwrap::wrap(&text, options).iter().try_for_each(|line| writeln!(out, "{indent}{line}"))
}

fn model(out: &mut String, spec: &Spec, only: &[String]) -> anyhow::Result<()> {
    let inventory = spec.inventory();
    let names: Vec<_> = inventory.events.iter().map(|(_, event)| event.to_string()).collect();
    let only: Vec<_> = only.iter().flat_map(|it| it.split(',')).map(str::to_lowercase).collect();
    if let Some(name) = only.iter().find(|name| !names.contains(name)) {
        bail!("{spec} has no event {name:?}; it has {}", names.join(", "));
    }
    // A model of another architecture cannot use this host's counters.
    let is_native = spec.family().is_arm() == cfg!(target_arch = "aarch64");
    let on_host = is_native.then(|| tprof_machine::countable_events(spec)).transpose()?;
    let (general, fixed, width) = (inventory.general, inventory.fixed.len(), inventory.width);
    writeln!(out, "{spec}: {general} general and {fixed} fixed counters, {width} bits wide\n")?;
    let column = names.iter().map(String::len).fold(16, usize::max);
    let clock = on_host.as_ref().map(|(clock, _)| format!("  with clock={clock} on this host"));
    writeln!(out, "{:column$}  code   fixed{}", "event", clock.unwrap_or_default())?;
    for ((code, event), name) in inventory.events.iter().zip(&names) {
        if only.is_empty() || only.contains(name) {
            let fixed = inventory.fixed.iter().position(|it| it == event);
            let fixed = fixed.map_or("-".to_owned(), |index| index.to_string());
            let verdict = on_host.as_ref().map_or("", |(_, countable)| {
                if countable.contains(event) { "counts" } else { "reads 0" }
            });
            let row = format!("{name:column$}  r{code:04x}  {fixed:5}  {verdict}");
            writeln!(out, "{}", row.trim_end())?;
        }
    }
    if only.is_empty() {
        if spec.family().is_arm() && !is_native {
            writeln!(out, "\n{ARM_HOST}")?;
        }
        // 32-bit code cannot be stepped.
        if spec.clock().is_none() && spec.family() != Family::Armv7 {
            exact_events(out, &format!("{spec},clock=exact").parse()?)?;
        }
        quirks_and_checks(out, Quirk::all().filter(|&quirk| spec.can_have(quirk)), spec.checks())?;
    }
    Ok(())
}

fn exact_events(out: &mut String, spec: &Spec) -> std::fmt::Result {
    writeln!(out, "\nWith clock=exact")?;
    match tprof_machine::countable_events(spec) {
        Ok((_, events)) => wrap_words(out, "  ", events.iter().map(ToString::to_string)),
        Err(why) => writeln!(out, "  None here: {why}"),
    }
}

fn quirks_and_checks(
    out: &mut String,
    quirks: impl Iterator<Item = Quirk>,
    checks: impl Iterator<Item = (Check, &'static str)>,
) -> std::fmt::Result {
    let quirks = quirks.map(|it| (it.name(), it.about()));
    glossary(out, "Quirks, for --pmu MODEL,quirk=NAME", quirks.collect())?;
    let checks = checks.map(|(check, rule)| (check.name(), rule));
    glossary(out, "Checks of --pmu-check", checks.collect())
}

fn glossary(out: &mut String, title: &str, terms: Vec<(&str, &str)>) -> std::fmt::Result {
    writeln!(out, "\n{title}")?;
    let width = terms.iter().map(|(name, _)| name.len()).max().unwrap_or(0);
    terms.into_iter().try_for_each(|(name, about)| {
        let (first, rest) = (format!("  {name:width$}  "), " ".repeat(width + 4));
        let options = textwrap::Options::new(WIDTH).initial_indent(&first).subsequent_indent(&rest);
        writeln!(out, "{}", textwrap::fill(about, options))
    })
}
