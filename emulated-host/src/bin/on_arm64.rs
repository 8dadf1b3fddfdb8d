//! Runs a static aarch64 program on the emulated arm64 host, where it finds KVM and a PMU.
//!
//!     tprof-on-arm64 INIT PROGRAM [ARGUMENT]...
//!
//! `tools/cross` has cargo run tests with this. INIT is the aarch64 build of this same file. It is
//! sent the arguments and the program, and answers with the exit status and all the output.

use std::error::Error;
use std::fs::{self, Permissions};
use std::io::{self, BufRead, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, ExitCode};
use std::{env, thread};

use tprof_emulated_host::{Arm64, Host, Launch, inside};

const MEMORY: u64 = 1 << 30;
const PROGRAM: &str = "/program";

fn main() -> ExitCode {
    let status = if inside::is_inside() { act_as_init() } else { launch() };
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
    let mut launch = Launch::new(1, MEMORY);
    launch.program = Some(read(init)?);
    launch.payload = format!("{}\n", arguments.join("\0")).into_bytes();
    launch.payload.extend(read(program)?);

    let host = Arm64::from_environment().and_then(Host::find_arm64);
    let host = host.map_err(|lack| format!("{lack} ({})", lack.cure()))?;
    let (mut emulator, mut stream) = host.start(&launch)?;
    let mut head = [0; 9];
    stream.read_exact(&mut head).map_err(|_| emulator.diagnose())?;
    let [status, length @ ..] = head;
    io::copy(&mut stream.take(u64::from_le_bytes(length)), &mut io::stdout())?;
    Ok(status.into())
}

fn act_as_init() -> Result<ExitCode, Box<dyn Error>> {
    let (mut port, payload) = inside::enter()?;
    let (mut program, mut arguments) = (payload.as_slice(), String::new());
    program.read_line(&mut arguments)?;
    fs::write(PROGRAM, program)?;
    fs::set_permissions(PROGRAM, Permissions::from_mode(0o755))?;
    fs::create_dir("/tmp")?;

    let arguments = arguments.trim_end_matches('\n').split_terminator('\0');
    let ended = Command::new(PROGRAM).args(arguments).output()?;
    let status = ended.status.code().and_then(|code| code.try_into().ok()).unwrap_or(u8::MAX);
    let output = [ended.stdout, ended.stderr].concat();
    port.write_all(&[&[status][..], &(output.len() as u64).to_le_bytes(), &output].concat())?;
    // The outside ends the machine once it has read all.
    loop {
        thread::park();
    }
}
