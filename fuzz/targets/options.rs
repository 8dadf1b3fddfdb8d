//! What users write after `-e` and `--pmu`, and a guest that drives the PMU which that describes.
//!
//! An input is one line of text, and then what the guest does.

#![no_main]

use arbitrary::{Arbitrary, Unstructured};
use libfuzzer_sys::fuzz_target;
use tprof_sampler::{DEFAULT_RATE, Event, Settings};
use tprof_vpmu::arm::Register;
use tprof_vpmu::cpuid::Leaf;
use tprof_vpmu::{Choice, Entry, Journal, Pmu, Spec};

/// The leaves that say what the CPU and its PMU are.
const LEAVES: [u32; 7] = [0, 1, 7, 0xa, 0x8000_0000, 0x8000_0001, 0x8000_0022];

#[derive(Arbitrary)]
enum Action {
    Read { register: u8, in_user_mode: bool },
    Write { register: u8, value: Value, in_user_mode: bool },
    Rdpmc(u32),
    Run(Value),
    Retire { in_user_mode: bool, counts: bool },
    Interrupt { is_delivered: bool },
}

/// Most registers fault unless their high bits are clear, and counters overflow from the top.
#[derive(Arbitrary, Clone, Copy)]
enum Value {
    Low(u32),
    Bits(u8, u8),
    Negative(u8),
    Any(u64),
}

impl Value {
    fn get(self) -> u64 {
        match self {
            Self::Low(value) => value.into(),
            Self::Bits(one, other) => 1 << (one % 64) | 1 << (other % 64),
            Self::Negative(value) => u64::from(value).wrapping_neg(),
            Self::Any(value) => value,
        }
    }
}

fuzz_target!(|input: &[u8]| {
    let mut parts = input.splitn(2, |&byte| byte == b'\n');
    let Some(Ok(text)) = parts.next().map(str::from_utf8) else { return };
    let guest = &mut Unstructured::new(parts.next().unwrap_or_default());
    // An unknown event takes long to refuse, so a line is tried as one or the other.
    match text.strip_prefix("-e ") {
        Some(events) => read_events(events),
        None => read_pmu(text, guest),
    }
});

fn assert_one_line(error: impl ToString) {
    let message = error.to_string();
    assert!(!message.contains(char::is_control), "{message:?}");
}

fn read_events(text: &str) {
    match Event::parse_list(text) {
        Ok(events) => {
            assert!(events.iter().all(|it| !it.to_string().is_empty()));
            _ = Settings::new(events, DEFAULT_RATE).map_err(assert_one_line);
        }
        Err(error) => assert_one_line(error),
    }
}

fn read_pmu(text: &str, guest: &mut Unstructured) {
    match text.parse() {
        Ok(Choice::None) => {}
        Ok(Choice::Host(host)) => {
            let mut leaves = host_cpuid(guest);
            _ = host.arm_events().map_err(assert_one_line);
            _ = host.edit_cpuid(&mut leaves).map_err(assert_one_line);
            host.filter(&leaves);
        }
        Ok(Choice::Model(spec)) => {
            // The engine is sent this text.
            assert_eq!(spec.to_string().parse(), Ok(spec.clone()));
            spec.edit_cpuid(&mut host_cpuid(&mut Unstructured::new(&[])), |_| true);
            drive(&spec, guest);
        }
        Err(error) => assert_one_line(error),
    }
}

fn host_cpuid(u: &mut Unstructured) -> Vec<Leaf> {
    let leaf = |function| {
        let [eax, ebx, ecx, edx] = u.arbitrary().unwrap_or_default();
        Leaf { function, index: 0, eax, ebx, ecx, edx }
    };
    LEAVES.map(leaf).into()
}

fn drive(spec: &Spec, guest: &mut Unstructured) {
    let mut pmu = Pmu::new(spec);
    let mut journal = Journal::default();
    (journal.trace, journal.check) = (true, true);
    pmu.keep_journal(journal);
    let msrs: Vec<_> = spec.msrs().into_iter().chain(spec.foreign_msrs()).flatten().collect();
    let msr = |register: u8| msrs.get(usize::from(register)).copied().unwrap_or(register.into());
    while !guest.is_empty() {
        let Ok(action) = guest.arbitrary() else { break };
        match action {
            Action::Read { register, in_user_mode } => {
                _ = pmu.read_msr(msr(register));
                _ = Register::from_index(register).map(|it| pmu.read_register(it, in_user_mode));
            }
            Action::Write { register, value, in_user_mode } => {
                _ = pmu.write_msr(msr(register), value.get());
                _ = Register::from_index(register)
                    .map(|it| pmu.write_register(it, value.get(), in_user_mode));
            }
            Action::Rdpmc(ecx) => _ = pmu.rdpmc(ecx),
            Action::Run(amount) => pmu.advance(|_| amount.get()),
            Action::Retire { in_user_mode, counts } => pmu.retire(in_user_mode, |_| counts),
            Action::Interrupt { is_delivered } if pmu.take_interrupt() => {
                pmu.note_delivery(is_delivered);
            }
            Action::Interrupt { .. } => {}
        }
        // The VMM would re-enter the guest for no time at all, for ever.
        assert!(pmu.running().all(|it| it.until_interrupt != Some(0)));
        read_journal(spec, &mut pmu);
    }
    pmu.finish();
    read_journal(spec, &mut pmu);
}

fn read_journal(spec: &Spec, pmu: &mut Pmu) {
    while let Some(entry) = pmu.take_entry() {
        match entry {
            Entry::Activity(activity) => assert_one_line(spec.describe(&activity)),
            Entry::Finding(finding) => assert_one_line(finding),
            _ => {}
        }
    }
}
