//! Stacks, trees and lines of small profiles whose every figure can be worked out on paper.

use serde_json::{Value, json};
use tprof_analyzer::{Direction, Focus, Format, Key, Profile, View};
use tprof_profile::*;

/// A batch with these stacks, root first. A name in capitals is a user function, `!` marks a root
/// as cut, and each name's frame and symbol have the number of its first appearance.
fn batch(stacks: &[(&str, u64)]) -> Batch {
    let mut b = Batch::default();
    let run = b.run.get_or_insert_default();
    (run.cpus, run.call_graph) = (1, true);
    b.events = vec![Event::new("cycles", Source::Timer, 1000, "ns")];
    b.objects =
        vec![Object::new("vmlinux", ObjectKind::Kernel), Object::new("/bin/dd", ObjectKind::User)];
    b.mappings = vec![Mapping::new(0, 0), Mapping::new(1, 0)];
    b.tasks = vec![Task::new(7, 7, "dd")];
    let last = |len: usize| u32::try_from(len - 1).unwrap();
    for &(path, count) in stacks {
        let mut caller = None;
        for word in path.split_whitespace() {
            let name = word.trim_start_matches('!');
            let known = (0..).zip(&b.symbols).find(|(_, it)| it.name == name).map(|it| it.0);
            let frame = known.unwrap_or_else(|| {
                let (address, is_user) =
                    (b.frames.len() as u64, name.starts_with(char::is_uppercase));
                let mode = if is_user { Mode::User } else { Mode::Kernel };
                b.symbols.push(Symbol::new(is_user.into(), address, 1, name));
                b.frames.push(Frame::new(address, Some(is_user.into()), mode));
                last(b.frames.len())
            });
            let mut stack = Stack::new(frame, caller);
            stack.is_cut = word != name;
            b.stacks.push(stack);
            caller = Some(last(b.stacks.len()));
        }
        b.samples.extend((0..count).map(|time| Sample::new(time, 0, 0, caller.unwrap(), Some(0))));
    }
    b
}

/// 1,000 samples.
fn workload() -> Batch {
    batch(&[
        ("MAIN entry read copy", 500),
        ("MAIN entry read", 100),
        ("!READ entry read read copy", 200),
        ("!read fault read", 47),
        ("MAIN entry read rare", 2),
        ("MAIN entry read rarer", 1),
        ("MAIN", 120),
        ("!READ", 30),
    ])
}

fn profile(batch: Batch) -> Profile {
    let mut profile = Profile::default();
    profile.add(batch).unwrap();
    profile
}

fn report(format: Format, batch: Batch, edit: impl FnOnce(&mut View)) -> String {
    let (mut view, mut out) = (View::default(), Vec::new());
    edit(&mut view);
    format.write(&profile(batch), &view, &mut out).unwrap();
    String::from_utf8(out).unwrap()
}

fn parsed(batch: Batch, edit: impl FnOnce(&mut View)) -> Value {
    serde_json::from_str(&report(Format::Json, batch, edit)).unwrap()
}

fn pick(rows: &Value, keys: &[&str]) -> Value {
    let values = |row: &Value| keys.iter().map(|&key| row[key].clone()).collect::<Value>();
    rows.as_array().unwrap().iter().map(values).collect()
}

fn focus(direction: Direction, symbol: &str) -> impl FnOnce(&mut View) {
    move |view| view.focus = Some(Focus::new(direction, symbol))
}

#[test]
fn a_kernel_stack_is_cut_only_if_it_breaks_off_in_the_kernel() {
    let keys = ["kernel_stacks", "kernel_stacks_cut", "user_stacks", "user_stacks_cut"];
    assert_eq!(pick(&json!([parsed(workload(), |_| {})]), &keys), json!([[850, 47, 150, 30]]));
    let line = "94.4% of 850 kernel and 80.0% of 150 user stacks reach an entry point\n";
    assert!(report(Format::Table, workload(), |_| {}).contains(line));
}

#[test]
fn folded_stacks_show_cuts_and_keep_recursion() {
    let expected = "\
dd;MAIN;entry_[k];read_[k];copy_[k] 500
dd;[cut];READ;entry_[k];read_[k];read_[k];copy_[k] 200
";
    assert_eq!(report(Format::Folded, workload(), |view| view.limit = Some(2)), expected);
}

#[test]
fn a_task_without_a_name_has_none() {
    let mut batch = batch(&[("f", 1)]);
    batch.tasks[0].comm.clear();
    assert_eq!(report(Format::Folded, batch.clone(), |_| {}), "f_[k] 1\n");
    let rows = &parsed(batch, |view| view.by = vec![Key::Task])["rows"];
    assert_eq!(pick(rows, &["pid", "comm"]), json!([[7, null]]));
    let rows = &parsed(workload(), |view| view.by = vec![Key::Task])["rows"];
    assert_eq!(pick(rows, &["pid", "tid", "comm"]), json!([[7, null, "dd"]]));
}

#[test]
fn callers_count_a_recursive_sample_once() {
    let expected = "
 total     own  samples  object   callers
85.00%  14.70%      850  vmlinux  read
80.30%  10.00%      803  vmlinux    entry
60.30%  10.00%      603  dd           MAIN
20.00%   0.00%      200  dd           READ
20.00%   0.00%      200  -              [cut]
 4.70%   4.70%       47  -          [cut]
";
    let table = report(Format::Table, workload(), focus(Direction::Callers, "read"));
    assert!(table.ends_with(expected), "{table}");
}

#[test]
fn callees_fold_tiny_branches() {
    let expected = "
 total     own  samples  object   callees
85.00%  10.00%      850  vmlinux  read
70.00%  70.00%      700  vmlinux    copy
 4.70%   0.00%       47  vmlinux    fault
 4.70%   4.70%       47  vmlinux      read
 0.30%   0.30%        3             ... 2 more
";
    let table = report(Format::Table, workload(), focus(Direction::Callees, "read"));
    assert!(table.ends_with(expected), "{table}");
}

#[test]
fn trees_respect_the_limit_and_the_filters() {
    let report = parsed(workload(), |view| {
        focus(Direction::Callees, "MAIN")(view);
        (view.limit, view.filter.kernel_only) = (Some(2), true);
    });
    let expected = json!([
        [0, "MAIN", null, 603, 0],
        [1, "entry", null, 603, 0],
        [2, "read", null, 603, 100],
        [3, null, 3, 503, 503]
    ]);
    let keys = ["depth", "symbol", "folded", "total", "own"];
    assert_eq!(pick(&report["tree"]["rows"], &keys), expected);
    assert_eq!(report["tree"]["rows"][0]["total_percent"], 60.3);
}

#[test]
fn an_unknown_symbol_suggests_the_nearest() {
    let check = |name| Focus::new(Direction::Callers, name).check(&profile(workload()));
    assert!(check("entry").is_ok());
    assert!(check("entyr").unwrap_err().to_string().ends_with("did you mean `entry`?"));
    assert!(check("rar").unwrap_err().to_string().ends_with("`rare` or `rarer`?"));
    assert!(!check("zzz\x1b").unwrap_err().to_string().contains(['?', '\x1b']));
}

#[test]
fn inlined_functions_are_frames_and_give_the_line() {
    let mut batch = batch(&[("outer leaf", 3), ("outer", 1)]);
    let by_line = |view: &mut View| view.by = vec![Key::Line];
    assert!(report(Format::Table, batch.clone(), by_line).contains("has no source lines"));
    let at = |function, file, line| (Some(function), Some(file), Some(line));
    let locations = [at("inner", "a.h", 4), at("middle", "a.h", 9), at("outer", "a.c", 20)];
    Lines::default().add(&mut batch, 0, locations);

    let path = "dd;outer_[k];middle_[k];inner_[k]";
    let folded = report(Format::Folded, batch.clone(), |_| {});
    assert_eq!(folded, format!("{path};leaf_[k] 3\n{path} 1\n"));
    let rows = pick(&parsed(batch.clone(), by_line)["rows"], &["file", "line", "samples"]);
    assert_eq!(rows, json!([[null, null, 3], ["a.h", 4, 1]]));
    assert!(report(Format::Table, batch.clone(), by_line).ends_with("1  a.h:4  vmlinux  kernel\n"));
    let tree = &parsed(batch, focus(Direction::Callers, "middle"))["tree"]["rows"];
    assert_eq!(pick(tree, &["symbol", "total"]), json!([["middle", 4], ["outer", 4]]));
}

#[test]
fn a_module_that_was_loaded_twice_is_one_object() {
    let mut batch = batch(&[("f", 3), ("G", 2)]);
    batch.objects.fill(Object::new("virtio_blk", ObjectKind::Module));
    batch.symbols[1].name = "f".into();
    batch.frames[1].set_mode(Mode::Kernel);
    for key in [Key::Object, Key::Symbol] {
        let rows = &parsed(batch.clone(), |view| view.by = vec![key])["rows"];
        assert_eq!(pick(rows, &["object", "samples"]), json!([["virtio_blk", 5]]));
    }
}

#[test]
fn only_tables_shorten_a_programs_path() {
    assert!(report(Format::Table, batch(&[("F", 1)]), |_| {}).ends_with("F       dd      user\n"));
    assert_eq!(parsed(batch(&[("F", 1)]), |_| {})["rows"][0]["object"], "/bin/dd");
}

#[test]
fn the_deepest_stack_gives_a_short_tree() {
    let mut batch = batch(&[(&format!("top {} bottom", "a b ".repeat(511)), 1)]);
    let inlined = ["x", "y"].into_iter().cycle().take(64).map(|name| (Some(name), None, None));
    Lines::default().add(&mut batch, 1, inlined);
    for (direction, symbol) in [(Direction::Callees, "top"), (Direction::Callers, "bottom")] {
        let report = parsed(batch.clone(), focus(direction, symbol));
        assert_eq!(report["tree"]["rows"].as_array().unwrap().len(), 1 + 128 + 1);
    }
    assert_eq!(report(Format::Folded, batch, |_| {}).matches(';').count(), 2 + 511 * 65);
}

#[test]
fn inlining_past_the_limit_is_left_out_and_noted() {
    let mut batch = batch(&[("f", 1)]);
    batch.stacks.resize((1 << 24) / 63 + 1, Stack::new(0, None));
    Lines::default().add(&mut batch, 0, [(Some("x"), None, None); 64]);
    assert_eq!(report(Format::Folded, batch.clone(), |_| {}), "dd;f_[k] 1\n");
    assert!(report(Format::Table, batch, |_| {}).contains("too many inlined calls"));
}

#[test]
fn hostile_lines_and_trees_stay_text() {
    let name = "a\x1b[2J\u{9b}\r\n;\u{202e}";
    let mut batch = batch(&[("F", 1)]);
    batch.objects[1].name = name.into();
    Lines::default().add(&mut batch, 0, [(Some(name), Some(name), Some(1)); 2]);
    for format in [Format::Table, Format::Json, Format::Folded, Format::Csv] {
        let text = report(format, batch.clone(), |view| view.by = vec![Key::Line])
            + &report(format, batch.clone(), focus(Direction::Callers, name));
        assert!(text.chars().all(|c| matches!(c, '\n' | ' '..='~')), "{text:?}");
        assert!(text.contains("[2J") && !text.contains("\n;"), "{text:?}");
    }
}
