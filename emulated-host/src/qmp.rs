//! Has QEMU save its machine, through its monitor (QEMU's `docs/interop/qmp-spec.rst`).

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};

const POLL_PERIOD: Duration = Duration::from_millis(5);
/// About a minute.
const MAX_POLLS: u32 = 12_000;
/// In bytes a second. By default, QEMU spares a network.
const BANDWIDTH: u64 = 1 << 40;

/// Says whether the file at QEMU's `path` is whole. Either way the machine runs on.
pub(crate) fn save(mut monitor: &UnixStream, path: &str) -> io::Result<bool> {
    let mut lines = BufReader::new(monitor).lines();
    // Gives null for an error, and skips the greeting and the events.
    let mut execute = |command: &str, arguments: Value| -> io::Result<Value> {
        let request = json!({ "execute": command, "arguments": arguments });
        monitor.write_all(request.to_string().as_bytes())?;
        loop {
            let line = lines.next().ok_or(io::ErrorKind::UnexpectedEof)??;
            let reply: Value = serde_json::from_str(&line)?;
            if reply.get("return").or(reply.get("error")).is_some() {
                return Ok(reply["return"].clone());
            }
        }
    };
    execute("qmp_capabilities", json!({}))?;
    execute("migrate-set-parameters", json!({ "max-bandwidth": BANDWIDTH }))?;
    // The machine is left running, since a stopped one would be restored as stopped.
    execute("migrate", json!({ "uri": format!("file:{path}") }))?;
    let is_whole = loop {
        match execute("query-migrate", json!({}))?["status"].as_str() {
            Some("completed") => break true,
            None | Some("failed" | "cancelled") => break false,
            Some(_) => thread::sleep(POLL_PERIOD),
        }
    };
    // QEMU refuses this until it has finished with the migration.
    for _ in 0..MAX_POLLS {
        if !execute("cont", json!({}))?.is_null() {
            return Ok(is_whole);
        }
        thread::sleep(POLL_PERIOD);
    }
    Err(io::Error::other("QEMU would not go on after saving its machine"))
}
