use proptest::prelude::*;

use super::process::{Known, Process};
use crate::memory::{VirtAddr, VirtualMemory};
use crate::unwind::MAX_FRAMES;
use crate::unwind::x86_64::Registers;
use crate::user::{PAGE, Placed, Program, page_of};

const PIE: &str = "-fPIE -pie -fomit-frame-pointer";
const NO_CFI: &str = "-fno-asynchronous-unwind-tables";

/// Walks from every instruction of the call from `main` and back, and from the signal handler.
fn check_every_instruction(mut process: Process, use_maps: bool) {
    let mut known = process.files();
    let mut seen = Vec::new();
    while seen.len() < 5 {
        let stack = known.stack(&process, use_maps, &process.interrupted);
        assert_eq!(known.stack(&process, use_maps, &process.handler), format!("handler {stack}"));
        seen.push(stack);
        seen.dedup();
        process.step();
    }
    let (main, outer) = ("main _start", "outer main _start");
    assert_eq!(seen, [main, outer, "inner outer main _start", outer, main]);
}

#[test]
fn cfi_leads_through_the_plt_the_resolver_and_signal_frames() {
    check_every_instruction(Process::start(PIE), true);
}

#[test]
fn a_static_program_is_walked() {
    check_every_instruction(Process::start("-static"), true);
}

#[test]
fn debug_frame_stands_in_for_eh_frame() {
    check_every_instruction(Process::start(&format!("{PIE} {NO_CFI} -g")), true);
}

#[test]
fn frame_pointers_are_followed_in_prologues_and_epilogues_too() {
    check_every_instruction(Process::start(&format!("-fno-omit-frame-pointer {NO_CFI}")), true);
}

/// `main` never returns, so its own caller stays unknown.
#[test]
fn code_with_neither_tables_nor_frame_pointers_is_read_to_its_return() {
    let mut process = Process::start(&format!("{PIE} {NO_CFI}"));
    let (mut known, mut seen) = (process.files(), Vec::new());
    while seen.len() < 5 {
        let stack = known.stack(&process, true, &process.interrupted);
        assert_eq!(known.stack(&process, true, &process.handler), format!("handler {stack}"));
        seen.push(stack);
        seen.dedup();
        process.step();
    }
    let (main, outer) = ("main cut", "outer main cut");
    assert_eq!(seen, [main, outer, "inner outer main cut", outer, main]);
}

#[test]
fn code_in_anonymous_memory_is_named_only_while_it_has_the_files_bytes() {
    let mut process = Process::start(PIE);
    let (mut known, registers) = (process.files(), process.interrupted);
    for (mapped, _) in process.maps.iter_mut().filter(|it| it.0.range.contains(&registers.ip)) {
        (mapped.file, mapped.offset) = (None, 0);
    }
    assert_eq!(known.stack(&process, true, &registers), "main _start");
    process.write(page_of(registers.ip) + PAGE - 1, b"!");
    assert!(known.stack(&process, true, &registers).starts_with('?'));
}

#[test]
fn files_are_found_without_mappings_or_build_ids() {
    check_every_instruction(Process::start(PIE), false);
    check_every_instruction(Process::start("-static -Wl,--build-id=none"), false);
}

#[test]
fn a_forked_child_needs_no_header_page() {
    for use_maps in [true, false] {
        let mut process = Process::start(PIE);
        process.hide_headers();
        check_every_instruction(process, use_maps);
    }
}

#[test]
fn code_that_is_not_present_is_known_by_its_neighbours() {
    let mut process = Process::start("-static");
    process.hide_headers();
    let page = page_of(process.interrupted.ip);
    process.absent.push(page..page + PAGE);
    assert_eq!(process.files().stack(&process, false, &process.interrupted), "main _start");
}

#[test]
fn another_program_at_the_same_address_gets_no_names() {
    let first = Process::start("-static");
    let mut second = Process::start("-static -UINCREMENT -DINCREMENT=2");
    let mut known = first.files();
    for hide in [false, true] {
        assert_eq!(known.stack(&first, false, &first.interrupted), "main _start");
        if hide {
            second.hide_headers();
        }
        assert!(known.stack(&second, false, &second.interrupted).starts_with('?'));
    }
}

const NO_ID: &str = "-Wl,--build-id=none";

#[test]
fn twins_without_build_ids_are_told_apart_by_their_code() {
    for linking in [PIE, "-static"] {
        let flags = |increment| format!("{linking} {NO_ID} -UINCREMENT -DINCREMENT={increment}");
        let (first, mut second) = (Process::start(&flags(1)), Process::start(&flags(2)));
        for (use_maps, hides_headers) in [(true, false), (false, false), (true, true)] {
            if hides_headers {
                second.hide_headers();
            }
            let mut known = first.files();
            assert_eq!(known.stack(&first, use_maps, &first.interrupted), "main _start");
            assert!(known.stack(&second, use_maps, &second.interrupted).starts_with('?'));

            let mut both = second.files().files;
            both.push(known.files.remove(0));
            assert_eq!(
                Known::new(both).stack(&second, use_maps, &second.interrupted),
                "main _start"
            );
        }
    }
}

#[test]
fn twins_with_the_same_code_are_told_apart_by_their_paths() {
    let processes = ["inner", "other"].map(|it| Process::start(&format!("{NO_ID} -Dinner={it}")));
    let files = processes.iter().map(|process| process.files().files.remove(0));
    let mut known = Known::new(files.collect());
    for (index, process) in (0..).zip(&processes) {
        let placed = place_of_leaf(&mut known, process, process.interrupted.ip);
        assert_eq!(placed.unwrap().program, Some(index));
        assert!(known.stack(process, false, &process.interrupted).starts_with('?'));
    }
}

fn place_of_leaf(known: &mut Known, process: &Process, ip: u64) -> Option<Placed> {
    let (registers, mut leaf) = (Registers { ip, ..Registers::default() }, None);
    known.walker.walk(&known.programs, process, Some(process), &registers, 1, |_, placed| {
        leaf = placed.cloned();
    });
    leaf
}

#[test]
fn an_unknown_file_gives_its_build_id_or_else_file_offsets() {
    let mut process = Process::start("-no-pie -Wl,-Ttext-segment=0x500000,--build-id=0xabcd1234");
    let ip = process.interrupted.ip;
    let placed = place_of_leaf(&mut Known::new(Vec::new()), &process, ip).unwrap();
    assert_eq!((placed.program, placed.bias), (None, 0));
    assert_eq!(placed.build_id[..], [0xab, 0xcd, 0x12, 0x34]);
    assert!(placed.path.ends_with(b"/stepped"));

    process.hide_headers();
    let placed = place_of_leaf(&mut Known::new(Vec::new()), &process, ip).unwrap();
    assert_eq!((placed.bias, placed.build_id.len()), (0x50_0000, 0));
    let stack = process.interrupted.general[Registers::SP];
    assert_eq!(place_of_leaf(&mut process.files(), &process, stack), None);
}

#[test]
fn a_file_that_is_rewritten_in_place_is_not_taken_for_what_it_was() {
    let (old, new) = (*b"old!", *b"new!");
    let process = Process::start(&format!("{PIE} -Wl,--build-id={:#x}", u32::from_be_bytes(old)));
    let (mut known, ip) = (process.files(), process.interrupted.ip);
    for _ in 0..2 {
        assert_eq!(place_of_leaf(&mut known, &process, ip).unwrap().program, Some(0));
    }
    let bias = place_of_leaf(&mut known, &process, ip).unwrap().bias;
    let offset = known.files[0].bytes().windows(old.len()).position(|it| it == old).unwrap();
    process.write(bias + offset as u64, &new);
    let placed = place_of_leaf(&mut known, &process, ip).unwrap();
    assert_eq!((placed.program, &placed.build_id[..]), (None, &new[..]));
}

#[test]
fn a_debug_file_places_its_program_but_yields_to_it() {
    let (process, folder) = (Process::start(&format!("{PIE} -g")), tempfile::tempdir().unwrap());
    let program = process.files().files.remove(0);
    let command = format!("objcopy --only-keep-debug {} debug; cat debug", program.path());
    let debug = || Program::parse("debug", super::shell(folder.path(), &command)).unwrap();
    let mut alone = Known::new(vec![debug()]);
    assert!(alone.stack(&process, true, &process.interrupted).starts_with("main"));
    let mut both = Known::new(vec![debug(), program]);
    assert_eq!(
        place_of_leaf(&mut both, &process, process.interrupted.ip).unwrap().program,
        Some(1)
    );
}

/// A process with some words replaced.
struct Corrupt<'a>(&'a Process, Vec<(u64, u64)>);

impl VirtualMemory for Corrupt<'_> {
    fn read(&self, at: VirtAddr, into: &mut [u8]) -> Option<()> {
        self.0.read(at, into)?;
        for (address, word) in &self.1 {
            for (address, byte) in (*address..).zip(word.to_le_bytes()) {
                let index = usize::try_from(address.wrapping_sub(at.0)).unwrap();
                if let Some(slot) = into.get_mut(index) {
                    *slot = byte;
                }
            }
        }
        Some(())
    }
}

#[test]
fn corrupt_stacks_and_headers_give_bounded_walks_of_mapped_addresses() {
    let process = Process::start(PIE);
    let known = std::cell::RefCell::new(process.files());
    let (ip, sp) = (process.handler.ip, process.handler.general[Registers::SP]);
    let header = process.maps.iter().find(|it| it.1.ends_with("/stepped")).unwrap().0.range.start;
    let near = |base: u64, words: u64| (0..words).prop_map(move |word| base + 8 * word);
    let place = prop_oneof![near(sp, 96), near(header, 128)];
    let word = prop_oneof![any::<u64>(), Just(0), Just(u64::MAX), near(sp, 96), ip - 64..ip + 256];
    let damage = prop::collection::vec((place, word), 1..48);
    proptest!(super::seeded(300), |(damage in damage, use_maps: bool)| {
        let Known { walker, programs, .. } = &mut *known.borrow_mut();
        let (memory, mut frames) = (Corrupt(&process, damage), Vec::new());
        let maps = use_maps.then_some(&process);
        walker.walk(programs, &memory, maps, &process.handler, MAX_FRAMES, |frame, placed| {
            frames.push((frame.instruction(), placed.is_some()));
        });
        prop_assert!((1..=MAX_FRAMES).contains(&frames.len()));
        prop_assert!(frames.iter().all(|&(at, placed)| placed || process.read_u8(at).is_some()));
    });
}
