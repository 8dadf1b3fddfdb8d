use super::guest::*;
use crate::memory::VirtAddr;
use crate::os::Task;
use crate::os::linux::Reader;
use crate::os::linux::addresses::Addresses;
use crate::os::linux::task::Tasks;

const DD: Task = Task {
    address: VirtAddr(TASK),
    pid: 70,
    tid: 71,
    comm: *b"dd\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0",
    mm: Some(VirtAddr(MM)),
};

#[test]
fn the_current_task_is_found_through_either_variable() {
    for era in ERAS {
        assert_eq!(era.reader().task(&Guest::new(era), BIAS, VirtAddr(PER_CPU)), Some(DD));
    }
}

#[test]
fn a_linked_per_cpu_symbol_slides_and_takes_the_base_only_with_smp() {
    for (is_smp, symbol) in [(true, PER_CPU + 24 - 0x100), (false, PER_CPU + 24)] {
        let current_task = Some(VirtAddr(symbol - BIAS));
        let addresses = Addresses { current_task, is_smp, ..Era::Old.addresses() };
        let mut reader = Reader::new(&Era::Old.layout(&addresses));
        assert_eq!(reader.task(&Guest::new(Era::Old), BIAS, VirtAddr(0x100)), Some(DD));
    }
}

#[test]
fn an_impossible_pid_gives_no_task() {
    let mut guest = Guest::new(Era::New);
    guest.words(TASK + 32, &[4 << 20]);
    assert_eq!(Era::New.reader().task(&guest, BIAS, VirtAddr(PER_CPU)), None);
}

#[test]
fn tables_without_the_kernels_data_do_not_hold_it() {
    let mut guest = Guest::empty();
    assert!(Era::New.reader().holds_kernel(&guest, BIAS));
    guest.bytes.clear();
    assert!(!Era::New.reader().holds_kernel(&guest, BIAS));
}

/// `init_task` as linked: `mm` at 16, the ids at 32, a canary, `real_parent` at 48, `comm` at 112.
fn linked_init_task() -> Guest {
    let mut image = Guest::empty();
    let (me, children, sibling) = (LINKED, LINKED + 64, LINKED + 80);
    image.words(BASE + 24, &[MM - BIAS]);
    image.words(BASE + 48, &[me, me, children, children, sibling, sibling, me]);
    image.write(BASE + 112, b"swapper");
    image
}

/// A guest in which `init_task` has children with these ids.
fn with_children(ids: &[u64]) -> Guest {
    let mut guest = Guest::new(Era::Old);
    guest.write(INIT_TASK + 112, b"swapper/0");
    let mut nodes = vec![INIT_TASK + 64];
    for (id, child) in ids.iter().zip([BASE + 0x400, BASE + 0x500]) {
        guest.words(child + 32, &[id << 32 | id, 0x5eed_5eed_5eed_5e00, INIT_TASK]);
        nodes.push(child + 80);
    }
    guest.link(&nodes);
    guest
}

fn inferred(has_canary: bool) -> Tasks {
    let addresses = Addresses { has_canary, ..Era::Old.addresses() };
    Tasks::infer(&addresses, &linked_init_task().bytes).unwrap()
}

#[test]
fn inferred_offsets_serve_once_the_guest_confirms_them() {
    let mut tasks = inferred(true);
    let mut current = |guest: &Guest| tasks.current(guest, BIAS, VirtAddr(PER_CPU));
    assert_eq!(current(&with_children(&[])), None);
    assert_eq!(current(&with_children(&[1, 1])), None);
    assert_eq!(current(&with_children(&[1, 2])), Some(DD));
}

#[test]
fn init_task_is_named_before_it_has_children() {
    let mut guest = with_children(&[]);
    guest.words(PER_CPU + 24, &[INIT_TASK]);
    let task = inferred(true).current(&guest, BIAS, VirtAddr(PER_CPU)).unwrap();
    assert_eq!((task.pid, task.mm, &task.comm[..10]), (0, None, &b"swapper/0\0"[..]));
}

#[test]
fn a_wrong_guess_gives_no_task() {
    assert_eq!(inferred(false).current(&with_children(&[1, 2]), BIAS, VirtAddr(PER_CPU)), None);
}

#[test]
fn nothing_is_inferred_from_a_shuffled_struct() {
    let mut image = linked_init_task();
    image.words(BASE + 56, &[0]);
    assert!(Tasks::infer(&Era::Old.addresses(), &image.bytes).is_none());
}
