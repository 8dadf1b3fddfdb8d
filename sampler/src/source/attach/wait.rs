//! Waits for a VM to reach some state.

use std::time::{Duration, Instant};

use super::AttachError;

/// Calls `attempt` until it gives something, for two seconds at most.
pub(super) fn wait_for<T>(
    mut attempt: impl FnMut() -> Result<Option<T>, AttachError>,
) -> Result<Option<T>, AttachError> {
    let deadline = Instant::now() + Duration::from_secs(2);
    loop {
        match attempt()? {
            None if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(2)),
            found => return Ok(found),
        }
    }
}
