//! Block requests (5.2.6): a header and any data in, then any data and a status out.
//!
//! Data passes through a buffer of fixed size, so no request can make us allocate for its size.

use std::io::{self, Read, Write};

use parking_lot::Mutex;
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_F_SEG_MAX, VIRTIO_BLK_F_SIZE_MAX, VIRTIO_BLK_ID_BYTES,
    VIRTIO_BLK_S_IOERR, VIRTIO_BLK_S_OK, VIRTIO_BLK_S_UNSUPP, VIRTIO_BLK_T_FLUSH,
    VIRTIO_BLK_T_GET_ID, VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT,
};
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
use virtio_queue::{Reader, Writer};
use zerocopy::IntoBytes;

use super::device::{QUEUE_SIZE, VirtioDevice};
use crate::devices::disk::{Disk, Store};

/// The header and the status take a descriptor each.
const MAX_SEGMENTS: u32 = QUEUE_SIZE as u32 - 2;
const MAX_SEGMENT_BYTES: u32 = 64 << 10;
const MAX_REQUEST_BYTES: u64 = (MAX_SEGMENTS * MAX_SEGMENT_BYTES) as u64;
const BUFFER_BYTES: usize = 256 << 10;
/// The requests that one disk serves at once.
const WORKERS: usize = 4;

/// Aligned for `O_DIRECT`.
#[repr(align(4096))]
struct Buffer([u8; BUFFER_BYTES]);

pub(super) struct Block {
    store: Store,
    serial: String,
    workers: usize,
    /// Those that no request is using.
    buffers: Mutex<Vec<Box<Buffer>>>,
}

impl VirtioDevice for Block {
    fn id(&self) -> u32 {
        VIRTIO_ID_BLOCK
    }

    fn features(&self) -> u64 {
        1 << VIRTIO_BLK_F_SIZE_MAX | 1 << VIRTIO_BLK_F_SEG_MAX | 1 << VIRTIO_BLK_F_FLUSH
    }

    fn queues(&self) -> u16 {
        1
    }

    /// `virtio_blk_config`, as far as our features give it meaning.
    fn config(&self) -> Vec<u8> {
        [self.store.sectors().as_bytes(), [MAX_SEGMENT_BYTES, MAX_SEGMENTS].as_bytes()].concat()
    }

    fn workers(&self) -> usize {
        self.workers
    }

    fn serve(&self, _: u16, mut request: Reader, mut reply: Writer) -> Option<usize> {
        let mut last_byte = reply.split_at(reply.available_bytes().checked_sub(1)?).ok()?;
        let spare = self.buffers.lock().pop();
        let mut buffer = spare.unwrap_or_else(|| Box::new(Buffer([0; _])));
        let status =
            self.execute(&mut request, &mut reply, &mut buffer).unwrap_or(VIRTIO_BLK_S_IOERR);
        self.buffers.lock().push(buffer);
        last_byte.write_all(&status.to_le_bytes()[..1]).ok()?;
        Some(reply.bytes_written() + 1)
    }
}

impl Block {
    pub(super) fn new(disk: &Disk, index: usize, has_workers: bool) -> io::Result<Self> {
        let (store, serial) = (Store::new(disk.clone())?, format!("tprof-disk{index}"));
        let workers = if has_workers { WORKERS } else { 0 };
        Ok(Self { store, serial, workers, buffers: Mutex::default() })
    }

    fn execute(
        &self,
        request: &mut Reader,
        reply: &mut Writer,
        buffer: &mut Buffer,
    ) -> io::Result<u32> {
        let [kind, _reserved]: [u32; 2] = request.read_obj()?;
        let first: u64 = request.read_obj()?;
        match kind {
            VIRTIO_BLK_T_IN => {
                for (sector, length) in self.pieces(first, reply.available_bytes())? {
                    let buffer = &mut buffer.0[..length];
                    self.store.read(sector, buffer)?;
                    reply.write_all(buffer)?;
                }
            }
            VIRTIO_BLK_T_OUT => {
                for (sector, length) in self.pieces(first, request.available_bytes())? {
                    let buffer = &mut buffer.0[..length];
                    request.read_exact(buffer)?;
                    self.store.write(sector, buffer)?;
                }
            }
            VIRTIO_BLK_T_FLUSH => self.store.flush()?,
            VIRTIO_BLK_T_GET_ID => {
                let width = VIRTIO_BLK_ID_BYTES as usize;
                write!(reply, "{:\0<width$}", self.serial)?;
            }
            _ => return Ok(VIRTIO_BLK_S_UNSUPP),
        }
        Ok(VIRTIO_BLK_S_OK)
    }

    /// Checks a transfer, and cuts it into first sectors and lengths that fit the buffer.
    fn pieces(
        &self,
        first: u64,
        length: usize,
    ) -> io::Result<impl Iterator<Item = (u64, usize)> + use<>> {
        let bytes = length as u64;
        let is_inside = first.saturating_add(bytes / Disk::SECTOR) <= self.store.sectors();
        if !is_inside || !bytes.is_multiple_of(Disk::SECTOR) || bytes > MAX_REQUEST_BYTES {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let piece = move |at| (first + at as u64 / Disk::SECTOR, BUFFER_BYTES.min(length - at));
        Ok((0..length).step_by(BUFFER_BYTES).map(piece))
    }
}
