//! Carries one tprof-vmm run from its options to its outcome.
