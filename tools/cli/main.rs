//! The `tprof-vmm` command.

fn main() {}
