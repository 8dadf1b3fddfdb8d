//! Running the binary in a scratch folder, and building guests for it.

use std::ffi::OsStr;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::{env, fs, thread};

use libtest_mimic::Trial;
use serde_json::Value;

pub const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// Makes trials of functions, named after them.
#[macro_export]
macro_rules! trials {
    ($needs:expr; $($test:ident),* $(,)?) => {
        vec![$($crate::support::trial(module_path!(), stringify!($test), $needs, $test)),*]
    };
}

/// What a test needs of the machine.
#[derive(Clone, Copy)]
pub enum Needs {
    /// Only what `tools/setup --tests` installs. The emulated host stands in for a missing KVM.
    Nothing,
    /// The machine's own KVM.
    Kvm,
    /// The right to count in kernel mode with perf events.
    PerfEvents,
    /// A hardware PMU behind the machine's KVM.
    Pmu,
}

impl Needs {
    fn lack(self) -> Option<&'static str> {
        let paranoid =
            fs::read_to_string("/proc/sys/kernel/perf_event_paranoid").unwrap_or_default();
        let may_count =
            rustix::process::geteuid().is_root() || matches!(paranoid.trim(), "-1" | "0" | "1");
        match self {
            Self::Nothing => None,
            _ if tprof_machine::check_kvm().is_err() => Some("no /dev/kvm"),
            Self::PerfEvents if !may_count => Some("perf events are forbidden"),
            Self::Pmu if !tprof_machine::has_hardware_virtualization() => Some("no vmx or svm"),
            Self::Pmu if tprof_sampler::check_host_pmu().is_err() => Some("no host PMU"),
            _ => None,
        }
    }
}

pub fn trial(module: &str, name: &str, needs: Needs, test: impl Fn() + Send + 'static) -> Trial {
    let lack = needs.lack();
    let reason = lack.map(|lack| format!(" ({lack})")).unwrap_or_default();
    let module = module.trim_start_matches("e2e::");
    let test = move || {
        test();
        Ok(())
    };
    Trial::test(format!("{module}::{name}{reason}"), test).with_ignored_flag(lack.is_some())
}

/// An Arm guest's width.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arm {
    Bits64,
    Bits32,
}

impl Arm {
    fn compiler(self) -> &'static str {
        match self {
            Self::Bits64 => "aarch64-linux-gnu-gcc",
            Self::Bits32 => "arm-linux-gnueabihf-gcc",
        }
    }

    /// Debian's kernel.
    pub fn kernel(self) -> String {
        kernel(if self == Self::Bits64 { "6.12-cloud-arm64" } else { "6.1-armmp" })
    }
}

/// The folder of one of the kernels that `tools/setup --tests` unpacks.
pub fn kernel_folder(name: &str) -> PathBuf {
    let home = || env::home_dir().unwrap().join(".cache");
    let folder = env::var_os("XDG_CACHE_HOME").map_or_else(home, PathBuf::from);
    let folder = folder.join("tprof-vmm/kernels").join(name);
    assert!(folder.is_dir(), "{} is missing; run tools/setup --tests", folder.display());
    folder
}

pub fn kernel(name: &str) -> String {
    kernel_folder(name).join("vmlinuz").to_str().unwrap().to_owned()
}

/// Whether to boot every pairing of kernel and PMU model: see `tools/test`.
pub fn wants_full_matrix() -> bool {
    env::var_os("TPROF_TEST_MATRIX").is_some_and(|it| it == "full")
}

/// A guest's script that runs `perf record`, and the options that it needs. It leaves `perf.data`
/// and `kallsyms` for [`Scratch::guests_perf`].
///
/// perf reads `/proc/kallsyms` several times over, which takes most of a minute on the emulated
/// host. To record it needs only the address of `_text`, so it is shown only the first lines.
pub fn perf_record(words: &str) -> (String, &'static str) {
    let script = format!(
        "busybox head -n 2000 /proc/kallsyms >head; busybox mount --bind head /proc/kallsyms
        perf record -o perf.data -B -N --no-bpf-event {words}
        busybox umount /proc/kallsyms"
    );
    let options = "--copy-in /usr/bin/perf --copy-in /bin/busybox \
                   --copy-out perf.data --copy-out /proc/kallsyms";
    (script, options)
}

/// A working directory that goes away.
pub struct Scratch {
    folder: tempfile::TempDir,
    arm_host: &'static str,
    /// Whether exact counting single-steps every instruction.
    pub steps: bool,
}

impl Scratch {
    pub fn new() -> Self {
        Self { folder: tempfile::tempdir().unwrap(), arm_host: "", steps: false }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(name)).unwrap()).into_owned()
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.folder.path()).env("TPROF_ARM_HOST", self.arm_host);
        command.env_remove("DEBUGINFOD_URLS");
        if self.steps {
            command.env("TPROF_VMM_STEP", "1");
        }
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    /// Runs a shell command that must succeed, and returns its output.
    pub fn sh(&self, script: &str) -> String {
        finish(self.command("sh").args(["-ec", script]).spawn().unwrap(), b"").expect(0).stdout()
    }

    /// Builds `tests/guests/NAME.c` as a bare-metal guest called `NAME`.
    pub fn bare_metal(&self, name: &str, flags: &str) {
        let bare = Path::new(ROOT).join("guest-images/bare");
        let bare = bare.display();
        self.sh(&format!(
            "cc @'{bare}/flags' -I '{bare}' -T '{bare}/link.ld' {flags} '{bare}/entry.S' \
             '{bare}/runtime.c' '{ROOT}/tests/guests/{name}.c' -o {name}"
        ));
    }

    /// Builds `tests/guests/linux/NAME.c` as a Linux program called `NAME`.
    pub fn program(&self, name: &str, flags: &str) {
        self.sh(&format!("cc -O2 -Wall {flags} '{ROOT}/tests/guests/linux/{name}.c' -o {name}"));
    }

    /// Builds `tests/guests/arm/NAME.c` as a bare-metal guest called `NAME`.
    pub fn arm_bare_metal(&self, arm: Arm, name: &str, flags: &str) {
        let (compiler, bits) = (arm.compiler(), if arm == Arm::Bits64 { 64 } else { 32 });
        let bare = format!("{ROOT}/guest-images/bare/arm");
        self.sh(&format!(
            "{compiler} @'{bare}/flags{bits}' -I '{bare}' -T '{bare}/link.ld' {flags} \
             '{bare}/entry{bits}.S' '{bare}/runtime.c' '{ROOT}/tests/guests/arm/{name}.c' -o {name}"
        ));
    }

    /// Builds `tests/guests/linux/NAME.c` as a static Linux program called `NAME`.
    pub fn arm_program(&self, arm: Arm, name: &str, flags: &str) {
        let (compiler, source) = (arm.compiler(), format!("{ROOT}/tests/guests/linux/{name}.c"));
        self.sh(&format!("{compiler} -O2 -Wall -static {flags} '{source}' -o {name}"));
    }

    /// From now on, Arm guests run on the emulated host that `TPROF_ARM_HOST=variant` chooses.
    pub fn on_arm_host(mut self, variant: &'static str) -> Self {
        self.arm_host = variant;
        self
    }

    /// `tprof-vmm` with `words` split at spaces, and then `rest` as they are.
    ///
    /// `TPROF_TEST_ACCEL` is the `--accel` of each run that names a kernel and no `--accel`.
    pub fn vmm(&self, words: &str, rest: &[&str]) -> Command {
        let mut command = self.command(env!("CARGO_BIN_EXE_tprof-vmm"));
        let mut words: Vec<_> = words.split_whitespace().chain(rest.iter().copied()).collect();
        let accel = env::var("TPROF_TEST_ACCEL");
        if let (Ok(accel), Some(at)) = (&accel, words.iter().position(|&it| it == "--kernel"))
            && !words.contains(&"--accel")
        {
            words.splice(at..at, ["--accel", accel]);
        }
        command.args(words);
        command
    }

    pub fn run_with(&self, words: &str, rest: &[&str]) -> Finished {
        finish(self.vmm(words, rest).spawn().unwrap(), b"")
    }

    pub fn run(&self, words: &str) -> Finished {
        self.run_with(words, &[])
    }

    /// Runs `script` with the guest's shell, on a stock kernel.
    pub fn linux(&self, name: &str, words: &str, script: &str) -> Finished {
        self.run_with(
            words,
            &["--timeout", "300", "--kernel", &kernel(name), "--", "sh", "-c", script],
        )
    }

    /// Runs `script` with BusyBox's shell, on Debian's kernel for `arm`.
    pub fn arm_linux(&self, arm: Arm, words: &str, script: &str) -> Finished {
        let kernel = arm.kernel();
        self.run_with(words, &["--timeout", "400", "--kernel", &kernel, "--", "sh", "-c", script])
    }

    /// Has this machine's perf read what [`perf_record`] left, with the guest's names.
    pub fn guests_perf(&self, words: &str) -> String {
        self.sh(&format!("HOME=$PWD perf {words} -i perf.data --kallsyms kallsyms </dev/null"))
    }

    /// Every function as Valgrind's reader shows it, with no percentages. It must not warn.
    pub fn callgrind_annotate(&self, words: &str) -> String {
        let text = self
            .sh(&format!("callgrind_annotate --threshold=100 --show-percs=no {words} 2>warnings"));
        assert_eq!(self.read("warnings"), "");
        text
    }

    /// `analyze` of the last profile.
    pub fn report(&self, words: &str) -> Report {
        let json = self.run(&format!("analyze --format json {words}")).expect(0).stdout();
        Report(serde_json::from_str(&json).unwrap())
    }
}

/// Gives `child` its input, and waits for it.
pub fn finish(mut child: Child, input: &[u8]) -> Finished {
    let stdin = child.stdin.take();
    let output = thread::scope(|scope| {
        scope.spawn(|| stdin.map(|mut stdin| stdin.write_all(input)));
        child.wait_with_output().unwrap()
    });
    let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
    Finished { status: output.status.code(), bytes: output.stdout, stderr }
}

pub struct Finished {
    pub status: Option<i32>,
    pub bytes: Vec<u8>,
    pub stderr: String,
}

impl Finished {
    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&self.bytes).into_owned()
    }

    #[track_caller]
    pub fn expect(self, status: i32) -> Self {
        let shown: String = self.stdout().chars().take(8000).collect();
        assert_eq!(self.status, Some(status), "\n{shown}\n{}", self.stderr);
        self
    }

    /// Checks standard error.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert_has(&self.stderr, text);
        self
    }

    /// Checks standard output.
    #[track_caller]
    pub fn prints(self, text: &str) -> Self {
        assert_has(&self.stdout(), text);
        self
    }
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}

/// The JSON of `analyze`.
pub struct Report(pub Value);

impl Report {
    pub fn number(&self, key: &str) -> f64 {
        self.0[key].as_f64().unwrap()
    }

    pub fn rows(&self) -> &[Value] {
        self.0["rows"].as_array().unwrap()
    }

    pub fn samples(&self, keep: impl Fn(&Value) -> bool) -> f64 {
        self.rows().iter().filter(|row| keep(row)).map(|row| row["samples"].as_f64().unwrap()).sum()
    }

    pub fn samples_in(&self, symbol: &str) -> f64 {
        self.samples(|row| row["symbol"] == symbol)
    }

    /// What the samples of these rows stand for.
    pub fn periods(&self, keep: impl Fn(&Value) -> bool) -> f64 {
        self.rows().iter().filter(|row| keep(row)).map(|row| row["periods"].as_f64().unwrap()).sum()
    }

    pub fn periods_in(&self, symbol: &str) -> f64 {
        self.periods(|row| row["symbol"] == symbol)
    }

    pub fn top_symbol(&self) -> &str {
        self.rows()[0]["symbol"].as_str().unwrap()
    }

    pub fn source(&self) -> &str {
        self.0["events"][0]["source"].as_str().unwrap()
    }

    /// Checks each symbol's share of the guest's samples, to 3 points.
    #[track_caller]
    pub fn assert_shares(&self, shares: &[(&str, f64)]) {
        let total = self.periods(|row| row["mode"] != "vmm");
        for &(symbol, expected) in shares {
            let share = 100.0 * self.periods_in(symbol) / total;
            assert!((share - expected).abs() <= 3.0, "{symbol}: {share:.1}%\n{:#}", self.0);
        }
    }
}
