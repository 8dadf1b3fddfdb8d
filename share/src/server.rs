//! Requests in, replies out, as bytes.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use fuse_backend_rs::abi::fuse_abi::Opcode;
use fuse_backend_rs::api::server::Server;
use fuse_backend_rs::transport::{FuseBuf, FuseDevWriter, Reader};
use parking_lot::Mutex;

use crate::export::Export;
use crate::fuse::Operations;
use crate::nodes::FileId;
use crate::programs::SharedProgram;
use crate::tree::{Host, Tree};

/// Answers one guest's FUSE requests.
pub struct FileServer {
    server: Server<Operations>,
    tree: Arc<Mutex<Tree>>,
    reply: Vec<u8>,
    null: File,
}

impl FileServer {
    /// A server of `exports`, in which the guest cannot change the `protected` files.
    pub fn new(
        exports: Vec<Export>,
        protected: Vec<FileId>,
        host: Box<dyn Host>,
    ) -> io::Result<Self> {
        let tree = Arc::new(Mutex::new(Tree::new(exports, protected, host)));
        let server = Server::new(Operations(Arc::clone(&tree)));
        let null = File::options().write(true).open("/dev/null")?;
        Ok(Self { server, tree, reply: Vec::new(), null })
    }

    /// The files that the guest may be running, the one that it has met last first.
    pub fn programs(&self) -> Vec<SharedProgram> {
        self.tree.lock().list_programs()
    }

    /// Opens the very file that the guest has, by the rules that hold for the guest.
    pub fn open(&self, program: &SharedProgram) -> Option<Arc<File>> {
        self.tree.lock().open_program(program)
    }

    /// Gives the reply, of at most `room` bytes. It is empty if the request is malformed or takes
    /// none.
    pub fn serve(&mut self, request: &mut [u8], room: usize) -> &[u8] {
        if self.reply.len() < room {
            self.reply.resize(room, 0);
        }
        let length = self.handle(request, room).unwrap_or(0);
        &self.reply[..length.min(room)]
    }

    fn handle(&mut self, request: &mut [u8], room: usize) -> Option<usize> {
        // The guest does not wait for a request that has no reply, so only the cheap ones may lack it.
        let opcode = u32::from_le_bytes(request.get(4..8)?.try_into().ok()?);
        if room == 0 && ![Opcode::Forget as u32, Opcode::BatchForget as u32].contains(&opcode) {
            return None;
        }
        let request = Reader::<()>::from_fuse_buffer(FuseBuf::new(request)).ok()?;
        // This writer is made for /dev/fuse. Once split, it builds the whole reply in our buffer
        // before it writes a copy to its descriptor.
        let mut whole = FuseDevWriter::new(self.null.as_raw_fd(), &mut self.reply[..room]).ok()?;
        self.server.handle_message(request, whole.split_at(0).ok()?.into(), None, None).ok()
    }
}
