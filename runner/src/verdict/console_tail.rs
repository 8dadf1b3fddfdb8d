//! The end of the console's text, kept for when the guest fails.

use tprof_introspect::os::OsKind;

const KEPT_BYTES: usize = 64 << 10;
const SHOWN_LINES: usize = 60;

const PANIC: &str = "Kernel panic - not syncing: ";
/// Linux's last line, if it was told not to reboot.
const PANIC_END: &str = "---[ end Kernel panic";

#[derive(Default)]
pub(crate) struct ConsoleTail(Vec<u8>);

impl ConsoleTail {
    pub(crate) fn push(&mut self, bytes: &[u8]) {
        self.0.extend(bytes);
        if self.0.len() > 2 * KEPT_BYTES {
            self.0.drain(..self.0.len() - KEPT_BYTES);
        }
    }

    pub(crate) fn last_lines(&self) -> Vec<String> {
        let text = String::from_utf8_lossy(&self.0);
        let lines = text.lines().map(str::trim_end).filter(|line| !line.is_empty());
        let mut last: Vec<_> = lines.rev().take(SHOWN_LINES).map(str::to_owned).collect();
        last.reverse();
        last
    }

    /// What the kernel gave as the reason for its panic.
    pub(crate) fn panic_message(&self, os: OsKind) -> Option<String> {
        let text = String::from_utf8_lossy(&self.0);
        let reason = text.lines().rev().find_map(|line| match os {
            OsKind::Linux if !line.contains(PANIC_END) => Some(line.split_once(PANIC)?.1),
            OsKind::FreeBsd => line.strip_prefix("panic: "),
            _ => None,
        });
        Some(reason?.trim().to_owned())
    }

    /// The status that kvm-unit-tests print last where they have no device to give it to. They
    /// double it and add one, as that device of QEMU's would.
    pub(crate) fn printed_status(&self) -> Option<u8> {
        let last = self.last_lines().pop()?;
        let printed: u32 = last.strip_prefix("EXIT: STATUS=")?.parse().ok()?;
        Some((printed / 2).try_into().unwrap_or(u8::MAX))
    }

    /// Whether the last whole line closes a panic.
    pub(crate) fn ends_a_panic(&self) -> bool {
        let mut lines = self.0.rsplit(|&byte| byte == b'\n').skip(1);
        lines.next().is_some_and(|line| String::from_utf8_lossy(line).contains(PANIC_END))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_is_found_after_a_flood_and_across_writes() {
        let mut tail = ConsoleTail::default();
        (0..100_000).for_each(|_| tail.push(b"noise\r\n"));
        tail.push(b"[ 1.5] Kernel panic - not sy");
        tail.push(b"ncing: no init\r\n[ 1.6] ---[ end Kernel panic - not syncing: no init ]---");
        assert!(!tail.ends_a_panic());
        tail.push(b"\r\n");
        assert!(tail.ends_a_panic());
        assert_eq!(tail.panic_message(OsKind::Linux).as_deref(), Some("no init"));
        assert_eq!(tail.last_lines().len(), SHOWN_LINES);
        assert!(tail.0.len() <= 2 * KEPT_BYTES);
    }
}
