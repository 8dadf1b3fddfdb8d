//! The engine alone, as the init of an emulated host whose architecture is not the supervisor's.

use std::process::ExitCode;

fn main() -> ExitCode {
    let served = tprof_runner::engine::main().inspect_err(|error| eprintln!("{error}"));
    served.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
