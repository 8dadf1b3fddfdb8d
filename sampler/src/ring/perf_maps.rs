//! Copies out the perf maps of the processes that samples find in code without a file.
//!
//! At each such sample a vCPU sends what the map has gained since its last one. So the drain thread
//! has the map as it was at the time of the sample, however often addresses are used again.

use std::hash::BuildHasher;

use rtrb::{Consumer, Producer, RingBuffer};
use rustc_hash::FxBuildHasher;
use tprof_introspect::memory::VirtAddr;

const PIECE_BYTES: usize = 4096;
/// 2 MiB in each drain period.
const QUEUED: usize = 512;
/// Samples in a longer map have no names until it has all been sent.
const PIECES_PER_SAMPLE: usize = 64;
/// The map of a process that is forgotten is only sent again.
const REMEMBERED: usize = 251;
/// This much of what was sent last is compared, to notice a map that was written anew.
const TAIL_BYTES: u64 = 256;

/// A part of a process's map. One at offset 0 replaces all earlier ones.
pub(crate) struct MapPiece {
    /// That of the sample at which it was read.
    pub(crate) time_ns: u64,
    pub(crate) pid: u32,
    pub(crate) offset: u64,
    length: usize,
    room: [u8; PIECE_BYTES],
}

impl MapPiece {
    pub(crate) fn bytes(&self) -> &[u8] {
        &self.room[..self.length]
    }
}

/// A process's map, as a sample finds it.
pub(crate) struct MapFile<'a> {
    pub(crate) pid: u32,
    pub(crate) inode: VirtAddr,
    pub(crate) size: u64,
    /// Fills a buffer from an offset.
    pub(crate) read: &'a dyn Fn(u64, &mut [u8]) -> Option<()>,
}

impl MapFile<'_> {
    /// A hash of which file this is, and of what it has before `end`.
    fn mark(&self, end: u64) -> Option<u64> {
        let (mut room, start) = ([0; PIECE_BYTES], end.saturating_sub(TAIL_BYTES));
        let tail = &mut room[..usize::try_from(end - start).ok()?];
        (end <= self.size).then(|| (self.read)(start, tail))??;
        Some(FxBuildHasher.hash_one((self.pid, self.inode, tail)))
    }
}

/// The vCPU's end. It never allocates or waits.
pub(crate) struct MapCopier {
    queue: Producer<MapPiece>,
    /// By pid, how much has been sent and its [`MapFile::mark`].
    sent: Vec<(u64, Option<u64>)>,
}

pub(crate) fn new() -> (MapCopier, Consumer<MapPiece>) {
    let (queue, consumer) = RingBuffer::new(QUEUED);
    (MapCopier { queue, sent: vec![(0, None); REMEMBERED] }, consumer)
}

impl MapCopier {
    /// Sends what is new. Returns whether the other end then has all of `file`.
    pub(crate) fn update(&mut self, time_ns: u64, file: &MapFile<'_>) -> bool {
        let (sent, mark) = &mut self.sent[file.pid as usize % REMEMBERED];
        if mark.is_none() || *mark != file.mark(*sent) {
            *sent = 0;
        } else if *sent == file.size {
            return file.size > 0;
        }
        for _ in 0..PIECES_PER_SAMPLE.min(self.queue.slots()) {
            let length = (file.size - *sent).try_into().unwrap_or(usize::MAX).min(PIECE_BYTES);
            let (pid, room) = (file.pid, [0; PIECE_BYTES]);
            let mut piece = MapPiece { time_ns, pid, offset: *sent, length, room };
            if length == 0
                || (file.read)(*sent, &mut piece.room[..length]).is_none()
                || self.queue.push(piece).is_err()
            {
                break;
            }
            *sent += length as u64;
        }
        *mark = file.mark(*sent);
        *sent == file.size && file.size > 0
    }
}
