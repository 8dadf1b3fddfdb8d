use serde_json::{Value, json};
use tprof_profile::{Accel, Batch, End, Event, EventTotals, Source};

use super::{BadGrowthLimit, GrowthLimit};
use crate::made_up::{assert_has, batch, profile, view};
use crate::{Comparison, Format};

/// Whether the gate passes and its report, or else why it refuses.
fn judge(
    format: Format,
    batches: [&Batch; 2],
    limit: &str,
    events: &[&str],
) -> Result<(bool, String), String> {
    let ([old, new], view, mut out) = (batches.map(profile), view(events), Vec::new());
    let comparison = Comparison::new(&old, &new, &view);
    let verdict = comparison.judge(limit.parse().unwrap()).map_err(|it| it.to_string())?;
    verdict.write(format, &mut out).unwrap();
    Ok((verdict.passes(), String::from_utf8(out).unwrap()))
}

fn passes(old: &Batch, new: &Batch, limit: &str) -> bool {
    judge(Format::Table, [old, new], limit, &[]).unwrap().0
}

fn exact(instructions: u64) -> Batch {
    batch(["instructions"], &[("f", [instructions])])
}

fn timed(samples: u64) -> Batch {
    let mut batch = exact(samples);
    batch.events = vec![Event::new("instructions", Source::Timer, 1_000_000, "ns")];
    batch
}

#[test]
fn a_limit_is_a_percentage_of_0_or_more() {
    assert_eq!(["0", "0.5%"].map(str::parse), [Ok(GrowthLimit(0.0)), Ok(GrowthLimit(0.5))]);
    for text in ["", "%", "-1", "nan", "inf", "1%%", "one"] {
        assert_eq!(text.parse::<GrowthLimit>(), Err(BadGrowthLimit), "{text}");
    }
}

#[test]
fn an_exact_total_may_reach_the_limit_but_not_pass_it() {
    for (limit, most) in [("0", 100_000), ("0.1", 100_100), ("1", 101_000)] {
        let verdicts = [1, most, most + 1].map(|new| passes(&exact(100_000), &exact(new), limit));
        assert_eq!(verdicts, [true, true, false], "{limit}");
    }
}

/// 3 √(100 + 147) is just over 47.
#[test]
fn a_sampled_total_must_also_grow_beyond_noise() {
    assert_eq!([147, 148].map(|new| passes(&timed(100), &timed(new), "1")), [true, false]);
    let (_, report) = judge(Format::Table, [&timed(100), &timed(147)], "1", &[]).unwrap();
    assert_has(&report, "PASS: no event grew by more than 1% and beyond noise.");
    assert_has(&report, "noise is up to 47.15 ms");
}

#[test]
fn any_event_fails_the_gate_even_one_that_grew_from_nothing() {
    let [old, new] = [0, 1].map(|calls| batch(["calls", "instructions"], &[("f", [calls, 100])]));
    let (passed, report) = judge(Format::Json, [&old, &new], "50", &[]).unwrap();
    let gate = json!({"passed": false, "limit_percent": 50.0, "failed_events": ["calls"]});
    assert_eq!((passed, &serde_json::from_str::<Value>(&report).unwrap()["gate"]), (false, &gate));
}

#[test]
fn the_table_has_what_grew_and_names_stay_text() {
    let old = batch(["instructions"], &[("same", [500]), ("less", [300]), ("more", [200])]);
    let grown = [("same", [500]), ("less", [290]), ("more", [230]), ("`|@a\n<b>", [5])];
    let expected = r"FAIL: `instructions` grew by more than 1%.

- old: `bzImage on 1 vCPU`
- new: `bzImage on 1 vCPU`

`instructions` (exact): 1,000 -> 1,025: +25, +2.50%

| before | after | change | percent | symbol                | object    | mode     |
| -----: | ----: | -----: | ------: | --------------------- | --------- | -------- |
|    200 |   230 |    +30 | +15.00% | `more`                | `vmlinux` | `kernel` |
|      0 |     5 |     +5 |     new | `\u{60}\u{7c}@a\n<b>` | `vmlinux` | `kernel` |
";
    let report = judge(Format::Table, [&old, &batch(["instructions"], &grown)], "1", &[]);
    assert_eq!(report, Ok((false, expected.to_owned())));
}

#[test]
fn the_table_is_short() {
    let names: Vec<_> = (0..13).map(|number| format!("f{number}")).collect();
    let stacks: Vec<_> = names.iter().map(|name| (name.as_str(), [2])).collect();
    let new = batch(["instructions"], &stacks);
    let (_, report) = judge(Format::Table, [&exact(1), &new], "1", &[]).unwrap();
    assert!(report.ends_with("|\n\n... and 3 more rows with +6\n"), "{report}");
}

#[test]
fn events_counted_apart_are_judged_only_when_named() {
    let events = ["instructions", "instructions/interrupts", "instructions/other-tasks"];
    let [old, new] = [10, 90].map(|apart| batch(events, &[("f", [100, apart, apart])]));
    for old in [&old, &exact(100)] {
        let (passed, report) = judge(Format::Table, [old, &new], "0", &[]).unwrap();
        assert!(passed && !report.contains('/') && !report.contains("warning"), "{report}");
    }
    let passed = events.map(|event| judge(Format::Table, [&old, &new], "0", &[event]).unwrap().0);
    assert_eq!(passed, [true, false, false]);
}

#[test]
fn profiles_that_could_pass_by_accident_are_refused() {
    let refuses = |reason, edit: fn(&mut Batch)| {
        let (sound, mut flawed) = (exact(100), exact(100));
        edit(&mut flawed);
        for batches in [[&sound, &flawed], [&flawed, &sound]] {
            assert_has(&judge(Format::Table, batches, "1", &[]).unwrap_err(), reason);
        }
    };
    refuses("cut short", |it| it.end = None);
    refuses("--max-size", |it| it.end.as_mut().unwrap().reached_max_size = true);
    refuses("failed: a panic (status 123)", |it| it.end = Some(End::new(123, "a panic")));
    refuses("no samples", |it| it.samples.clear());
    refuses("their events differ", |it| it.events[0].name = "instructions:k".into());
    refuses("is not comparable with", |it| it.events = timed(0).events);
    refuses("3 samples of instructions lost", |it| {
        let mut totals = EventTotals::default();
        totals.lost = 3;
        it.totals.get_or_insert_default().events = vec![totals];
    });
}

#[test]
fn on_an_emulated_host_counts_are_judged_and_times_are_not() {
    let [counts, times] = [exact(100), timed(100)].map(|mut batch| {
        batch.run.as_mut().unwrap().set_accel(Accel::Emulated);
        batch
    });
    assert!(passes(&counts, &counts, "0"));
    assert_has(&judge(Format::Table, [&times; 2], "1", &[]).unwrap_err(), "record with --exact");
}
