//! Block requests (Virtio 1.2, 5.2.6): a header and any data in, then any data and a status out.
//!
//! The vCPU that notifies the queue serves it, before it runs again. So the device needs no
//! thread, nothing is ever in flight, and a profile shows the host's share of I/O as `[vmm]`.
//! Data passes through one buffer of ours, so no request can make us allocate for its size.

use std::io::{self, Read, Write};

use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_F_SEG_MAX, VIRTIO_BLK_F_SIZE_MAX, VIRTIO_BLK_ID_BYTES,
    VIRTIO_BLK_S_IOERR, VIRTIO_BLK_S_OK, VIRTIO_BLK_S_UNSUPP, VIRTIO_BLK_T_FLUSH,
    VIRTIO_BLK_T_GET_ID, VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT,
};
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_INDIRECT_DESC;
use virtio_queue::{DescriptorChain, Queue, QueueT, Reader, Writer};
use vm_memory::GuestMemoryMmap;
use zerocopy::IntoBytes;

use super::Power;
use super::disk::{Disk, Store};
use crate::Ram;

/// The header and the status take a descriptor each.
const MOST_SEGMENTS: u32 = Block::QUEUE_SIZE as u32 - 2;
const MOST_SEGMENT_BYTES: u32 = 64 << 10;
const MOST_REQUEST_BYTES: u64 = (MOST_SEGMENTS * MOST_SEGMENT_BYTES) as u64;
const BUFFER_BYTES: usize = 256 << 10;

/// Aligned for `O_DIRECT`.
#[repr(align(4096))]
struct Buffer([u8; BUFFER_BYTES]);

pub(crate) struct Block {
    store: Store,
    serial: String,
    buffer: Box<Buffer>,
    power: Power,
}

impl Block {
    pub(crate) const QUEUE_SIZE: u16 = 256;
    const FEATURES: u64 = 1 << VIRTIO_F_VERSION_1
        | 1 << VIRTIO_RING_F_INDIRECT_DESC
        | 1 << VIRTIO_BLK_F_SIZE_MAX
        | 1 << VIRTIO_BLK_F_SEG_MAX
        | 1 << VIRTIO_BLK_F_FLUSH;

    pub(crate) fn new(disk: &Disk, index: usize, power: Power) -> io::Result<Self> {
        let (store, serial) = (Store::new(disk.clone())?, format!("tprof-disk{index}"));
        Ok(Self { store, serial, buffer: Box::new(Buffer([0; _])), power })
    }

    /// The word of our features that `select` names.
    pub(crate) fn offered(select: u32) -> u32 {
        let words: [u32; 2] = zerocopy::transmute!(Self::FEATURES);
        words.get(select as usize).copied().unwrap_or(0)
    }

    /// Whether we can work with the features that a driver has chosen.
    pub(crate) fn accepts(features: [u32; 2]) -> bool {
        let features: u64 = zerocopy::transmute!(features);
        features & !Self::FEATURES == 0 && features & 1 << VIRTIO_F_VERSION_1 != 0
    }

    /// Serves what waits in `queue`, and says whether the driver is to be interrupted.
    pub(crate) fn serve_queue(&mut self, ram: &Ram, queue: &mut Queue) -> bool {
        let (memory, mut has_news) = (ram.mmap(), false);
        // What another vCPU adds meanwhile comes with its own notification, and cannot keep us.
        for _ in 0..if queue.is_valid(memory) { queue.size() } else { 0 } {
            // A full queue is 4 GiB of I/O, or 256 flushes.
            let next = self.power.is_on().then(|| queue.pop_descriptor_chain(memory));
            let Some(chain) = next.flatten() else { break };
            let head = chain.head_index();
            let written = self.serve(memory, chain).unwrap_or(0);
            has_news |= queue.add_used(memory, head, written).is_ok();
        }
        has_news
    }

    /// `virtio_blk_config`, as far as our features give it meaning.
    pub(crate) fn config(&self) -> Vec<u8> {
        [self.store.sectors().as_bytes(), [MOST_SEGMENT_BYTES, MOST_SEGMENTS].as_bytes()].concat()
    }

    /// Gives the number of bytes written to the guest, or nothing if even a status has no place.
    fn serve(
        &mut self,
        memory: &GuestMemoryMmap,
        chain: DescriptorChain<&GuestMemoryMmap>,
    ) -> Option<u32> {
        // A chain that loops, leaves its table or is longer than a queue (2.7.5.3.1) has no end.
        chain.clone().take(Self::QUEUE_SIZE.into()).last().filter(|it| !it.has_next())?;
        let mut request = chain.clone().reader(memory).ok()?;
        let mut reply = chain.writer(memory).ok()?;
        let mut last_byte = reply.split_at(reply.available_bytes().checked_sub(1)?).ok()?;
        let status = self.execute(&mut request, &mut reply).unwrap_or(VIRTIO_BLK_S_IOERR);
        last_byte.write_all(&status.to_le_bytes()[..1]).ok()?;
        u32::try_from(reply.bytes_written() + 1).ok()
    }

    fn execute(&mut self, request: &mut Reader, reply: &mut Writer) -> io::Result<u32> {
        let [kind, _reserved]: [u32; 2] = request.read_obj()?;
        let first: u64 = request.read_obj()?;
        match kind {
            VIRTIO_BLK_T_IN => {
                for (sector, length) in self.pieces(first, reply.available_bytes())? {
                    let buffer = &mut self.buffer.0[..length];
                    self.store.read(sector, buffer)?;
                    reply.write_all(buffer)?;
                }
            }
            VIRTIO_BLK_T_OUT => {
                for (sector, length) in self.pieces(first, request.available_bytes())? {
                    let buffer = &mut self.buffer.0[..length];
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
        if !is_inside || !bytes.is_multiple_of(Disk::SECTOR) || bytes > MOST_REQUEST_BYTES {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let piece = move |at| (first + at as u64 / Disk::SECTOR, BUFFER_BYTES.min(length - at));
        Ok((0..length).step_by(BUFFER_BYTES).map(piece))
    }
}
