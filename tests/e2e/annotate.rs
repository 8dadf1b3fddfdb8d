//! `annotate`, against binutils. The emulated host samples too few instructions for these tests.

use std::fs::File;
use std::io::{self, Read};

use libtest_mimic::Trial;
use rustix::pty::{self, OpenptFlags};

use crate::support::{Needs, ROOT, Scratch, assert_has, finish};
use crate::trials;

pub fn tests() -> Vec<Trial> {
    trials![Needs::Kvm;
        instructions_are_objdumps_and_lines_are_addr2lines,
        patched_code_is_shown_as_it_ran,
        a_stripped_guest_gets_its_code_from_the_symbol_file,
        a_32_bit_kernel_is_decoded_as_such,
        source_that_has_changed_is_not_shown,
        a_profile_chooses_no_file_to_be_read,
        only_a_terminal_gets_colour_and_a_closed_pipe_is_quiet,
    ]
}

struct Row {
    share: f64,
    address: u64,
    /// The mnemonic, the operands and the source.
    words: Vec<String>,
}

fn hex(text: &str) -> u64 {
    u64::from_str_radix(text.trim().trim_start_matches("0x"), 16).unwrap()
}

fn rows(listing: &str) -> Vec<Row> {
    let start = hex(listing.split_once(" at ").unwrap().1.split_once(',').unwrap().0);
    let row = |line: &str| {
        let mut words = line.split_whitespace().peekable();
        let share = words.next_if(|it| it.ends_with('%'));
        let share = share.map_or(0.0, |it| it.trim_end_matches('%').parse().unwrap());
        let address = start + hex(words.next().unwrap());
        Row { share, address, words: words.map(str::to_owned).collect() }
    };
    listing.split_once("instruction\n").unwrap().1.lines().map(row).collect()
}

/// Each instruction's address and words, with a branch's target as its name alone.
fn objdump(dir: &Scratch, function: &str) -> Vec<(u64, Vec<String>)> {
    let text = dir.sh(&format!("objdump --no-show-raw-insn --disassemble={function} patched"));
    let instruction = |(address, text): (&str, &str)| {
        let mut words: Vec<_> = text.split_whitespace().collect();
        if text.ends_with('>') {
            words.remove(1);
        }
        (hex(address), words.iter().map(|it| it.trim_matches(['<', '>']).to_owned()).collect())
    };
    text.lines().filter_map(|line| line.split_once(":\t")).map(instruction).collect()
}

fn record(kernel: &str) -> Scratch {
    let dir = Scratch::new();
    // With no alignment there is no padding, which the two disassemblers spell differently.
    dir.bare_metal("patched", "-g -fno-align-loops -fno-align-jumps");
    dir.sh("strip patched -o stripped");
    dir.run(&format!("monitor --accel kvm --kernel {kernel}")).expect(0);
    dir
}

#[track_caller]
fn assert_same_code(ours: &[Row], theirs: &[(u64, Vec<String>)]) {
    assert_eq!(ours.len(), theirs.len());
    for (row, (address, words)) in ours.iter().zip(theirs) {
        assert_eq!((row.address, &row.words[..words.len()]), (*address, &words[..]));
    }
}

fn instructions_are_objdumps_and_lines_are_addr2lines() {
    let dir = record("patched");
    let listing = dir
        .run_with("annotate warm_up --source-dir", &[ROOT])
        .expect(0)
        .prints("as it ran\n")
        .stdout();
    let (ours, theirs) = (rows(&listing), objdump(&dir, "warm_up"));
    assert_same_code(&ours, &theirs);

    let first = theirs.iter().position(|(_, words)| words[0] == "rdtsc").unwrap();
    let last = theirs.iter().rposition(|(_, words)| words[0].starts_with('j')).unwrap();
    assert!(ours[first..=last].iter().map(|row| row.share).sum::<f64>() > 98.0, "{listing}");

    for (row, (_, words)) in ours.iter().zip(&theirs).filter(|(row, _)| row.share > 0.0) {
        let place = dir.sh(&format!("addr2line -s -e patched {:#x}", row.address));
        assert_eq!(Some(&*row.words[words.len()]), place.split_whitespace().next());
    }
    assert_has(&listing, "while (rdtsc() < end) {");
}

fn patched_code_is_shown_as_it_ran() {
    let dir = record("patched");
    let ours = rows(&dir.run("annotate patched").expect(0).stdout());
    let theirs = objdump(&dir, "patched");
    let site = theirs.iter().position(|(_, words)| words == &["call", "warm_up"]).unwrap();
    assert_eq!((ours[site].address, &*ours[site].words[0]), (theirs[site].0, "nopl"));
    assert_eq!(ours[site + 1].address, theirs[site + 1].0);
    dir.run("annotate pached").expect(125).says("did you mean `patched`?");
}

fn a_stripped_guest_gets_its_code_from_the_symbol_file() {
    let dir = record("stripped");
    let run = dir.run("annotate warm_up --symbols patched").expect(0).prints("from the file");
    assert_same_code(&rows(&run.stdout()), &objdump(&dir, "warm_up"));
    dir.sh("nm patched > names");
    dir.run("annotate warm_up --symbols names").expect(125).says("holds no code");
}

fn a_32_bit_kernel_is_decoded_as_such() {
    let (dir, from) = (Scratch::new(), format!("{ROOT}/tests/guests/boot"));
    dir.sh(&format!(
        "cc @'{ROOT}/guest-images/bare/flags' -m32 -DMULTIBOOT=3 -fno-align-loops -fno-align-jumps \
         -Wl,--build-id=none,--defsym,BASE=0 -T '{from}/link.ld' '{from}/start32.S' \
         '{from}/spin.c' -o patched"
    ));
    dir.run("monitor --accel kvm --kernel patched").expect(0);
    let listing = dir.run("annotate inner").expect(0).stdout();
    assert_same_code(&rows(&listing), &objdump(&dir, "inner"));
}

const LOOP: &str = "while (rdtsc() < end) {";

/// Builds `kernel` from a copy of its source, `tree/src/k.c`, that was written a while ago.
fn build_from_tree() -> Scratch {
    let dir = Scratch::new();
    dir.sh(&format!(
        "mkdir -p tree/src elsewhere; cp '{ROOT}/tests/guests/patched.c' tree/src/k.c
        touch -d '1 hour ago' tree/src/k.c; B='{ROOT}/guest-images/bare'
        cc @\"$B/flags\" -g -I \"$B\" -T \"$B/link.ld\" \"$B/entry.S\" \"$B/runtime.c\" \
            tree/src/k.c -o kernel
        touch -d '1 minute ago' kernel"
    ));
    dir
}

fn source_that_has_changed_is_not_shown() {
    let dir = build_from_tree();
    let assert_refused = |words: &str, note: &str| {
        let listing = dir.run(&format!("annotate warm_up {words}")).expect(0).prints(note).stdout();
        assert!(listing.contains("k.c:") && !listing.contains("while"), "{listing}");
    };
    dir.sh("strip kernel -o stripped");
    dir.run("monitor --accel kvm --kernel stripped -o stripped.out").expect(0);
    dir.run("monitor --accel kvm --kernel kernel").expect(0);
    dir.run("annotate warm_up stripped.out --symbols kernel").expect(0).prints(LOOP);
    // Once there is a checksum, the file's time does not matter.
    dir.sh("touch tree/src/k.c");
    dir.run("annotate warm_up").expect(0).prints(LOOP);
    dir.sh("sed -i 's/rdtsc() < end/edited/' tree/src/k.c; touch -d '1 hour ago' tree/src/k.c");
    assert_refused("", "k.c has changed since the build");

    dir.sh("touch -d '30 seconds ago' tree/src/k.c");
    assert_refused("stripped.out --symbols kernel", "k.c is newer than the build");
    dir.run("monitor --accel kvm --kernel kernel").expect(0);
    assert_refused("", "k.c is newer than the build");
}

fn a_profile_chooses_no_file_to_be_read() {
    let dir = build_from_tree();
    dir.run("monitor --accel kvm --kernel kernel").expect(0);
    let from_elsewhere = |words: &str| {
        let mut command = dir.vmm(&format!("annotate warm_up ../tprof.out {words}"), &[]);
        finish(command.current_dir(dir.path("elsewhere")).spawn().unwrap(), b"")
    };
    let listing = from_elsewhere("").expect(0).prints("add --source-dir").stdout();
    assert!(!listing.contains(LOOP), "{listing}");
    from_elsewhere("--symbols ../kernel").expect(0).prints(LOOP);
    from_elsewhere("--source-dir . --source-dir ../tree").expect(0).prints(LOOP);
    dir.sh("mv tree moved");
    from_elsewhere("--source-dir ../moved").expect(0).prints(LOOP);
    from_elsewhere("--source-dir ../tree").expect(125).says("../tree");
}

fn only_a_terminal_gets_colour_and_a_closed_pipe_is_quiet() {
    let dir = record("patched");
    let on_terminal = |no_color| {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = pty::openpt(flags).unwrap();
        pty::unlockpt(&master).unwrap();
        let child = (dir.vmm("annotate warm_up", &[]))
            .envs([("NO_COLOR", no_color), ("TERM", "xterm")])
            .stdout(pty::ioctl_tiocgptpeer(&master, flags).unwrap())
            .spawn();
        let mut shown = Vec::new();
        // A terminal whose other end has closed gives an error, not an end.
        _ = File::from(master).read_to_end(&mut shown);
        finish(child.unwrap(), b"").expect(0);
        shown
    };
    assert!(on_terminal("").contains(&0x1b));
    assert!(!on_terminal("1").contains(&0x1b));
    assert!(!dir.run("annotate warm_up").expect(0).bytes.contains(&0x1b));

    let (_, closed) = io::pipe().unwrap();
    let child = dir.vmm("annotate warm_up", &[]).stdout(closed).spawn().unwrap();
    assert_eq!(finish(child, b"").expect(0).stderr, "");
}
