//! The kernel's log: any text, as records or on the console, gives a few short troubles.

#![no_main]

use tprof_introspect::os::linux::log::{FinalState, KernelLog, MAX_LINES};

libfuzzer_sys::fuzz_target!(|input: (Option<u64>, bool, bool, &[u8], &str)| {
    let (taint, has_panicked, has_all_records, records, console) = input;
    let mut log = KernelLog::default();
    log.read_records(records);
    for line in console.lines() {
        log.read_console(line);
    }
    let troubles = log.troubles(FinalState { taint, has_panicked, has_all_records });
    assert!(troubles.len() <= 64);
    for trouble in troubles {
        assert!((1..=MAX_LINES).contains(&trouble.lines.len()) && trouble.count != 0);
    }
});
