use std::fs;
use std::path::Path;

use proptest::prelude::*;
use tprof_introspect::image::Kernel;
use tprof_introspect::symbols::SymbolTable;
use tprof_introspect::symbols::file::{
    Identity, LoadError, SymbolFile, SymbolFileError, SymbolFiles,
};

use crate::build::{BUILD_ID, TEXT, bzimage, kallsyms, linux};

/// A listing of the kernel that [`linux`] builds, `slide` bytes up.
fn map(slide: u64, text_size: u64) -> String {
    let symbols = [(0, "T _text"), (0, "T alpha"), (0xa0, "t beta"), (text_size, "T _etext")];
    let line = |(offset, rest)| format!("{:016x} {rest}\n", TEXT + slide + offset);
    "0000000000000040 A percpu\n".to_owned() + &symbols.map(line).concat()
}

fn fit(file: impl AsRef<[u8]>) -> Result<SymbolTable, SymbolFileError> {
    SymbolFile::parse(file.as_ref())?.fit(&Kernel::parse(&linux(&[])).unwrap().identity())
}

#[test]
fn every_dialect_gives_the_same_names() {
    let plain = map(0, 0x4000);
    let dialects = [
        plain.replace('\n', "\r\n"),
        plain.replace('\n', "\r"),
        format!("\u{feff}{plain}"),
        plain.replace('\n', "\n\u{feff}"),
        plain.replace("beta", "beta\t/my src/b.c:12").replace("alpha", "alpha\ta.S:?"),
        plain.lines().chain(["  U memcpy"]).map(|line| format!("my kernel:{line}\n")).collect(),
        plain.replace("ffffffff", "0xFFFFFFFF").replace("a0 ", "A0 "),
        plain.replace(' ', "\t").replace('\n', " \n\n"),
        plain.lines().rev().collect::<Vec<_>>().join("\n"),
        format!("                 U memcpy\n{plain}                 w hook\n"),
        format!("{plain}ffffffffc0000000 t probe\t[virtio]\nffffffffc0000040 t alpha [bpf]\n"),
        format!("{plain}{:016x} t \n", TEXT + 0xa0),
        map(0x1e0_0000, 0x4000),
        plain,
    ];
    for text in dialects {
        let table = fit(&text).expect(&text);
        let found: Vec<_> = table.iter().map(|it| (it.start - TEXT, it.size, it.name)).collect();
        assert_eq!(found, [(0, 0xa0, "alpha"), (0xa0, 0x3f60, "beta")], "{text}");
        assert_eq!(table.address_of("percpu"), Some(0x40));
        assert_eq!(table.address_of("_text"), Some(TEXT));
    }
}

#[test]
fn no_name_depends_on_the_order_of_the_lines() {
    let lines = vec![
        "a000 T _text",
        "a000 t __first",
        "a000 W first",
        "a000 T start",
        "a000 T begin",
        "a100 20 t twice",
        "a100 10 t twice",
        "a110 t label",
        "a200 T _etext",
        "a300 T _etext",
        "a280 t between",
        "b000 T _sinittext",
        "b100 T _einittext",
    ];
    let functions = |lines: &[&str]| {
        let file = SymbolFile::parse(lines.join("\n").as_bytes()).unwrap();
        format!("{:?}", Vec::from_iter(file.fit(&Identity::new(&[], Vec::new())).unwrap().iter()))
    };
    proptest!(crate::seeded(100), |(shuffled in Just(lines.clone()).prop_shuffle())| {
        prop_assert_eq!(functions(&shuffled), functions(&lines));
    });
}

#[test]
fn a_name_that_spells_a_magic_number_makes_no_image_of_a_listing() {
    for (at, magic) in [(0x38, "ARMd"), (0x202, "HdrS")] {
        let text = format!("{:x<at$}{magic}\n{}", "0 A ", map(0, 0x4000));
        assert_eq!(fit(text).unwrap().len(), 2);
    }
}

#[test]
fn each_useless_file_has_its_own_cause() {
    use SymbolFileError::*;
    let placeholder =
        "ffffffffffffffff B The real System.map is in the linux-image-<version>-dbg package";
    let cases = [
        ("", Empty),
        ("\r\n", Empty),
        (placeholder, Placeholder),
        ("0000000000000000 T _text\n0000000000000000 t beta\n", ZeroAddresses),
        ("1000 D data\n", NoFunctions),
        ("1000 T alpha\nCONFIG_SMP=y\n", NotASymbol(2)),
        ("0000000001048576 T _start\n0000000001048624 T main\n", NotHexadecimal),
        ("-000002130706432 T _text\n", NotHexadecimal),
        ("18446744071578845184 T _text\n", NotHexadecimal),
        ("\0a.o:1000 T main\n", NotASymbol(1)),
        ("1000 T main\n", NoLandmark("_text".into())),
        (&map(0, 0x4010), MisplacedLandmark("_etext".into())),
        (&map(0, 0x20_4000), MisplacedLandmark("_etext".into())),
        (&map(0x40, 0x4000), MisplacedLandmark("_text".into())),
    ];
    for (text, cause) in cases {
        assert_eq!(fit(text).unwrap_err(), cause);
    }
    assert_eq!(fit(linux(&[])).unwrap_err(), Stripped);
}

#[test]
fn a_bzimage_lends_its_kallsyms_to_its_own_build_only() {
    let layout = kallsyms::layouts()[0];
    let image = bzimage(&linux(&kallsyms::write(&kallsyms::entries(300, layout), layout)));
    let file = SymbolFile::parse(&image).unwrap();
    let table = file.fit(&Identity::new(&BUILD_ID, Vec::new())).unwrap();
    assert_eq!(table.lookup(TEXT + 16 * 7).unwrap().name, "function_7");
    let error = file.fit(&Identity::new(&[0xab, 0x0c], Vec::new())).unwrap_err();
    assert!(matches!(error, SymbolFileError::OtherBuildId { expected, .. } if expected == "ab0c"));
}

#[test]
fn a_named_file_must_fit_but_a_folder_needs_only_one_that_does() {
    let kernel = Kernel::parse(&linux(&[])).unwrap();
    let load = |path: &Path| SymbolFiles::load(&[path.to_owned()], &kernel.identity());
    let folder = tempfile::tempdir().unwrap();
    let (other, right) = (folder.path().join("other.map"), folder.path().join("right.map"));
    fs::write(&other, map(0, 0x5000)).unwrap();
    fs::write(folder.path().join("initrd"), [0; 9000]).unwrap();

    for unusable in [&other, &right] {
        let message = load(unusable).unwrap_err().to_string();
        assert!(message.starts_with(unusable.to_str().unwrap()), "{message}");
    }
    assert!(matches!(load(folder.path()), Err(LoadError::NoneFits(_))));
    fs::write(&right, map(0, 0x4000)).unwrap();
    assert_eq!(load(folder.path()).unwrap().kernel.lookup(TEXT + 0xa0).unwrap().size, 0x3f60);
}

#[test]
fn a_listing_past_the_limit_is_refused() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, map(0, 0x4000).repeat(100)).unwrap();
    file.as_file().set_len((256 << 20) + 1).unwrap();
    let error =
        SymbolFiles::load(&[file.path().into()], &Identity::new(&[], Vec::new())).unwrap_err();
    assert!(error.to_string().contains("limit of 256 MiB"), "{error}");
}

proptest! {
    #![proptest_config(crate::seeded(1000))]

    #[test]
    fn any_listing_gives_disjoint_functions_that_are_found_again(
        text in "((f{14})?[0-9a-f]{2} ([0-9a-f]{2} |f{16} )?[TtWDA] (_etext|_Z1fv|_R|é|[a-c])\n){1,12}",
    ) {
        let Ok(file) = SymbolFile::parse(text.as_bytes()) else { return Ok(()) };
        let table = file.fit(&Identity::new(&[], Vec::new())).unwrap();
        for symbol in table.iter() {
            prop_assert_eq!(table.lookup(symbol.start), Some(symbol));
            prop_assert_eq!(table.lookup(symbol.start + (symbol.size - 1)), Some(symbol));
        }
    }
}
