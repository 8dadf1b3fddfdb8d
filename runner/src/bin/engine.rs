//! The engine alone, as the init of an emulated host whose architecture is not the supervisor's.

fn main() -> std::io::Result<()> {
    tprof_runner::engine::main()
}
