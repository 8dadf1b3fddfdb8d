//! Listings for stripped kernels. The right name of each address is the unstripped ELF's.

use std::fs;
use std::process::Command;

use tempfile::TempDir;
use tprof_introspect::image::Kernel;
use tprof_introspect::image::outline::Outline;
use tprof_introspect::symbols::SymbolTable;
use tprof_introspect::symbols::file::{SymbolFile, SymbolFileError};

/// In each build one function has more no-ops. Only a pointer leads to `handler`.
const SOURCE: &str = r#"
#define F(name, number, work) __attribute__((noipa)) void name(int n) { \
    __asm__ volatile(".rept %c0; nop; .endr" : : "i"(GROWN == number ? BY : 0)); work; sink++; }
__attribute__((section(".text"))) const unsigned header[] = {0x1badb002, 0, -0x1badb002};
char __aeabi_unwind_cpp_pr0, __aeabi_unwind_cpp_pr1;
volatile int sink;
void (*volatile hook)(int);
F(first, 1, while (n--) sink += n)
LINKAGE F(hidden, 2, if (n) first(n))
F(middle, 3, hidden(n); for (int i = 0; i < n; i++) first(i))
static F(handler, 4, while (sink < n) sink *= 3)
F(_start, 5, hook = handler; middle(n); for (;;) hook(n))
"#;

/// The prefix of the tools, and the compiler's options.
const TARGETS: [(&str, &str); 5] = [
    ("x86_64-linux-gnu", "-Wl,-Ttext=0x100030"),
    ("x86_64-linux-gnu", "-m32 -Wl,-Ttext=0x100030"),
    ("aarch64-linux-gnu", "-Wl,-Ttext=0x40100030"),
    ("arm-linux-gnueabihf", "-marm -Wl,-Ttext=0x40100030"),
    ("arm-linux-gnueabihf", "-mthumb -Wl,-Ttext=0x40100030"),
];

struct Builds {
    folder: TempDir,
    tools: &'static str,
    options: String,
    stripped: Kernel,
    right: SymbolTable,
}

impl Builds {
    /// For every target, with and without call frame information.
    fn all(options: &str) -> impl Iterator<Item = Self> {
        let tables =
            ["-fasynchronous-unwind-tables", "-fno-asynchronous-unwind-tables -fno-unwind-tables"];
        TARGETS.into_iter().flat_map(move |(tools, target)| {
            tables.map(|tables| Self::new(tools, format!("{target} {tables} {options}")))
        })
    }

    fn new(tools: &'static str, options: String) -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("k.c"), SOURCE).unwrap();
        let kernel = |then| Kernel::parse(&build(&folder, tools, &options, (0, 0), then)).unwrap();
        let (stripped, right) = (kernel("$T-strip k; cat k"), kernel("cat k").symbols().clone());
        Self { folder, tools, options, stripped, right }
    }

    /// Fits what `command` prints of the build in which one function has `grown`.
    fn fit(&self, grown: (u32, u32), command: &str) -> Result<SymbolTable, SymbolFileError> {
        let file = build(&self.folder, self.tools, &self.options, grown, command);
        let mut identity = self.stripped.identity();
        identity.outline = Outline::from_numbers(&identity.outline.to_numbers());
        SymbolFile::parse(&file)?.fit(&identity)
    }

    /// The functions that `table` names throughout. It must name no byte of any wrongly.
    #[track_caller]
    fn named(&self, table: &SymbolTable) -> Vec<&str> {
        let functions = self.right.iter().filter(|function| {
            let names = (function.start..function.start + function.size).map(|at| table.lookup(at));
            let names: Vec<_> = names.flatten().map(|it| it.name).collect();
            let wrong = names.iter().find(|&&name| name != function.name);
            assert_eq!(wrong, None, "in {}: {} {}", function.name, self.tools, self.options);
            names.len() as u64 == function.size
        });
        functions.map(|function| function.name).collect()
    }
}

fn build(folder: &TempDir, tools: &str, options: &str, grown: (u32, u32), then: &str) -> Vec<u8> {
    let (number, by) = grown;
    let script = format!(
        "T={tools}; K=k{number}-{by}
        test -e $K || $T-gcc -O2 -w -fno-toplevel-reorder -nostdlib -static -fno-pie -no-pie \
         -Wl,--build-id=none -DGROWN={number} -DBY={by} {options} k.c -o $K
        cp $K k; {then}"
    );
    let output = Command::new("sh").args(["-ec", &script]).current_dir(folder).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

#[test]
#[cfg_attr(not(target_arch = "x86_64"), ignore = "needs the cross compilers of an x86-64 machine")]
fn only_a_whole_listing_of_its_own_build_names_a_stripped_kernel() {
    for builds in Builds::all("-DLINKAGE=static") {
        let all = ["first", "hidden", "middle", "handler", "_start"];
        let debug_file = "$T-objcopy --only-keep-debug k debug; cat debug";
        for command in ["$T-nm k", "$T-nm -S k", "cat k", debug_file] {
            let table = builds.fit((0, 0), command).expect(&builds.options);
            assert_eq!(builds.named(&table), all, "{command} {}", builds.options);
        }
        let globals = builds.fit((0, 0), "$T-nm -g -S k").expect(&builds.options);
        assert_eq!(builds.named(&globals), ["first", "middle", "_start"]);
        let one_less = builds.fit((0, 0), "$T-nm k | grep -v hidden").expect(&builds.options);
        assert_eq!(builds.named(&one_less), ["first", "middle", "handler", "_start"]);

        let refusal = |grown, command| builds.fit(grown, command).expect_err(&builds.options);
        assert_eq!(refusal((0, 0), "$T-nm -g k"), SymbolFileError::OnlyGlobals);
        assert_eq!(refusal((0, 0), "$T-nm -t d k"), SymbolFileError::NotHexadecimal);
        assert_eq!(refusal((0, 0), "$T-nm -t o k"), SymbolFileError::NotHexadecimal);
        assert_eq!(refusal((5, 1), "cat k"), SymbolFileError::OtherCode);
        for grown in [(1, 16), (2, 32), (3, 20), (4, 48)] {
            if let Ok(table) = builds.fit(grown, "$T-nm k") {
                builds.named(&table);
            }
        }
    }
}

#[test]
#[cfg_attr(not(target_arch = "x86_64"), ignore = "needs the cross compilers of an x86-64 machine")]
fn a_static_function_that_is_never_called_directly_is_missed_in_nm_g() {
    for builds in Builds::all("-DLINKAGE=") {
        let refusal = builds.fit((0, 0), "$T-nm -g k").expect_err(&builds.options);
        assert_eq!(refusal, SymbolFileError::OnlyGlobals);
    }
}
