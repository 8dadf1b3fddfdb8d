//! User code.
