//! What the guest's kernel reported of its own trouble.

use prost::Message;

/// One report in the kernel's log, and its repeats.
#[derive(Clone, PartialEq, Message)]
#[non_exhaustive]
pub struct Trouble {
    /// `oops`, `lockup`, `rcu-stall`, `hung-task`, `out-of-memory`, `warning` or `taint`. Later
    /// releases may add others.
    #[prost(string, tag = "1")]
    pub kind: String,
    /// How often it was reported.
    #[prost(uint64, tag = "2")]
    pub count: u64,
    /// The first lines of the first report. They are the guest's: escape them before showing them.
    #[prost(string, repeated, tag = "3")]
    pub lines: Vec<String>,
}

impl Trouble {
    /// A report of this `kind` that was made `count` times.
    pub fn new(kind: impl Into<String>, count: u64, lines: Vec<String>) -> Self {
        Self { kind: kind.into(), count, lines }
    }
}
