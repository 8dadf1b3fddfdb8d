//! Guests that misbehave. They are in `tests/guests/hostile/`.

use std::fs;
use std::io::{BufRead, BufReader};

use libtest_mimic::Trial;

use crate::support::{Arm, Needs, ROOT, Scratch, finish};
use crate::trials;

/// What a guest prints after each round of abuse.
const MARK: u8 = b'@';
/// Room for buffers that fill up to a fixed size, such as the console's last lines.
const SLACK_KIB: u64 = 4096;
const DISK_BYTES: usize = 16 << 20;

pub fn tests() -> Vec<Trial> {
    let on_kvm = trials![Needs::Kvm;
        a_console_line_without_end_is_borne,
        any_port_may_be_hammered,
        any_device_address_may_be_hammered,
        any_msr_may_be_hammered,
        nonsense_in_the_mailbox_is_borne,
        an_interrupt_on_every_event_is_borne,
        malformed_disk_requests_are_borne,
        a_full_queue_does_not_put_the_timeout_off,
        a_probe_may_be_set_under_a_vcpus_feet,
    ];
    let with_pmu = trials![Needs::Pmu; an_interrupt_on_every_event_of_the_hosts_is_borne];
    let on_arm = trials![Needs::Nothing; an_arm_guest_may_abuse_all_at_once];
    [on_kvm, with_pmu, on_arm].into_iter().flatten().collect()
}

/// A guest that does one kind of abuse for ever, and a disk of zeros for it.
struct Abuser(Scratch);

impl Abuser {
    fn new(file: &str, abuse: &str, flags: &str) -> Self {
        let dir = with_disk();
        fs::create_dir(dir.path("hostile")).unwrap();
        dir.bare_metal(&format!("hostile/{file}"), &format!("-DABUSE={abuse} {flags}"));
        fs::rename(dir.path(&format!("hostile/{file}")), dir.path("guest")).unwrap();
        Self(dir)
    }

    /// The VMM lasts for so many `rounds`, with no more memory than after the first two, and the
    /// timeout ends it in good order.
    #[track_caller]
    fn is_borne(&self, rounds: usize, words: &str) {
        let words = format!("run --kernel guest {words}");
        let mut child = self.0.vmm(&words, &["--timeout", "300"]).spawn().unwrap();
        let (id, mut output) = (child.id(), BufReader::new(child.stdout.take().unwrap()));
        let mut memory_after = |rounds| {
            let goes_on = (0..rounds).all(|_| output.skip_until(MARK).unwrap() > 0);
            goes_on.then(|| anonymous_kib(id)).flatten()
        };
        let memory = memory_after(2).zip(memory_after(rounds));
        child.kill().unwrap();
        let said = finish(child, b"").stderr;
        let (early, late) = memory.unwrap_or_else(|| panic!("the run has ended:\n{said}"));
        assert!(late <= early + SLACK_KIB, "{early} KiB have become {late}");

        self.0.run(&format!("{words} --timeout 0.1")).expect(124).says("vCPU 0 is in ");
        assert_disk_is_unchanged(&self.0);
    }
}

fn with_disk() -> Scratch {
    let dir = Scratch::new();
    dir.sh(&format!("truncate -s {DISK_BYTES} disk"));
    dir
}

#[track_caller]
fn assert_disk_is_unchanged(dir: &Scratch) {
    assert!(fs::read(dir.path("disk")).unwrap() == vec![0; DISK_BYTES]);
}

fn anonymous_kib(process: u32) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    status.split_once("RssAnon:")?.1.split_whitespace().next()?.parse().ok()
}

fn a_console_line_without_end_is_borne() {
    // The longest line that is searched whole is 64 KiB, and a round is 1 KiB.
    Abuser::new("board", "console", "").is_borne(70, "--pass-on never --console log");
}

fn any_port_may_be_hammered() {
    Abuser::new("board", "ports", "").is_borne(30, "--disk disk --pmu amd");
}

fn any_device_address_may_be_hammered() {
    Abuser::new("board", "bus", "").is_borne(8, "--disk disk");
}

fn any_msr_may_be_hammered() {
    let guest = Abuser::new("pmu", "msrs", "");
    guest.is_borne(8, "");
    guest.is_borne(8, "--pmu intel-v5,clock=time --pmu-trace /dev/null --pmu-check");
    guest.is_borne(2, "--pmu amd-zen4,clock=exact --pmu-check");
}

fn nonsense_in_the_mailbox_is_borne() {
    let flags = format!("-DAS_LINUX -T '{ROOT}/tests/guests/hostile/as_linux.ld'");
    Abuser::new("board", "mailbox", &flags).is_borne(40, "--accel kvm");
}

fn an_interrupt_on_every_event_is_borne() {
    let guest = Abuser::new("pmu", "overflows", "");
    for pmu in ["intel,clock=time", "amd,clock=time", "intel,clock=exact"] {
        guest.is_borne(5, &format!("--pmu {pmu} --pmu-trace /dev/null"));
    }
}

fn an_interrupt_on_every_event_of_the_hosts_is_borne() {
    Abuser::new("pmu", "overflows", "").is_borne(5, "--pmu amd,clock=host");
}

fn malformed_disk_requests_are_borne() {
    Abuser::new("disk", "malformed_requests", "").is_borne(20, "--disk disk");
}

/// The bound is on CPU time, which a busy machine does not stretch.
fn a_full_queue_does_not_put_the_timeout_off() {
    for abuse in ["endless_requests", "looping_requests"] {
        let (Abuser(dir), vmm) = (Abuser::new("disk", abuse, ""), env!("CARGO_BIN_EXE_tprof-vmm"));
        // The scratch file cannot pass the disk's size either.
        let limits = format!("ulimit -t 2; ulimit -f {}", DISK_BYTES / 512);
        let run = format!("'{vmm}' run --kernel guest --disk disk --timeout 0.1");
        dir.sh(&format!("{limits}; {run} || test $? = 124"));
        assert_disk_is_unchanged(&dir);
    }
}

fn a_probe_may_be_set_under_a_vcpus_feet() {
    let Abuser(dir) = Abuser::new("covered", "none", "");
    dir.run("monitor --kernel guest --cpus 2 -e probe:dawdle --start-on symbol:begin").expect(0);
    assert!(dir.report("").samples_in("dawdle") >= 2.0);
}

fn an_arm_guest_may_abuse_all_at_once() {
    let dir = with_disk();
    dir.arm_bare_metal(Arm::Bits64, "abusive", "");
    let pmu = "--pmu armv8,clock=time --pmu-trace /dev/null --pmu-check";
    dir.run(&format!("run --kernel abusive --cpus 2 --disk disk {pmu} --timeout 200")).expect(42);
    assert_disk_is_unchanged(&dir);
}
