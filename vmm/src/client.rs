//! What a machine needs from its owner.

/// The other end of the guest's devices. It is called from the machine's threads, and holds the
/// guest up for as long as it blocks.
pub trait Client: Sync {
    /// The guest wrote to its console.
    fn console_output(&self, bytes: &[u8]);

    /// The console has taken all the input that it was given.
    fn console_drained(&self);

    /// Something that the user should know.
    fn notice(&self, text: &str);

    /// The guest called the mailbox. The answer is some bytes, or a negative code.
    fn call(&self, op: u32, data: &[u8]) -> Result<Vec<u8>, i32>;
}
