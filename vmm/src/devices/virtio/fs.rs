//! A file system device (5.11). It only carries FUSE messages, and understands none of them.

use std::fmt;
use std::io::{Read, Write};
use std::sync::Arc;

use virtio_bindings::virtio_ids::VIRTIO_ID_FS;
use virtio_queue::{Reader, Writer};

use super::device::VirtioDevice;

/// What the guest mounts.
const TAG: &str = "tprof";
const TAG_BYTES: usize = 36;
/// Linux sends at most 32 pages and a header, and its largest page has 64 KiB.
const MAX_MESSAGE: usize = (2 << 20) + 4096;

/// Answers the requests of a guest's virtio-fs driver, one at a time.
pub trait FuseServer: fmt::Debug + Send + Sync {
    /// Gives the reply to `request`, for which the guest has `room` bytes.
    fn serve(&self, request: Vec<u8>, room: usize) -> Vec<u8>;
}

pub(super) struct FileSystem(pub(super) Arc<dyn FuseServer>);

impl VirtioDevice for FileSystem {
    fn id(&self) -> u32 {
        VIRTIO_ID_FS
    }

    fn features(&self) -> u64 {
        0
    }

    /// One for urgent requests, and one for the rest.
    fn queues(&self) -> u16 {
        2
    }

    /// `virtio_fs_config`: the tag, and `num_request_queues`.
    fn config(&self) -> Vec<u8> {
        [format!("{TAG:\0<TAG_BYTES$}").as_bytes(), &1_u32.to_le_bytes()].concat()
    }

    fn serve(&self, _: u16, mut request: Reader, mut reply: Writer) -> Option<usize> {
        let length = request.available_bytes();
        let mut bytes = (length <= MAX_MESSAGE).then(|| vec![0; length])?;
        request.read_exact(&mut bytes).ok()?;
        reply.write(&self.0.serve(bytes, reply.available_bytes().min(MAX_MESSAGE))).ok()
    }
}
