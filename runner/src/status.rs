//! The exit statuses that are not the guest's own.

/// The guest crashed, hung or failed a test, or its command never reported.
pub const CRASH: u8 = 123;
/// The timeout ran out.
pub const TIMEOUT: u8 = 124;
/// The arguments were wrong, or we failed.
pub const FAILURE: u8 = 125;
