use tprof_introspect::image::Kernel;
use tprof_introspect::symbols::SymbolTable;
use tprof_introspect::symbols::file::{Identity, SymbolFile, SymbolFileError};

use crate::build::run;

fn table(listing: &[u8]) -> SymbolTable {
    SymbolFile::parse(listing).unwrap().fit(&Identity::new(&[], Vec::new())).unwrap()
}

fn functions(table: &SymbolTable) -> Vec<(u64, u64, &str)> {
    table.iter().map(|symbol| (symbol.start, symbol.size, symbol.name)).collect()
}

#[test]
fn only_code_has_names() {
    let table = table(
        b"1000 T _stext\n1000 T first\n1040 t last\n1080 T _etext\n2000 W weak_data\n2100 D data
          3000 T _sinittext\n3010 t setup\n3020 T _einittext\n1010 A number",
    );
    assert_eq!(
        functions(&table),
        [(0x1000, 64, "first"), (0x1040, 64, "last"), (0x3010, 16, "setup")]
    );
    assert_eq!(table.lookup(0x107f).unwrap().name, "last");
    for address in [0, 0xfff, 0x1080, 0x2000, 0x2100, 0x3000, 0x3020, u64::MAX] {
        assert_eq!(table.lookup(address), None, "{address:#x}");
    }
    assert_eq!(table.address_of("data"), Some(0x2100));
    assert_eq!(table.address_of("_stext"), Some(0x1000));
}

#[test]
fn the_useful_alias_wins_in_any_order() {
    let groups = [
        ["T __schedule", "T __sched_text_start", "T __start_hot"],
        ["T __x64_sys_getpid", "t __do_sys_getpid", "T __ia32_sys_getpid"],
        ["W memcpy", "T __memcpy", "T __pi_memcpy"],
        ["T __stop_tty", "T _stext", "D table"],
    ];
    for mut aliases in groups {
        let best = &aliases[0][2..];
        for _ in 0..3 {
            aliases.rotate_left(1);
            let listing = aliases.map(|alias| format!("1000 {alias}\n")).concat();
            assert_eq!(table(listing.as_bytes()).lookup(0x1000).unwrap().name, best);
        }
    }
}

#[test]
fn added_names_only_fill_gaps() {
    let mut own = table(b"1000 10 T own\n1030 10 T own_too");
    own.add(&table(b"1008 04 T rival\n1020 20 T extra\n2000 D own\n2008 D data"));
    assert_eq!(
        functions(&own),
        [(0x1000, 16, "own"), (0x1020, 16, "extra"), (0x1030, 16, "own_too")]
    );
    assert_eq!((own.address_of("own"), own.address_of("data")), (Some(0x1000), Some(0x2008)));
}

#[test]
fn landmarks_are_unique_and_span_the_table() {
    let line = |n: u64| match n % 2 {
        0 => format!("{:x} T unique_{n}\n", 0x1000 + 16 * n),
        _ => format!("{:x} t common\n", 0x1000 + 16 * n),
    };
    let table = table((0..62).map(line).collect::<String>().as_bytes());
    let names: Vec<_> = table.landmarks().iter().map(|symbol| symbol.name).collect();
    assert_eq!(names, (0..=60).step_by(4).map(|n| format!("unique_{n}")).collect::<Vec<_>>());
}

const GUEST: &[u8] = b"
    .macro function name
    .type \\name, @function
\\name: .skip 16
    .size \\name, 16
    .endm
    .globl _start
_start: .skip 16
    function _ZN4ring4pushEil
    function _ZN4core3fmt5write17h0123456789abcdefE
    function _RNvCs1234_5guest4spin
    .skip 16
    .type outer, @function
outer: .skip 8
inner_label: .skip 8
    .size outer, 16
tail: .skip 4
    .data
counter: .quad 0
";

/// What `command` prints about [`GUEST`], linked at 1 MiB.
fn linked_guest(command: &str) -> Vec<u8> {
    let link = "cc -nostdlib -static -no-pie -Wl,-Ttext=0x100000,--build-id=none guest.s -o guest";
    run(&format!("{link} && {command}"), "guest.s", GUEST)
}

#[test]
#[cfg_attr(not(target_arch = "x86_64"), ignore = "needs an x86-64 C compiler")]
fn an_elf_gives_sized_and_demangled_names() {
    let kernel = Kernel::parse(&linked_guest("cat guest")).unwrap();
    let expected = [
        (0x10_0000, 16, "_start"),
        (0x10_0010, 16, "ring::push(int, long)"),
        (0x10_0020, 16, "core::fmt::write"),
        (0x10_0030, 16, "guest::spin"),
        (0x10_0050, 16, "outer"),
        (0x10_0060, 4, "tail"),
    ];
    assert_eq!(functions(kernel.symbols()), expected);
    assert!(!kernel.is_linux() && kernel.symbols().address_of("counter").is_some());
}

#[test]
#[cfg_attr(not(target_arch = "x86_64"), ignore = "needs an x86-64 C compiler")]
fn what_binutils_makes_of_an_elf_fits_it() {
    let kernel = Kernel::parse(&linked_guest("cat guest")).unwrap();
    let debug_file = "objcopy --only-keep-debug guest debug && cat debug";
    for command in ["nm guest", "nm -n -S guest", "nm -C guest", debug_file] {
        let file = SymbolFile::parse(&linked_guest(command)).expect(command);
        let table = file.fit(&kernel.identity()).expect(command);
        assert_eq!(table.lookup(0x10_001f).unwrap().name, "ring::push(int, long)", "{command}");
    }
    let stripped = SymbolFile::parse(&linked_guest("strip guest && cat guest"));
    assert_eq!(stripped.unwrap_err(), SymbolFileError::Stripped);
}
