//! Tests of the public API, on images that they build themselves: none needs a kernel.

mod arm_image;
mod arm_paging;
mod boot;
mod build;
mod image;
mod kallsyms;
mod kaslr;
mod limits;
mod paging;
mod stripped;
mod symbol_file;
mod symbols;

use proptest::test_runner::{Config, RngSeed};

/// The same cases on every run.
fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
