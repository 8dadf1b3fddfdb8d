//! Runs a static aarch64 program on the emulated arm64 host, where it finds KVM and a PMU.
//!
//!     tprof-on-arm64 INIT PROGRAM [ARGUMENT]...
//!
//! `tools/cross` has cargo run tests with this. INIT is the aarch64 build of this same file.

use std::error::Error;
use std::process::ExitCode;
use std::{env, fs, io};

use tprof_emulated_host::{Arm64, Host, Launch, command, inside};
use tprof_guest_images::initramfs::Archive;

const MEMORY: u64 = 1 << 30;
const PROGRAM: &str = "/program";

fn main() -> ExitCode {
    let status = match inside::is_inside() {
        true => command::serve().map(|never| match never {}).map_err(Into::into),
        false => launch(),
    };
    status.unwrap_or_else(|error| {
        eprintln!("tprof-on-arm64: {error}");
        ExitCode::FAILURE
    })
}

fn launch() -> Result<ExitCode, Box<dyn Error>> {
    let words: Vec<_> = env::args().skip(1).collect();
    let [init, program, arguments @ ..] = words.as_slice() else {
        return Err("usage: tprof-on-arm64 INIT PROGRAM [ARGUMENT]...".into());
    };
    let read = |path| fs::read(path).map_err(|it| format!("cannot read {path}: {it}"));
    let (mut launch, mut files) = (Launch::new(1, MEMORY), Archive::new());
    files.file(PROGRAM, 0o755, read(program)?);
    (launch.program, launch.files) = (Some(read(init)?), files.finish());

    let host = Arm64::from_environment().and_then(Host::find_arm64);
    let host = host.map_err(|lack| format!("{lack} ({})", lack.cure()))?;
    let words: Vec<_> = [PROGRAM].into_iter().chain(arguments.iter().map(String::as_str)).collect();
    Ok(command::run(&host, launch, &words, &mut io::stdout())?.0.into())
}
