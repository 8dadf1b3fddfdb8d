//! A name is given only on evidence.

use libtest_mimic::Trial;
use serde_json::Value;

use crate::support::{Needs, Scratch, kernel};
use crate::trials;

pub fn tests() -> Vec<Trial> {
    trials![Needs::Nothing;
        linux_programs_without_build_ids_are_told_apart,
        a_stripped_guest_takes_only_the_whole_listing_of_its_own_build,
    ]
}

fn linux_programs_without_build_ids_are_told_apart() {
    let dir = Scratch::new();
    let build = |path: &str, work: &str, step: u32, flags: &str| {
        dir.program("twin", &format!("-Wl,--build-id=none -DWORK={work} -DSTEP={step} {flags}"));
        dir.sh(&format!("mv twin {path}"));
    };
    dir.sh("mkdir d");
    build("d/lib3.so", "three", 3, "-shared -fPIC -DPLUGIN");
    build("d/lib5.so", "fives", 5, "-shared -fPIC -DPLUGIN");
    build("d/known", "alpha", 3, "");
    build("other", "kappa", 5, "");
    build("renamed", "delta", 3, "");
    build("full", "omega", 7, "");
    // With a byte before them, these two are no programs until the guest has unpacked them.
    dir.sh("for it in other renamed; do (echo; cat $it) > d/$it.hidden; done");
    dir.sh("strip full -o d/stripped");
    let script = "cd /d; ./known ./lib3.so ./lib5.so; ./known; ./stripped
        tail -c +2 renamed.hidden > renamed; chmod +x renamed; ./renamed
        tail -c +2 other.hidden > known; exec ./known";
    let words = "--timeout 300 --copy-in d:/d --copy-in /usr/bin/tail --copy-in /bin/chmod";
    dir.run_with(words, &["--kernel", &kernel("6.12-cloud"), "--", "sh", "-c", script]).expect(0);

    // There is a row for each process and function, the hottest first.
    let report = dir.report("--by symbol,pid");
    let names_in = |object: &str| {
        let is_in = |row: &&Value| row["object"].as_str().is_some_and(|it| it.ends_with(object));
        let rows = report.rows().iter().filter(is_in);
        rows.map(|row| row["symbol"].as_str().unwrap()).collect::<Vec<_>>()
    };
    assert_eq!(names_in("lib3.so")[0], "three");
    assert_eq!(names_in("lib5.so")[0], "fives");
    assert_eq!(names_in("renamed"), ["[unknown]"]);
    let mut hottest = names_in("known")[..2].to_vec();
    hottest.sort_unstable();
    assert_eq!(hottest, ["[unknown]", "alpha"]);
    let folded = dir.run("analyze --format folded").expect(0).stdout();
    for work in ["three", "fives"] {
        let stacks: Vec<_> = folded.lines().filter(|it| it.contains(&format!("{work} "))).collect();
        let is_whole =
            |it: &&str| it.contains("_start;") && it.contains(&format!("main;run;{work}"));
        assert!(!stacks.is_empty() && stacks.iter().all(is_whole), "{folded}");
    }

    assert!(dir.report("--symbols full").samples_in("omega") > 0.0);
    dir.run("analyze --symbols other").expect(125).says("it has no build id");
}

fn a_stripped_guest_takes_only_the_whole_listing_of_its_own_build() {
    let dir = Scratch::new();
    dir.bare_metal("busy", "-Wl,--build-id=none -O1");
    dir.sh("mv busy other; nm other > other.nm");
    dir.bare_metal("busy", "-Wl,--build-id=none");
    dir.sh("strip busy -o stripped; nm busy > all.nm; nm -g busy > global.nm");
    dir.sh("nm -t d busy | grep -i ' t ' | grep -v ' _start' > decimal.nm");
    dir.run("monitor --kernel stripped --cpus 2 --timeout 1").expect(124);
    assert_eq!(dir.report("--symbols all.nm").top_symbol(), "hot");
    for (file, cause) in [
        ("other", "another build"),
        ("other.nm", "another build"),
        ("global.nm", "without -g"),
        ("decimal.nm", "not hexadecimal"),
    ] {
        for command in ["--kernel stripped --timeout 1", "analyze", "annotate hot"] {
            dir.run(&format!("{command} --symbols {file}")).expect(125).says(cause);
        }
    }
}
