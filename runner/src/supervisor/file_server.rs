//! Serves the guest's shared files on a thread of its own, so that a slow file system holds up
//! neither the guest's output nor the end of the run.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::{io, thread};

use tprof_files::FileSet;
use tprof_guest_images::modules::Loader;
use tprof_introspect::user::{Program, ProgramKey};
use tprof_share::{FileId, FileServer, Host};

use super::shared_programs::ProgramReader;
use crate::RunHandle;
use crate::link::{FuseRequest, Order};
use crate::plan::SharedFiles;

/// Requests that take no reply do not make the guest wait. Past this many, the link does.
const BACKLOG: usize = 16;

/// What the engine asks of the shared files.
pub(super) enum Request {
    Fuse(FuseRequest),
    Programs(ProgramKey),
}

/// The way to and from the thread, which ends when this is dropped.
pub(super) struct FileServerThread {
    pub(super) requests: SyncSender<Request>,
    /// Each program is here, with its path on the host, before the engine hears of it.
    pub(super) programs: Receiver<(Program, PathBuf)>,
}

/// Starts the thread. The guest cannot change `own_files`.
pub(super) fn start(
    shared: SharedFiles,
    own_files: &FileSet,
    handle: RunHandle,
) -> io::Result<FileServerThread> {
    let protected = own_files.own_inodes().map(|(device, inode)| FileId(device, inode)).collect();
    let host = Supplier { modules: shared.modules };
    let mut server = FileServer::new(shared.exports, protected, Box::new(host))?;
    let (requests, received) = mpsc::sync_channel(BACKLOG);
    let (found, programs) = mpsc::channel();
    let mut reader = ProgramReader::new(found);
    thread::Builder::new().name("files".into()).spawn(move || {
        for request in received {
            match request {
                Request::Fuse(FuseRequest { mut bytes, room }) => {
                    let reply = server.serve(&mut bytes, room);
                    if room > 0 {
                        handle.send(&Order::FuseReply(reply.to_vec().into()));
                    }
                }
                Request::Programs(key) => handle.send(&Order::Programs(reader.find(key, &server))),
            }
        }
    })?;
    Ok(FileServerThread { requests, programs })
}

struct Supplier {
    modules: Option<Loader>,
}

impl Host for Supplier {
    fn generate(&mut self, name: &OsStr) -> Option<Vec<u8>> {
        self.modules.as_ref()?.file(name.to_str()?)
    }
}
